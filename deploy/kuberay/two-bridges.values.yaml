# helm install gateway deploy/helm/serve-gateway -f deploy/kuberay/two-bridges.values.yaml
bridges:
  - quickstart-head-svc:8266
  - quickstart-standby:8266
networkPolicy:
  linkPorts: 20000-20099
