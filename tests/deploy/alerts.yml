# For `promtool test rules`. In each test "bad" has to fire, and its near misses must not.
rule_files: [../../docs/deploy/monitoring/alerts.yml]
evaluation_interval: 1m
tests:
  - name: a daemon that is down, but not one that restarts
    interval: 1m
    input_series:
      - {series: 'up{job="lorad", instance="bad"}', values: 0x10}
      - {series: 'up{job="lorad", instance="restarted"}', values: 1x6 0x3}
      - {series: 'up{job="other", instance="other"}', values: 0x10}
    alert_rule_test:
      - eval_time: 10m
        alertname: LoradDown
        exp_alerts:
          - exp_labels: {severity: critical, job: lorad, instance: bad}
            exp_annotations: {summary: "bad is down, or still starting", action: Read its log.}

  - name: a replica that stays down, and a worker that keeps dying
    interval: 1m
    input_series:
      - {series: 'lorad_replica_ready{instance="bad", device="cuda:1"}', values: 0x30}
      - {series: 'lorad_replica_ready{instance="bad", device="cuda:0"}', values: 1x26 0x3}
      - {series: 'lorad_worker_restarts_total{instance="bad", device="cuda:1"}', values: 0x9 1x9 2x4 3x5}
      - {series: 'lorad_worker_restarts_total{instance="once", device="cuda:0"}', values: 7x20 8x9}
    alert_rule_test:
      - eval_time: 30m
        alertname: LoradReplicaDown
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad, device: "cuda:1"}
            exp_annotations:
              summary: "cuda:1 on bad takes no requests"
              action: "`loractl why` says why its worker won't start."
      - eval_time: 30m
        alertname: LoradWorkerRestarting
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, device: "cuda:1"}
            exp_annotations:
              summary: "The worker of cuda:1 on bad keeps being replaced"
              action: "`loractl events` has each cause."

  - name: failures and refusals, but not the clients' own mistakes
    interval: 1m
    input_series:
      - {series: 'lorad_requests_total{instance="bad", status="200"}', values: 0+70x20}
      - {series: 'lorad_requests_total{instance="bad", status="500"}', values: 0+10x20}
      - {series: 'lorad_requests_total{instance="bad", status="429"}', values: 0+20x20}
      - {series: 'lorad_requests_total{instance="fine", status="200"}', values: 0+50x20}
      - {series: 'lorad_requests_total{instance="fine", status="404"}', values: 0+48x20}
      - {series: 'lorad_requests_total{instance="fine", status="500"}', values: 0+1x20}
      - {series: 'lorad_requests_total{instance="fine", status="429"}', values: 0+1x20}
      - {series: 'lorad_requests_total{instance="idle", status="500"}', values: 9x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: LoradErrors
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: 10% of requests fail on bad, action: Run `loractl why`.}
      - eval_time: 20m
        alertname: LoradRefusing
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: 20% of requests get 429 on bad
              action: Add capacity, unless the log shows one key at its own limit.

  - name: one quiet adapter that fails beside a busy one
    interval: 1m
    input_series:
      - {series: 'lorad_adapter_requests_total{instance="bad", adapter="legal"}', values: 0+1x20}
      - {series: 'lorad_adapter_errors_total{instance="bad", adapter="legal"}', values: 0+1x20}
      - {series: 'lorad_adapter_requests_total{instance="bad", adapter="sql"}', values: 0+900x20}
      - {series: 'lorad_adapter_errors_total{instance="bad", adapter="sql"}', values: 0+2x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: LoradAdapterFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, adapter: legal}
            exp_annotations:
              summary: Most requests for 'legal' fail on bad
              action: Run `loractl why NAME`, and roll back if a new version is the cause.

  - name: long waits and slow first tokens, but not a burst
    interval: 1m
    input_series:
      - {series: 'lorad_oldest_wait_seconds{instance="bad", cause="kv_pages"}', values: 30x20}
      - {series: 'lorad_oldest_wait_seconds{instance="bad", cause="step_room"}', values: 2x20}
      - {series: 'lorad_oldest_wait_seconds{instance="bad", cause="key_limit"}', values: 60x20}
      - {series: 'lorad_oldest_wait_seconds{instance="burst", cause="kv_pages"}', values: 0x18 30 30}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="lorad", instance="bad", le="5"}', values: 0+90x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="lorad", instance="bad", le="10"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="lorad", instance="bad", le="+Inf"}', values: 0+100x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="lorad", instance="fine", le="5"}', values: 0+999x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="lorad", instance="fine", le="10"}', values: 0+1000x20}
      - {series: 'vllm:time_to_first_token_seconds_bucket{job="lorad", instance="fine", le="+Inf"}', values: 0+1000x20}
    alert_rule_test:
      - eval_time: 20m
        alertname: LoradLongWaits
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, cause: kv_pages}
            exp_annotations:
              summary: Requests on bad wait over 10 s for kv_pages
              action: "`loractl why` names the remedy."
      - eval_time: 20m
        alertname: LoradSlowFirstToken
        exp_alerts:
          - exp_labels: {severity: warning, job: lorad, instance: bad}
            exp_annotations:
              summary: One first token in a hundred takes over 5 s on bad
              action: "`loractl why ID` shows where a request's time went."

  - name: thrashing, but not on a daemon that is nearly idle
    interval: 1m
    input_series:
      - {series: 'lorad_requests_total{instance="bad", status="200"}', values: 0+100x30}
      - {series: 'lorad_evictions_total{instance="bad", device="cuda:0"}', values: 0+40x30}
      - {series: 'lorad_evictions_total{instance="bad", device="cuda:1"}', values: 0+40x30}
      - {series: 'lorad_requests_total{instance="fine", status="200"}', values: 0+100x30}
      - {series: 'lorad_evictions_total{instance="fine", device="cuda:0"}', values: 0+20x30}
      - {series: 'lorad_requests_total{instance="idle", status="200"}', values: 0+1x30}
      - {series: 'lorad_evictions_total{instance="idle", device="cuda:0"}', values: 0+1x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: LoradThrashing
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: Most requests on bad push an adapter off its device
              action: Raise the adapter memory fraction, or route requests by adapter.

  - name: a disk that is low or filling fast, and a store near its bound
    interval: 1m
    input_series:
      - {series: 'lorad_disk_size_bytes{instance="bad"}', values: 1000x30}
      - {series: 'lorad_disk_free_bytes{instance="bad"}', values: 90x30}
      - {series: 'lorad_disk_size_bytes{instance="bad-soon"}', values: 1000x30}
      - {series: 'lorad_disk_free_bytes{instance="bad-soon"}', values: 500-5x30}
      - {series: 'lorad_disk_size_bytes{instance="slow"}', values: 1000x30}
      - {series: 'lorad_disk_free_bytes{instance="slow"}', values: 400-1x30}
      - {series: 'lorad_store_bytes{instance="bad"}', values: 95x30}
      - {series: 'lorad_store_limit_bytes{instance="bad"}', values: 100x30}
      - {series: 'lorad_store_bytes{instance="roomy"}', values: 85x30}
      - {series: 'lorad_store_limit_bytes{instance="roomy"}', values: 100x30}
      - {series: 'lorad_store_bytes{instance="unbounded"}', values: 95x30}
      - {series: 'lorad_store_limit_bytes{instance="unbounded"}', values: 0x30}
    alert_rule_test:
      - eval_time: 30m
        alertname: LoradDiskFilling
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The state folder's disk on bad is filling up
              action: Remove versions, set --keep-versions, or free other space.
          - exp_labels: {severity: warning, instance: bad-soon}
            exp_annotations:
              summary: The state folder's disk on bad-soon is filling up
              action: Remove versions, set --keep-versions, or free other space.
      - eval_time: 30m
        alertname: LoradStoreFilling
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: The store on bad is close to --store-size
              action: Remove versions, set --keep-versions, or raise --store-size.

  - name: catalogs that stay different, but not during a roll-out
    interval: 1m
    input_series:
      - {series: 'lorad_adapters{job="bad", instance="a"}', values: 120x40}
      - {series: 'lorad_adapters{job="bad", instance="b"}', values: 119x40}
      - {series: 'lorad_adapters{job="rolling", instance="a"}', values: 119x30 120x9}
      - {series: 'lorad_adapters{job="rolling", instance="b"}', values: 119x40}
    alert_rule_test:
      - eval_time: 40m
        alertname: LoradCatalogsDiffer
        exp_alerts:
          - exp_labels: {severity: warning, job: bad}
            exp_annotations:
              summary: The daemons don't have the same number of adapters
              action: Run `loractl apply` with all of them.
