# For `promtool test rules`. Every alert has a case in which it fires and one in which it must not.
rule_files: [../../deploy/helm/duolane/files/alerts.yaml]
tests:
  - name: a replica that is down or stays unready, but not a restart or another job
    interval: 1m
    input_series:
      - {series: 'up{job="duolane", instance="a"}', values: 1 0x40}
      - {series: 'up{job="duolane", instance="b"}', values: 1x7 0 0 0 1x30}
      - {series: 'up{job="other", instance="c"}', values: 0x40}
      - {series: 'duolane_ready{instance="a"}', values: 0x40}
      - {series: 'duolane_ready{instance="b"}', values: 1x19 0x20}
    alert_rule_test:
      - alertname: DuolaneDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: duolane, instance: a}
            exp_annotations: {summary: a cannot be scraped.}
      - {alertname: DuolaneAbsent, eval_time: 10m}
      - alertname: DuolaneNotReady
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a has not been ready for 30 minutes.}

  - name: every replica is gone
    interval: 1m
    input_series:
      - {series: 'up{job="duolane", instance="a"}', values: 1 1 stale}
    alert_rule_test:
      - alertname: DuolaneAbsent
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: duolane}
            exp_annotations: {summary: There is no replica to scrape.}

  - name: late and refused add up over replicas, and callers' faults and a trickle do not count
    interval: 1m
    input_series:
      - {series: 'duolane_answers_total{instance="a", model="busy", outcome="on_time"}', values: 0+920x20}
      - {series: 'duolane_answers_total{instance="a", model="busy", outcome="late"}', values: 0+40x20}
      - {series: 'duolane_errors_total{instance="b", model="busy", code="overloaded"}', values: 0+40x20}
      - {series: 'duolane_errors_total{model="locked-out", code="not_ready"}', values: 0+60x20}
      - {series: 'duolane_answers_total{model="fine", outcome="on_time"}', values: 0+960x20}
      - {series: 'duolane_answers_total{model="fine", outcome="late"}', values: 0+40x20}
      - {series: 'duolane_errors_total{model="fine", code="deadline_too_tight"}', values: 0+900x20}
      - {series: 'duolane_answers_total{model="trickle", outcome="late"}', values: 0+1x20}
    alert_rule_test:
      - {alertname: DuolaneDeadlinesMissed, eval_time: 5m}
      - alertname: DuolaneDeadlinesMissed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: critical, model: busy}
            exp_annotations: {summary: busy misses 8% of its deadlines.}
          - exp_labels: {severity: critical, model: locked-out}
            exp_annotations: {summary: locked-out misses 100% of its deadlines.}

  - name: pressure on a whole service, but not on one of its replicas
    interval: 1m
    input_series:
      - {series: 'duolane_deadline_pressure{service="full", instance="a"}', values: 2x30}
      - {series: 'duolane_deadline_pressure{service="uneven", instance="b"}', values: 1.5x30}
      - {series: 'duolane_deadline_pressure{service="uneven", instance="c"}', values: 0.2x30}
    alert_rule_test:
      - alertname: DuolaneUnderPressure
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, service: full}
            exp_annotations: {summary: Requests crowd each other out. Add replicas or devices.}

  - name: wrong predictions, only where they cost deadlines
    interval: 1m
    input_series:
      - {series: 'duolane_prediction_error_ratio_bucket{model="hurt", le="1.5"}', values: 0+50x30}
      - {series: 'duolane_prediction_error_ratio_count{model="hurt"}', values: 0+100x30}
      - {series: 'duolane_answers_total{model="hurt", outcome="on_time"}', values: 0+98x30}
      - {series: 'duolane_answers_total{model="hurt", outcome="late"}', values: 0+2x30}
      - {series: 'duolane_prediction_error_ratio_bucket{model="relaxed", le="1.5"}', values: 0+50x30}
      - {series: 'duolane_prediction_error_ratio_count{model="relaxed"}', values: 0+100x30}
      - {series: 'duolane_answers_total{model="relaxed", outcome="on_time"}', values: 0+100x30}
      - {series: 'duolane_answers_total{model="relaxed", outcome="late"}', values: 0x30}
    alert_rule_test:
      - alertname: DuolanePredictionsTooLow
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, model: hurt}
            exp_annotations:
              summary: hurt often takes far longer than predicted. Look for CPU throttling.

  - name: replica a has every fault, and b has a little of each
    interval: 1m
    input_series:
      - {series: 'duolane_worker_deaths_total{instance="a", mode="latency", cause="hung"}', values: 0x19 1 2x9}
      - {series: 'duolane_worker_deaths_total{instance="a", mode="throughput", cause="killed"}', values: 0x19 1x10}
      - {series: 'duolane_worker_deaths_total{instance="b", mode="latency", cause="hung"}', values: 0x19 1 2x9}
      - {series: 'duolane_versions{instance="a", state="failed"}', values: 1x30}
      - {series: 'duolane_versions{instance="b", state="failed"}', values: 0x22 1x7}
      - {series: 'duolane_versions{instance="b", state="ready"}', values: 3x30}
      - {series: 'duolane_model_wakes_total{instance="a"}', values: 0+5x30}
      - {series: 'duolane_model_wakes_total{instance="b"}', values: 0+5x30}
      - {series: 'duolane_model_evictions_total{instance="a"}', values: 0+5x30}
      - {series: 'duolane_model_evictions_total{instance="b"}', values: 0+1x30}
      - {series: 'duolane_versions_set_aside_total{instance="a"}', values: 0x19 1x10}
      - {series: 'duolane_versions_set_aside_total{instance="b"}', values: 4x30}
      - {series: 'duolane_store_reachable{instance="a"}', values: 1 0x30}
      - {series: 'duolane_store_reachable{instance="b"}', values: 1x23 0 0 1x4}
      - {series: 'duolane_api_errors_total{instance="a", code="internal"}', values: 0x22 1x7}
      - {series: 'duolane_api_errors_total{instance="b", code="not_found"}', values: 0+9x30}
    alert_rule_test:
      - alertname: DuolaneWorkersDying
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: Workers of a keep dying. Its log says why.}
      - alertname: DuolaneModelFailed
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, state: failed}
            exp_annotations: {summary: A version on a failed to load or was set aside.}
      - alertname: DuolaneModelSetAside
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "A version or a variant failed on an input that it used to run, on a."}
      - alertname: DuolaneModelsThrashing
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: The models in use on a do not fit --memory-budget-mib.}
      - alertname: DuolaneStoreUnreachable
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: a cannot reach the bucket. Loaded models still serve.}
      - alertname: DuolaneServerErrors
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a, code: internal}
            exp_annotations: {summary: a answered with internal.}
