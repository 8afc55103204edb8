# promtool test rules rules.test.yml
rule_files: [rules.yml]

tests:
  - name: drift and flags fire for shifted traffic, and not for usual or scarce traffic
    interval: 1m
    input_series:
      - {series: 'calibserve_entropy_percentile_count{job="a"}', values: 0+100x20}
      - {series: 'calibserve_entropy_percentile_sum{job="a"}', values: 0+80x20}
      - {series: 'calibserve_ood_flags_total{job="a"}', values: 0+20x20}
      - {series: 'calibserve_ood_threshold{job="a"}', values: 0.95x20}
      - {series: 'calibserve_entropy_percentile_count{job="usual"}', values: 0+100x20}
      - {series: 'calibserve_entropy_percentile_sum{job="usual"}', values: 0+52x20}
      - {series: 'calibserve_ood_flags_total{job="usual"}', values: 0+6x20}
      - {series: 'calibserve_ood_threshold{job="usual"}', values: 0.95x20}
      - {series: 'calibserve_entropy_percentile_count{job="scarce"}', values: 0+5x20}
      - {series: 'calibserve_entropy_percentile_sum{job="scarce"}', values: 0+5x20}
      - {series: 'calibserve_ood_flags_total{job="scarce"}', values: 0+5x20}
      - {series: 'calibserve_ood_threshold{job="scarce"}', values: 0.95x20}
    alert_rule_test:
      - alertname: CalibserveScoreDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: Traffic no longer resembles the validation set. Look at recent inputs; if they are the new normal, refit on some.
      - alertname: CalibserveFlagRate
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: Far more images are flagged as out of distribution than the threshold gives by chance.

  - name: traffic that is easier than the validation set is drift too
    interval: 1m
    input_series:
      - {series: 'calibserve_entropy_percentile_count{job="a"}', values: 0+100x20}
      - {series: 'calibserve_entropy_percentile_sum{job="a"}', values: 0+30x20}
      - {series: 'calibserve_ood_flags_total{job="a"}', values: 0+0x20}
      - {series: 'calibserve_ood_threshold{job="a"}', values: 0.95x20}
    alert_rule_test:
      - alertname: CalibserveScoreDrift
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: Traffic no longer resembles the validation set. Look at recent inputs; if they are the new normal, refit on some.
      - {alertname: CalibserveFlagRate, eval_time: 15m, exp_alerts: []}

  - name: errors leave out bad requests and overload
    interval: 1m
    input_series:
      - {series: 'calibserve_requests_total{job="a", route="/v1/predict", status="200"}', values: 0+90x20}
      - {series: 'calibserve_requests_total{job="a", route="/v1/predict", status="500"}', values: 0+10x20}
      - {series: 'calibserve_requests_total{job="b", route="/v1/predict", status="200"}', values: 0+90x20}
      - {series: 'calibserve_requests_total{job="b", route="/v1/predict", status="422"}', values: 0+50x20}
      - {series: 'calibserve_requests_total{job="b", route="/v1/predict", status="503"}', values: 0+2x20}
    alert_rule_test:
      - {alertname: CalibserveErrors, eval_time: 3m, exp_alerts: []}
      - alertname: CalibserveErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: a, severity: critical}
            exp_annotations:
              summary: Over 1% of requests fail. The log has each failure under its request id.
      - {alertname: CalibserveOverloaded, eval_time: 15m, exp_alerts: []}

  - name: probes do not dilute overload
    interval: 1m
    input_series:
      - {series: 'calibserve_requests_total{job="a", route="/v1/predict", status="200"}', values: 0+90x20}
      - {series: 'calibserve_requests_total{job="a", route="/v1/predict", status="503"}', values: 0+10x20}
      - {series: 'calibserve_requests_total{job="a", route="/healthz", status="200"}', values: 0+1000x20}
    alert_rule_test:
      - alertname: CalibserveOverloaded
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: Over 5% of requests are turned away. Add replicas, or use fewer passes.
      - {alertname: CalibserveErrors, eval_time: 15m, exp_alerts: []}

  - name: a service that stays uncalibrated
    interval: 1m
    input_series:
      - {series: 'calibserve_calibration_version{job="a", instance="1"}', values: 0x20}
      - {series: 'calibserve_calibration_version{job="b", instance="1"}', values: 0x5 1x15}
    alert_rule_test:
      - {alertname: CalibserveUncalibrated, eval_time: 10m, exp_alerts: []}
      - alertname: CalibserveUncalibrated
        eval_time: 16m
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: No calibration is active, so probabilities are raw and nothing is flagged. Refit.

  - name: replicas that stay apart, and not those that catch up
    interval: 1m
    input_series:
      - {series: 'calibserve_calibration_version{job="a", instance="1"}', values: 2x20}
      - {series: 'calibserve_calibration_version{job="a", instance="2"}', values: 1x20}
      - {series: 'calibserve_calibration_version{job="b", instance="1"}', values: 2x20}
      - {series: 'calibserve_calibration_version{job="b", instance="2"}', values: 1x2 2x18}
    alert_rule_test:
      - alertname: CalibserveVersionsDiffer
        eval_time: 6m
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: Replicas serve different calibration versions. Check that they share one store, and can reach it.

  - name: a store that stays down
    interval: 1m
    input_series:
      - {series: 'calibserve_store_up{job="a"}', values: 1 0x10}
      - {series: 'calibserve_store_up{job="b"}', values: 1 0 1x9}
    alert_rule_test:
      - alertname: CalibserveStoreDown
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: The calibration store does not answer. Predictions go on; refits, rollbacks and new replicas wait.
