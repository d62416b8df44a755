# For a cluster with the Gateway API's inference extension. You supply the Gateway, and an endpoint
# picker behind the Service lorad-picker, set up as for vLLM: lorad has the same metrics.
# The picker sees adapters' names only with LORAD_METRICS_KEY as its bearer token. For one that can't
# send it, set LORAD_PUBLIC_METRICS to "true" in lorad.yaml.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: lorad
  namespace: lorad
spec:
  selector:
    matchLabels: {app: lorad}
  targetPorts:
    - number: 8000
  endpointPickerRef:
    name: lorad-picker
    port: {number: 9002}
    # Every pod can serve every adapter, so losing the picker only costs swaps.
    failureMode: FailOpen
---
# The admin routes are left out. A picker reads completions and chats, so the rest go to any pod.
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: lorad
  namespace: lorad
spec:
  parentRefs:
    - name: inference-gateway
  rules:
    - matches:
        - path: {type: Exact, value: /v1/completions}
        - path: {type: Exact, value: /v1/chat/completions}
      backendRefs:
        - {group: inference.networking.k8s.io, kind: InferencePool, name: lorad}
      timeouts: {request: 30m}
    - matches:
        - path: {type: Exact, value: /v1/models}
        - path: {type: Exact, value: /v1/responses}
        - path: {type: Exact, value: /v1/messages}
        - path: {type: Exact, value: /v1/messages/count_tokens}
        - path: {type: Exact, value: /tokenize}
        - path: {type: Exact, value: /detokenize}
        - path: {type: Exact, value: /generate}
        - path: {type: Exact, value: /generate_stream}
        - path: {type: Exact, value: /info}
        - path: {type: Exact, value: /}
      backendRefs:
        - {name: lorad, port: 8000}
      timeouts: {request: 30m}
