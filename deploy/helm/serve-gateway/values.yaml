# The Dockerfile's slim target, pushed to your registry.
image:
  repository: serve-gateway
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# HOST:PORT, in order of preference. The first name must follow a RayService upgrade.
bridges:
  - quickstart-head-svc:8266

# The secret that gateways and bridges share.
token:
  secretName: gateway-token  # keys: token and, during a rotation, token-alt
  value: ""  # if set, the chart creates that Secret
  alt: ""

# The contents of gateway.yaml. Running pods pick up a change.
config: {}

workers: 1  # per pod; request one CPU for each
drainDelay: 5  # seconds of serving after SIGTERM; cover your load balancer's deregistration
drainTimeout: 30  # seconds for open requests after that
zone: ""  # prefer replicas here; "auto" reads the pod's topology.kubernetes.io/zone label

# More variables, as in a container: other GATEWAY_* options, and the secrets that `config` names.
env: []
volumes: []
volumeMounts: []

resources:
  requests: {cpu: "1", memory: 256Mi}
  limits: {memory: 1Gi}

replicas: 2  # with autoscaling, the minimum
autoscaling:
  enabled: true
  maxReplicas: 10
  targetCPUUtilization: 60

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

service:
  type: ClusterIP
  annotations: {}
  httpPort: 8000
  grpcPort: 9000

networkPolicy:
  enabled: true
  clients: []  # peers that may send traffic; empty means anyone
  monitoring:  # peers that may reach the admin port
    - podSelector: {}
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  ray:  # peers that gateways may dial
    - podSelector:
        matchLabels: {ray.io/is-ray-node: "yes"}
  linkPorts: ""  # the bridges' --link-ports, such as 20000-20099; empty allows any port on `ray`
  proxyPorts: [8000, 9000]  # Serve's own proxy, for the fallback
  extraEgress: []

podMonitor:
  enabled: false
  interval: 15s
  labels: {}

podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
