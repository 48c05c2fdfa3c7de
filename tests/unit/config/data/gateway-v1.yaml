# Every name that the first release accepts. Later releases must read it the same, so never edit it.
keys:
  - name: team-a
    secret_env: TEAM_A_KEY
    apps: [classifier, classifier-next, chat]
    requests_per_second: 100
    burst: 20
    tokens_per_minute: 60000
    priority: high
  - name: batch
    sha256: 4bb24efc9641afc5ded1ca77eabb6e2fcf062d2112ccd61bd8bd6acd89180bae
    requests_per_second: 0.5
    priority: low

apps:
  "*":
    max_body: 256MiB
  docs:
    auth: none
    via: proxy
  chat:
    auth: required
    openai: gateway
    balance: prefix
  classifier:
    timeout: 30s
    max_body: 10MB
    balance: least-load
    cors:
      origins: ["https://app.example.com"]
      methods: [GET, POST]
      headers: [authorization]
      expose_headers: [x-model]
      credentials: true
      max_age: 1h
    split:
      classifier: 97.5
      classifier-next: 2.5
    mirror:
      classifier-shadow: 10

models:
  - id: small
    app: chat
    server: SmallModel
  - id: large
    app: chat
    prefill: LargePrefill
    decode: LargeDecode

trusted_proxies: [10.0.0.0/16, "::1"]

tls:
  cert: server.crt
  key: server.key
  client_ca: authority.pem

limits:
  max_header_bytes: 32KiB
  max_header_fields: 100
  header_timeout: 10
  keep_alive: 2m
  stall_timeout: 45s
  min_bytes_per_second: 512
  max_connections: 5000
  max_queued: 500
  max_queued_bytes: 64MiB
  queue_timeout: 1500ms
  response_buffer: 1MiB
  total_response_buffer: 128MiB
  max_websocket_message: 2MiB
  max_grpc_message: 1GiB
  grpc_connection_age: 10m
