apiVersion: 1
providers:
  - name: serve-gateway
    options: {path: /etc/dashboards}
