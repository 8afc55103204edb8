# These rules take one Prometheus job to be one model, so give each model's replicas a job of their own.
groups:
  - name: calibserve
    rules:
      - record: job:calibserve_scored:increase10m
        expr: sum by (job) (increase(calibserve_entropy_percentile_count[10m]))
      - record: job:calibserve_entropy_percentile:mean10m
        expr: sum by (job) (increase(calibserve_entropy_percentile_sum[10m])) / job:calibserve_scored:increase10m
      - record: job:calibserve_ood_flags:ratio10m
        expr: sum by (job) (increase(calibserve_ood_flags_total[10m])) / job:calibserve_scored:increase10m
      - record: job_status:calibserve_requests:rate5m
        expr: sum by (job, status) (rate(calibserve_requests_total{route!~"/healthz|/readyz|/metrics|/v2/health/.*"}[5m]))

      # The service does the statistics for drift and for the audit, so these four rules only read its verdicts.
      - alert: CalibserveFlagRate
        expr: max by (job) (calibserve_drift_foreign) == 1
        labels: {severity: warning}
        annotations:
          summary: Many recent images are unlike the validation set, so their answers cannot be trusted. Look at recent inputs.

      - alert: CalibserveScoreDrift
        expr: max by (job) (calibserve_drift_shifted) == 1 or max by (job) (calibserve_drift_foreign) == 1
        labels: {severity: info}
        annotations:
          summary: Traffic no longer resembles the validation set. Look at recent inputs; if they are the new normal, refit on some.

      - alert: CalibserveGuaranteeBroken
        expr: max by (job) (calibserve_audit_guarantee_broken) == 1
        labels: {severity: critical}
        annotations:
          summary: Audit labels show that the error bound or the coverage no longer holds. Refit with source=feedback.

      - alert: CalibserveAuditBiased
        expr: max by (job) (calibserve_audit_biased) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: The labelled audit images are not a fair part of those drawn, so there are no audit figures. Label the rest too.

      # A job is taken for calibserve's if it has had its metrics in the last day, or has it in its name.
      - alert: CalibserveReplicaDown
        expr: up == 0 and on (job) (last_over_time(calibserve_store_up[1d]) or up{job=~".*calibserve.*"})
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica does not answer. Read its log.

      - alert: CalibserveErrors
        expr: >-
          sum by (job) (job_status:calibserve_requests:rate5m{status=~"5..", status!="503"})
          / sum by (job) (job_status:calibserve_requests:rate5m) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail. The log has each failure under its request id.

      - alert: CalibserveOverloaded
        expr: >-
          sum by (job) (job_status:calibserve_requests:rate5m{status="503"})
          / sum by (job) (job_status:calibserve_requests:rate5m) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests are turned away. Add replicas, or use fewer passes.

      - alert: CalibserveUncalibrated
        expr: min by (job) (calibserve_calibration_version) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: No calibration is active, so probabilities are raw and nothing is flagged. Refit.

      - alert: CalibserveVersionsDiffer
        expr: max by (job) (calibserve_calibration_version) != min by (job) (calibserve_calibration_version)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Replicas serve different calibration versions. Check that they share one store, and can reach it.

      - alert: CalibserveStoreDown
        expr: min by (job) (calibserve_store_up) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The calibration store does not answer. Predictions go on; refits, rollbacks and new replicas wait.

      - alert: CalibserveVersionUnusable
        expr: min by (job) (calibserve_active_version_usable) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A replica cannot use the store's active version, which is unreadable or was fitted for other dropout. Refit or roll back.
