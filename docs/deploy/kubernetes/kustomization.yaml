apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: lorad
resources: [lorad.yaml]

# Your build of ../Containerfile.
images:
  - {name: lorad, newName: registry.example.com/lorad, newTag: 0.2.0}

# The name stays the same, so that a new catalog restarts no pod.
configMapGenerator:
  - name: lorad-catalog
    files: [catalog.json]
    options: {disableNameSuffixHash: true}
