apiVersion: 1
providers:
  - name: calibserve
    options:
      path: /etc/grafana/dashboards
