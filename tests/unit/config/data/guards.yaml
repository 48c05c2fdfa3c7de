keys:
  - name: team-a
    sha256: 4bb24efc4bb24efc4bb24efc4bb24efc4bb24efc4bb24efc4bb24efc4bb24efc
    models: [small, smart]
    max_concurrent: 20
    expires: "2027-06-30"

jwt:
  - issuer: https://login.example.com
    audience: serve
    name_claim: sub
    require: {groups: ml, email_verified: true}
    cookie: access_token
    apps: [classifier, chat]
    requests_per_second: 10

apps:
  "*":
    allow: [10.0.0.0/8, "2001:db8::/32"]
  dashboard:
    auth: none
    forward_auth:
      url: http://127.0.0.1:4180/oauth2/auth
      copy_headers: [x-auth-request-user]
      timeout: 2s
  public:
    auth: none
    allow: off
    hosts: [api.example.com]
    per_address: {requests_per_second: 0.5, burst: 1000}
  classifier:
    split: {classifier: 95, classifier-next: 5}
    split_header: x-canary
    filters:
      - use: tests.apps.plugins:Gate
        with: {password: {a: [1, 2.5, true, no, 007, "1"]}}
