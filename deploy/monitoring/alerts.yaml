# Prometheus rules for serve-gateway. docs/troubleshooting.md says what to do about each.
groups:
  - name: serve-gateway
    rules:
      - alert: GatewayApplicationOnFallback
        expr: max by (application, reason) (gateway_fallback) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} goes through Serve's proxy, because {{ $labels.reason }}."

      - alert: GatewayDown
        expr: up == 0 and on (job, instance) max_over_time(gateway_info[1h])
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The gateway at {{ $labels.instance }} does not answer scrapes."

      - alert: GatewayNotReady
        expr: gateway_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The gateway at {{ $labels.instance }} is not ready."

      - alert: GatewayTableStale
        expr: gateway_table_age_seconds > 60 or gateway_bridge_connected == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The gateway at {{ $labels.instance }} does not hear Serve's controller, and serves from its last table."

      - alert: GatewayConfigPending
        expr: gateway_config_pending == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The configuration of the gateway at {{ $labels.instance }} is not all in force ({{ $labels.reason }}); `gateway status` says why."

      - alert: GatewayApplicationBroken
        expr: max by (application) (gateway_application_state{state=~"failed|unhealthy|waiting_for_resources"} or 0 * gateway_application_state) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} has failed, is unhealthy or waits for resources; `gateway status` has Serve's message."

      - alert: GatewayReplicaUnreachable
        expr: max by (application, deployment) (gateway_replicas{link="unreachable"}) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A gateway cannot reach {{ $value }} replicas of {{ $labels.application }}."

      # `and on (job, instance) gateway_info` leaves out Serve's own proxies, which use the same names.
      - alert: GatewayHttpErrors
        expr: >-
          sum by (application) (rate(ray_serve_num_http_requests_total{application!="", status_code=~"5.."}[5m]) and on (job, instance) gateway_info)
          / sum by (application) (rate(ray_serve_num_http_requests_total[5m]) and on (job, instance) gateway_info)
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of HTTP requests to {{ $labels.application }} end in a 5xx."

      - alert: GatewayGrpcErrors
        expr: >-
          sum by (application) (rate(ray_serve_num_grpc_requests_total{application!="", status_code=~"UNKNOWN|INTERNAL|UNAVAILABLE|DATA_LOSS"}[5m]) and on (job, instance) gateway_info)
          / sum by (application) (rate(ray_serve_num_grpc_requests_total[5m]) and on (job, instance) gateway_info)
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of gRPC calls to {{ $labels.application }} end in a server error."

      - alert: GatewaySheddingLoad
        expr: sum by (application) (rate(gateway_refusals_total{reason="overloaded"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The queue for {{ $labels.application }} is full, and requests are refused."

      - alert: GatewayServiceSlow
        expr: max by (application, kind) (gateway_diagnosis{kind!~"failing|too_few_clients|gateway_saturated|slow_deployment|handle_calls"}) == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.application }} is slow ({{ $labels.kind }}); `gateway status` explains."

      - alert: GatewayWorkerSaturated
        expr: gateway_worker_busy_ratio > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A worker at {{ $labels.instance }} has no time to spare."

      - alert: GatewayWorkerRestarted
        expr: increase(gateway_worker_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A worker at {{ $labels.instance }} died and was replaced."
