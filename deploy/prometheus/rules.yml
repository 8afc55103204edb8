# One job is one model. Give each model's replicas a job of their own.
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

      # Without drift the percentile is uniform, so the mean of 200 has a standard error of 0.02: this is five of them.
      - alert: CalibserveScoreDrift
        expr: abs(job:calibserve_entropy_percentile:mean10m - 0.5) > 0.1 and job:calibserve_scored:increase10m >= 200
        labels: {severity: warning}
        annotations:
          summary: Traffic no longer resembles the validation set. Look at recent inputs; if they are the new normal, refit on some.

      - alert: CalibserveFlagRate
        expr: >-
          job:calibserve_ood_flags:ratio10m > 1 - min by (job) (calibserve_ood_threshold) + 0.08
          and job:calibserve_scored:increase10m >= 200
        labels: {severity: warning}
        annotations:
          summary: Far more images are flagged as out of distribution than the threshold gives by chance.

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
