# yaml-language-server: $schema=../docs/gateway.schema.json
#
#   TEAM_A_KEY=$(openssl rand -hex 32) gateway run --config examples/gateway.yaml
#
# Everything is optional. docs/configuration.md lists every name.

keys:                             # with any key, each application needs one unless it says auth: none
  - name: team-a
    secret_env: TEAM_A_KEY        # or sha256: the output of `printf %s "$KEY" | sha256sum`
    apps: [classifier, classifier-next, chat]
    requests_per_second: 100
    burst: 20
    tokens_per_minute: 60000      # on the OpenAI routes
    priority: high                # high, normal or low

apps:                             # by Serve application name
  "*":                            # defaults for all of them
    max_body: 256MiB
  docs:
    auth: none
  classifier:
    timeout: 30s
    cors:
      origins: ["https://app.example.com"]
    split:                        # percent of this application's traffic
      classifier: 95
      classifier-next: 5
    mirror:                       # percent to copy; the answers are dropped
      classifier-shadow: 10

trusted_proxies: [10.0.0.0/16]    # whose X-Forwarded-* headers to believe

limits:
  queue_timeout: 20s

# tls:
#   cert: /etc/gateway/tls.crt
#   key: /etc/gateway/tls.key
