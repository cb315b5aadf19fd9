apiVersion: 1
providers:
  - name: budget-otel
    type: file
    options:
      path: /otel-lgtm/grafana/conf/provisioning/dashboards/custom
