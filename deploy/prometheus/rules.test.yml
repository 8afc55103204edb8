# promtool test rules rules.test.yml
rule_files: [rules.yml]

tests:
  - name: foreign traffic on one replica raises both drift alerts, until it clears
    interval: 1m
    input_series:
      - {series: 'calibserve_drift_foreign{job="a", instance="1"}', values: 0 1x4 0x4}
      - {series: 'calibserve_drift_foreign{job="a", instance="2"}', values: 0x10}
      - {series: 'calibserve_drift_shifted{job="a", instance="1"}', values: 0x10}
    alert_rule_test:
      - alertname: CalibserveFlagRate
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: Many recent images are unlike the validation set, so their answers cannot be trusted. Look at recent inputs.
      - alertname: CalibserveScoreDrift
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: a, severity: info}
            exp_annotations:
              summary: Traffic no longer resembles the validation set. Look at recent inputs; if they are the new normal, refit on some.
      - {alertname: CalibserveFlagRate, eval_time: 8m, exp_alerts: []}
      - {alertname: CalibserveScoreDrift, eval_time: 8m, exp_alerts: []}

  - name: shifted traffic raises only the milder alert
    interval: 1m
    input_series:
      - {series: 'calibserve_drift_foreign{job="a"}', values: 0x5}
      - {series: 'calibserve_drift_shifted{job="a"}', values: 1x5}
    alert_rule_test:
      - {alertname: CalibserveFlagRate, eval_time: 2m, exp_alerts: []}
      - alertname: CalibserveScoreDrift
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: a, severity: info}
            exp_annotations:
              summary: Traffic no longer resembles the validation set. Look at recent inputs; if they are the new normal, refit on some.

  - name: a broken guarantee is one alert for the fleet
    interval: 1m
    input_series:
      - {series: 'calibserve_audit_guarantee_broken{job="a", instance="1"}', values: 0 1x5}
      - {series: 'calibserve_audit_guarantee_broken{job="a", instance="2"}', values: 0 1x5}
    alert_rule_test:
      - {alertname: CalibserveGuaranteeBroken, eval_time: 0m, exp_alerts: []}
      - alertname: CalibserveGuaranteeBroken
        eval_time: 2m
        exp_alerts:
          - exp_labels: {job: a, severity: critical}
            exp_annotations:
              summary: Audit labels show that the error bound or the coverage no longer holds. Refit with source=feedback.

  - name: an audit sample that stays biased, and not one whose labels are still arriving
    interval: 1m
    input_series:
      - {series: 'calibserve_audit_biased{job="a"}', values: 1x70}
      - {series: 'calibserve_audit_biased{job="b"}', values: 1x30 0x40}
    alert_rule_test:
      - {alertname: CalibserveAuditBiased, eval_time: 25m, exp_alerts: []}
      - alertname: CalibserveAuditBiased
        eval_time: 65m
        exp_alerts:
          - exp_labels: {job: a, severity: warning}
            exp_annotations:
              summary: The labelled audit images are not a fair part of those drawn, so there are no audit figures. Label the rest too.

  - name: a replica that died or never started, and not a restart or another program
    interval: 1m
    input_series:
      - {series: 'up{job="a", instance="1"}', values: 1 0x20}
      - {series: 'calibserve_store_up{job="a", instance="1"}', values: 1 stale}
      - {series: 'up{job="a", instance="2"}', values: 1x13 0 1x6}
      - {series: 'up{job="calibserve", instance="1"}', values: 0x20}
      - {series: 'up{job="node", instance="1"}', values: 0x20}
    alert_rule_test:
      - {alertname: CalibserveReplicaDown, eval_time: 1m, exp_alerts: []}
      - alertname: CalibserveReplicaDown
        eval_time: 14m
        exp_alerts:
          - exp_labels: {job: a, instance: "1", severity: critical}
            exp_annotations:
              summary: A replica does not answer. Read its log.
          - exp_labels: {job: calibserve, instance: "1", severity: critical}
            exp_annotations:
              summary: A replica does not answer. Read its log.

  - name: an active version that stays unusable
    interval: 1m
    input_series:
      - {series: 'calibserve_active_version_usable{job="a"}', values: 1 0x10}
      - {series: 'calibserve_active_version_usable{job="b"}', values: 1 0 1x9}
    alert_rule_test:
      - alertname: CalibserveVersionUnusable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {job: a, severity: critical}
            exp_annotations:
              summary: A replica cannot use the store's active version, which is unreadable or was fitted for other dropout. Refit or roll back.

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
