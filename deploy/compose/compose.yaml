# export GATEWAY_TOKEN=$(openssl rand -hex 32) RAY_AUTH_TOKEN=$(openssl rand -hex 32)
# docker compose -f deploy/compose/compose.yaml up --build
name: serve-gateway

x-token: &token
  GATEWAY_TOKEN: ${GATEWAY_TOKEN:?set it to a random secret}

x-ray-token: &ray-token
  RAY_AUTH_MODE: token
  RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?set it to another random secret}

x-gateway: &gateway
  build: {context: ../.., target: slim}
  environment:
    <<: *token
    GATEWAY_BRIDGE: ray:8266
    GATEWAY_WORKERS: "1"
    GATEWAY_DRAIN_DELAY: "0"
  restart: unless-stopped
  stop_grace_period: 40s

services:
  ray:
    image: &ray-image ${RAY_IMAGE:-rayproject/ray:2.61.0-py312}
    command: [sh, -c, "ray start --head --disable-usage-stats && exec serve run quickstart:app"]
    environment:
      <<: *ray-token
      PYTHONPATH: /home/ray/app
    init: true
    ipc: shareable
    shm_size: 2gb
    volumes:
      - ray-tmp:/tmp/ray
      - ../../examples:/home/ray/app:ro

  # It shares with Ray what the containers of a pod share.
  bridge:
    build:
      context: ../..
      target: ray
      args: {RAY_IMAGE: *ray-image}
    command: [bridge]
    environment:
      <<: [*token, *ray-token]
      GATEWAY_CLUSTER_TIMEOUT: "0"
    network_mode: service:ray
    pid: service:ray
    ipc: service:ray
    restart: unless-stopped
    volumes:
      - ray-tmp:/tmp/ray

  gateway-1:
    <<: *gateway
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:9000:9000", "127.0.0.1:9901:9901"]

  gateway-2:
    <<: *gateway
    ports: ["127.0.0.1:8001:8000", "127.0.0.1:9001:9000", "127.0.0.1:9902:9901"]

  prometheus:
    image: prom/prometheus:v3.5.0
    command: [--config.file=/etc/prometheus/prometheus.yaml]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ../monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/gateway.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/gateway.yaml:ro
      - ../monitoring/dashboard.json:/etc/dashboards/gateway.json:ro

volumes:
  # In memory, so that any user can write to it and no old cluster's address stays behind.
  ray-tmp:
    driver_opts: {type: tmpfs, device: tmpfs}
