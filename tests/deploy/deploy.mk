# The longer checks of docs/deploy/README.md.
.PHONY: test-browser test-kubernetes bench-routing

test-browser: $(PROGRAMS) $(PYTHON_READY) | $(BUILD)/installed/test ## TLS and CORS from a headless Chromium
	@.ci/install chromium
	$(call pytest,$(BUILD),browser,tests/deploy/test_browser.py)
	$(call summary,browser)

# Debian has no API server. Without one on the PATH, conda-forge's is installed here.
KUBERNETES := $(abspath $(BUILD)/kubernetes)
$(KUBERNETES)/bin/kube-apiserver:
	@command -v micromamba >/dev/null || { echo "This needs micromamba, or else etcd, kubectl," \
		"kube-apiserver and kube-controller-manager on the PATH." >&2; false; }
	micromamba create -y -q -p $(KUBERNETES) -c conda-forge kubernetes-server kubernetes-client etcd

test-kubernetes: export PATH := $(PATH):$(KUBERNETES)/bin
test-kubernetes: export KUBERNETES_CRDS := $(CRDS)
test-kubernetes: $(if $(shell command -v kube-apiserver),,$(KUBERNETES)/bin/kube-apiserver)
test-kubernetes: $(PYTHON_READY) ## the manifests against a real API server; CRDS=PATH adds the gateway's kinds
	$(call pytest,$(BUILD),kubernetes,tests/deploy/test_kubernetes.py)
	$(call summary,kubernetes)

bench-routing: $(PROGRAMS) $(PYTHON_READY) | $(BUILD)/installed/test ## swaps behind HAProxy's hashing and behind round robin
	LORAD_BUILD=$(BUILD) $(PYTHON) -m tests.bench.routing
