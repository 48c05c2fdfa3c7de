global:
  scrape_interval: 5s
  evaluation_interval: 5s
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: serve-gateway
    static_configs:
      - targets: ["gateway-1:9901", "gateway-2:9901"]
