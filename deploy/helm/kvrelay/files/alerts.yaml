# Each alert has an entry under "Runbook" in docs/operations.md.
# Every router exports every worker's series, so those are first reduced with `max by (worker)`.
# `role!=""` leaves out a job that scrapes the workers' own ports.
groups:
  - name: kvrelay-service
    rules:
      - alert: KvrelayNotServing
        expr: max by (namespace, job) (kvrelay_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no router that can generate."
          runbook: docs/operations.md#kvrelaynotserving

      - alert: KvrelayRoutersUnreachable
        expr: |
          group by (namespace, job) (last_over_time(kvrelay_ready[1h]))
          unless group by (namespace, job) (kvrelay_ready)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "No router of {{ $labels.job }} can be scraped."
          runbook: docs/operations.md#kvrelayroutersunreachable

      - alert: KvrelayRequestsFailing
        expr: |
          sum by (namespace, job) (
            rate(kvrelay_requests_total{outcome=~"unavailable|timeout|aborted|error"}[5m]))
          / sum by (namespace, job) (rate(kvrelay_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} fails {{ $value | humanizePercentage }} of its requests."
          runbook: docs/operations.md#kvrelayrequestsfailing

      - alert: KvrelayOverloaded
        expr: |
          sum by (namespace, job) (rate(kvrelay_requests_total{outcome="overloaded"}[5m]))
          / sum by (namespace, job) (rate(kvrelay_requests_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} refuses {{ $value | humanizePercentage }} of its requests."
          runbook: docs/operations.md#kvrelayoverloaded

      - alert: KvrelaySlowFirstToken
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, le) (
            rate(kvrelay_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One answer in 20 of {{ $labels.job }} takes over 10 s to begin."
          runbook: docs/operations.md#kvrelayslowfirsttoken

      - alert: KvrelaySlowStreams
        expr: |
          histogram_quantile(0.95, sum by (namespace, job, le) (
            rate(kvrelay_inter_token_latency_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One gap in 20 between the tokens of {{ $labels.job }} is over 0.5 s."
          runbook: docs/operations.md#kvrelayslowstreams

  - name: kvrelay-capacity
    rules:
      - alert: KvrelayPrefillSaturated
        expr: |
          avg by (namespace, job) (max by (namespace, job, worker) (
            rate(kvrelay_busy_seconds_total{role="prefill"}[5m]))) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Grow the prefill pool of {{ $labels.job }}."
          runbook: docs/operations.md#kvrelayprefillsaturated

      # Requests that wait for prefill hold decode's pages, so a slow prefill fills decode too.
      - alert: KvrelayDecodeSaturated
        expr: |
          avg by (namespace, job) (max by (namespace, job, worker) (
            avg_over_time(kvrelay_sequences{role="decode", state="waiting"}[5m]))) > 1
          unless avg by (namespace, job) (max by (namespace, job, worker) (
            rate(kvrelay_busy_seconds_total{role="prefill"}[5m]))) > 0.85
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Grow the decode pool of {{ $labels.job }}."
          runbook: docs/operations.md#kvrelaydecodesaturated

      - alert: KvrelayRetracting
        expr: |
          sum by (namespace, job) (max by (namespace, job, worker) (
            rate(kvrelay_retractions_total{role="decode"}[5m])))
          / sum by (namespace, job) (rate(kvrelay_request_duration_seconds_count[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} pauses streams, {{ $value | humanize }} times an answer."
          runbook: docs/operations.md#kvrelayretracting

      - alert: KvrelayRouterSaturated
        expr: |
          rate(kvrelay_process_cpu_seconds_total[5m]) > 0.8
          and on (namespace, job, instance) kvrelay_ready
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The router at {{ $labels.instance }} is near its one core."
          runbook: docs/operations.md#kvrelayroutersaturated

  - name: kvrelay-workers
    rules:
      # A worker is `down` while it loads. The chart sets `for` from `startupSeconds`.
      - alert: KvrelayWorkersNotReady
        expr: |
          max by (namespace, job, role) (
            sum without (state) (kvrelay_workers{state=~"down|starting"})) > 0
        for: 35m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} cannot use {{ $value }} of its {{ $labels.role }} workers."
          runbook: docs/operations.md#kvrelayworkersnotready

      # Each start has a new id.
      - alert: KvrelayWorkerRestarting
        expr: |
          count by (namespace, job, role, address) (
            group by (namespace, job, role, address, worker) (
              last_over_time(kvrelay_worker_info[30m]))) > 3
        labels: {severity: warning}
        annotations:
          summary: "The worker at {{ $labels.address }} had {{ $value }} lives in 30 minutes."
          runbook: docs/operations.md#kvrelayworkerrestarting

      - alert: KvrelayWeightsMismatch
        expr: |
          max by (namespace, job, role, worker) (kvrelay_worker_weights_mismatch{role!=""}) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The files of {{ $labels.worker }} are not the fleet's weights or adapters."
          runbook: docs/operations.md#kvrelayweightsmismatch

      - alert: KvrelayTransfersFailing
        expr: |
          max by (namespace, job, role, worker) (
            rate(kvrelay_transfer_failures_total{role!=""}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} keeps failing to pull pages."
          runbook: docs/operations.md#kvrelaytransfersfailing

      - alert: KvrelayTransfersOverGrpc
        expr: |
          max by (namespace, job, role, worker) (
            rate(kvrelay_transfer_bytes_total{role!="", transport="grpc"}[5m])) > 0
          and on (namespace, job) kvrelay_worker_info{transport="nixl"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} pulls pages over gRPC, in a fleet that has NIXL."
          runbook: docs/operations.md#kvrelaytransfersovergrpc

      - alert: KvrelayPagesQuarantined
        expr: |
          max by (namespace, job, role, worker) (kvrelay_pages{role!="", state="quarantined"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} has {{ $value }} pages behind a read that has not ended."
          runbook: docs/operations.md#kvrelaypagesquarantined
