keys:
  - {name: team-a, secret_env: TEAM_A_KEY}
tls: {cert: tls.crt, key: tls.key}
