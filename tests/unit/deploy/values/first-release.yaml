# Every value of the first chart. It must render the same in every later one.
image: {repository: example.com/serve-gateway, tag: 0.1.0, pullPolicy: Always}
imagePullSecrets: [{name: pull}]
bridges: ["one:8266", "two:8266"]
token: {secretName: ours, value: new, alt: old}
config:
  # The gateway reads all of these as text.
  keys: [{name: 2024, secret_env: A_KEY, requests_per_second: "2.5", burst: "10"}]
  apps: {site: {cors: {origins: ["*"], credentials: "no"}}}
  limits: {max_queued: 2000000}
  tls: {cert: /tls/c, key: /tls/k}
workers: 2
drainDelay: 45
drainTimeout: 600
zone: auto
env:
  - {name: GATEWAY_ACCESS_LOG, value: json}
  - {name: NOTE, value: "two\nlines\n"}
volumes: [{name: tls, secret: {secretName: tls}}]
volumeMounts: [{name: tls, mountPath: /tls}]
resources: {requests: {cpu: "2"}, limits: {memory: 3Gi}}
replicas: 3
autoscaling: {enabled: true, maxReplicas: 20, targetCPUUtilization: 50}
podDisruptionBudget: {enabled: true, maxUnavailable: 25%}
service: {type: LoadBalancer, annotations: {note: text}, httpPort: 80, grpcPort: 81}
networkPolicy:
  enabled: true
  clients: [{ipBlock: {cidr: 10.0.0.0/8}}]
  monitoring: [{podSelector: {}}]
  ray: [{podSelector: {matchLabels: {ray: ours}}}]
  linkPorts: 20000-20099
  proxyPorts: [8001]
  extraEgress: [{ports: [{port: 4318}]}]
podMonitor: {enabled: true, interval: 30s, labels: {release: prometheus}}
podAnnotations: {note: text}
podLabels: {team: ml}
nodeSelector: {pool: edge}
tolerations: [{operator: Exists}]
affinity:
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {team: ml}}}
