apiVersion: v1
kind: Namespace
metadata:
  name: lorad
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lorad
spec:
  replicas: 3
  serviceName: lorad-pods
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: lorad}
  template:
    metadata:
      labels: {app: lorad}
    spec:
      # Kubernetes would describe the Service in variables named LORAD_*, which are lorad's options.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The preStop pause and the drain, and time to exit.
      terminationGracePeriodSeconds: 140
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: lorad
          image: lorad
          env:
            # With a commit, so that a pod that joins later gets the same weights as the others.
            - name: LORAD_MODEL
              value: Qwen/Qwen2.5-7B-Instruct@a09a35458c702b33eeacc393d103063234e8bc28
            - {name: LORAD_SERVED_MODEL_NAME, value: base}
            # Not auto, which would fall back on the CPU.
            - {name: LORAD_DEVICE, value: cuda}
            - {name: LORAD_LISTEN, value: "0.0.0.0:8000"}
            - {name: LORAD_DRAIN_TIMEOUT, value: "120"}
            - {name: LORAD_SOCKET, value: /run/lorad/lorad.sock}
            - {name: LORAD_STATE, value: /var/lib/lorad/state}
            - {name: HF_HOME, value: /var/lib/lorad/huggingface}
          # LORAD_API_KEY, LORAD_ADMIN_KEY and LORAD_METRICS_KEY, and HF_TOKEN for private
          # repositories.
          envFrom:
            - secretRef: {name: lorad}
          ports:
            - {name: http, containerPort: 8000}
          # A pod gets no traffic until it has the whole catalog, since it would answer with other
          # versions than the rest. What it has already needs no source.
          startupProbe:
            exec:
              command: [loractl, apply, /etc/lorad/catalog.json]
            periodSeconds: 5
            timeoutSeconds: 600
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          # lorad replaces a dead worker itself and resumes its requests, so leave it ten minutes.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 60
          # Gateways stop sending before lorad starts refusing.
          lifecycle:
            preStop:
              exec: {command: [sleep, "10"]}
          # The host cache takes up to half of the memory limit.
          resources:
            requests: {cpu: "4"}
            limits: {memory: 48Gi, nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/lorad}
            - {name: catalog, mountPath: /etc/lorad, readOnly: true}
            - {name: run, mountPath: /run/lorad}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: catalog, configMap: {name: lorad-catalog}}
        - {name: run, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
  # The base model and the adapters. SQLite needs a block volume's file system, not NFS.
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 200Gi}
---
# Any ready pod, whatever the adapter. gateway.yaml routes by adapter.
apiVersion: v1
kind: Service
metadata:
  name: lorad
spec:
  selector: {app: lorad}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# Each pod by name, such as lorad-0.lorad-pods, for `loractl apply` and Prometheus.
apiVersion: v1
kind: Service
metadata:
  name: lorad-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: lorad}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: lorad
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: lorad}
