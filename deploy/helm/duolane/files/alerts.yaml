# For Prometheus's rule_files, or the chart's PrometheusRule. The scrape job must be named duolane.
groups:
  - name: duolane
    rules:
      - record: model:duolane_requests:rate5m
        expr: >-
          sum by (job, namespace, service, model) (
            rate(duolane_answers_total[5m])
            or rate(duolane_errors_total{code=~"overloaded|deadline_exceeded|worker_failed|not_ready"}[5m])
          )
      # A deadline that no lane could ever meet (422) is the caller's fault, and is left out.
      - record: model:duolane_misses:rate5m
        expr: >-
          sum by (job, namespace, service, model) (
            rate(duolane_answers_total{outcome="late"}[5m])
            or rate(duolane_errors_total{code=~"overloaded|deadline_exceeded|worker_failed|not_ready"}[5m])
          )

      - alert: DuolaneDown
        expr: up{job="duolane"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
      - alert: DuolaneAbsent
        expr: absent(up{job="duolane"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: There is no replica to scrape.
      - alert: DuolaneNotReady
        expr: duolane_ready == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not been ready for 30 minutes."
      - alert: DuolaneDeadlinesMissed
        expr: >-
          model:duolane_misses:rate5m / model:duolane_requests:rate5m > 0.05
          and model:duolane_requests:rate5m > 0.1
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} misses {{ $value | humanizePercentage }} of its deadlines."
      - alert: DuolaneUnderPressure
        expr: avg by (job, namespace, service) (avg_over_time(duolane_deadline_pressure[5m])) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Requests crowd each other out. Add replicas or devices.
      - alert: DuolanePredictionsTooLow
        expr: >-
          sum by (job, namespace, service, model) (rate(duolane_prediction_error_ratio_bucket{le="1.5"}[15m]))
          / sum by (job, namespace, service, model) (rate(duolane_prediction_error_ratio_count[15m])) < 0.8
          and model:duolane_misses:rate5m / model:duolane_requests:rate5m > 0.01
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} often takes far longer than predicted. Look for CPU throttling."
      - alert: DuolaneWorkersDying
        expr: sum without (mode, cause) (increase(duolane_worker_deaths_total[15m])) > 2.5
        labels: {severity: warning}
        annotations:
          summary: "Workers of {{ $labels.instance }} keep dying. Its log says why."
      - alert: DuolaneModelFailed
        expr: duolane_versions{state="failed"} > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A version on {{ $labels.instance }} failed to load or was set aside."
      - alert: DuolaneModelSetAside
        expr: increase(duolane_versions_set_aside_total[30m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A version or a variant failed on an input that it used to run, on {{ $labels.instance }}."
      - alert: DuolaneModelsThrashing
        expr: >-
          increase(duolane_model_wakes_total[10m]) > 20
          and increase(duolane_model_evictions_total[10m]) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The models in use on {{ $labels.instance }} do not fit --memory-budget-mib."
      - alert: DuolaneStoreUnreachable
        expr: duolane_store_reachable == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot reach the bucket. Loaded models still serve."
      - alert: DuolaneServerErrors
        expr: increase(duolane_api_errors_total{code=~"internal|storage_full"}[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} answered with {{ $labels.code }}."
