# Keys and TLS for the chart.
#
#   kubectl create secret tls gateway-tls --cert=tls.crt --key=tls.key
#   kubectl create secret generic gateway-keys --from-literal=TEAM_A_KEY="$(openssl rand -hex 32)"
#   helm install gateway deploy/helm/serve-gateway \
#       -f deploy/kuberay/two-bridges.values.yaml -f deploy/kuberay/two-bridges-tls/values.yaml
config:
  keys:
    - {name: team-a, secret_env: TEAM_A_KEY}
  tls: {cert: /etc/tls/tls.crt, key: /etc/tls/tls.key}
envFrom:
  - secretRef: {name: gateway-keys}
volumes:
  - name: tls
    secret: {secretName: gateway-tls}
volumeMounts:
  - {name: tls, mountPath: /etc/tls, readOnly: true}
