# Prometheus rules for daemons scraped as the job "lorad". Run each `loractl` on the instance named.
groups:
  - name: lorad
    rules:
      - alert: LoradDown
        expr: up{job="lorad"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is down, or still starting"
          action: Read its log.

      - alert: LoradReplicaDown
        expr: lorad_replica_ready == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.device }} on {{ $labels.instance }} takes no requests"
          action: "`loractl why` says why its worker won't start."

      - alert: LoradWorkerRestarting
        expr: increase(lorad_worker_restarts_total[30m]) > 2
        labels: {severity: warning}
        annotations:
          summary: "The worker of {{ $labels.device }} on {{ $labels.instance }} keeps being replaced"
          action: "`loractl events` has each cause."

      - alert: LoradErrors
        expr: |
          sum by (job, instance) (rate(lorad_requests_total{status=~"5.."}[5m]))
            / sum by (job, instance) (rate(lorad_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail on {{ $labels.instance }}"
          action: Run `loractl why`.

      - alert: LoradAdapterFailing
        expr: rate(lorad_adapter_errors_total[10m]) / rate(lorad_adapter_requests_total[10m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Most requests for '{{ $labels.adapter }}' fail on {{ $labels.instance }}"
          action: Run `loractl why NAME`, and roll back if a new version is the cause.

      - alert: LoradRefusing
        expr: |
          sum by (job, instance) (rate(lorad_requests_total{status="429"}[5m]))
            / sum by (job, instance) (rate(lorad_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get 429 on {{ $labels.instance }}"
          action: Add capacity, unless the log shows one key at its own limit.

      - alert: LoradLongWaits
        expr: max by (job, instance, cause) (lorad_oldest_wait_seconds{cause!="key_limit"}) > 10
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.instance }} wait over 10 s for {{ $labels.cause }}"
          action: "`loractl why` names the remedy."

      - alert: LoradSlowFirstToken
        expr: |
          histogram_quantile(0.99,
            sum by (job, instance, le) (rate(vllm:time_to_first_token_seconds_bucket{job="lorad"}[5m]))) > 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "One first token in a hundred takes over 5 s on {{ $labels.instance }}"
          action: "`loractl why ID` shows where a request's time went."

      # Loading into free room, as after a start, evicts nothing.
      - alert: LoradThrashing
        expr: |
          sum by (job, instance) (rate(lorad_evictions_total[10m]))
            / (sum by (job, instance) (rate(lorad_requests_total[10m])) > 0.3) > 0.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Most requests on {{ $labels.instance }} push an adapter off its device"
          action: Raise the adapter memory fraction, or route requests by adapter.

      # The second half catches a disk that is filling fast: it would be full within four hours.
      - alert: LoradDiskFilling
        expr: |
          lorad_disk_free_bytes < 0.1 * lorad_disk_size_bytes
            or (lorad_disk_free_bytes < 0.5 * lorad_disk_size_bytes
                and predict_linear(lorad_disk_free_bytes[30m], 4 * 3600) < 0)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The state folder's disk on {{ $labels.instance }} is filling up"
          action: Remove versions, set --keep-versions, or free other space.

      - alert: LoradStoreFilling
        expr: lorad_store_bytes / (lorad_store_limit_bytes > 0) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The store on {{ $labels.instance }} is close to --store-size"
          action: Remove versions, set --keep-versions, or raise --store-size.

      # Only the number of names is a metric. `loractl apply --dry-run` compares everything.
      - alert: LoradCatalogsDiffer
        expr: max by (job) (lorad_adapters) != min by (job) (lorad_adapters)
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: The daemons don't have the same number of adapters
          action: Run `loractl apply` with all of them.
