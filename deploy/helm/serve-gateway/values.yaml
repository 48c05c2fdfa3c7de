enabled: true  # false renders nothing, for a parent chart's condition

nameOverride: ""  # the label app.kubernetes.io/name; objects become RELEASE-NAME
fullnameOverride: ""  # the objects' name; default: the release's
commonLabels: {}  # on every object and pod

# The Dockerfile's slim target, pushed to your registry.
image:
  repository: serve-gateway
  tag: ""  # default: the chart's appVersion
  digest: ""  # sha256:...; wins over the tag
  pullPolicy: IfNotPresent
imagePullSecrets: []

# HOST:PORT, in order of preference. The first name must follow a RayService upgrade.
# For several Ray clusters, write `config.clusters`, which takes the place of this list.
bridges:
  - quickstart-head-svc:8266

# The secret that gateways and bridges share.
token:
  secretName: gateway-token  # keys: token and, during a rotation, token-alt
  value: ""  # if set, the chart creates that Secret
  alt: ""

# The contents of gateway.yaml, checked against its schema. A change replaces the pods.
config: {}
reloadConfig: false  # true: running pods reload a change in about a minute, and Helm does not wait

workers: 1  # per pod; request one CPU for each
drainDelay: 5  # seconds of serving after SIGTERM; cover your load balancer's deregistration
drainTimeout: 30  # seconds for open requests after that
zone: ""  # prefer replicas here; "auto" reads the pod's topology.kubernetes.io/zone label

# More variables, as in a container: other GATEWAY_* options, and the secrets that `config` names.
env: []
envFrom: []
volumes: []
volumeMounts: []
extraContainers: []
extraInitContainers: []

resources:
  requests: {cpu: "1", memory: 256Mi}
  limits: {memory: auto}  # 2Gi a worker and 256Mi, which is enough for the default config.limits

replicas: 2  # with autoscaling, the minimum; 0 stops every pod
autoscaling:
  enabled: true
  maxReplicas: 10
  targetCPUUtilization: 60
  behavior: {}  # as in a HorizontalPodAutoscaler

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
  minAvailable: ""  # a number or a percentage; wins over maxUnavailable

service:
  type: ClusterIP
  labels: {}
  annotations: {}
  httpPort: 8000
  grpcPort: 9000
  loadBalancerSourceRanges: []
  externalTrafficPolicy: ""  # Local keeps clients' addresses
  internalTrafficPolicy: ""

# If you enable both Ingresses, or both routes, give each its own host names.
ingress:
  enabled: false
  className: ""
  annotations: {}
  hosts: []  # names; empty means any
  paths: [/]  # prefixes
  tls: []  # as in an Ingress
grpcIngress:
  enabled: false
  className: ""
  annotations: {}  # most controllers need one that says the backend speaks gRPC
  hosts: []
  paths: [/]
  tls: []

# The Gateway API. A rule without backendRefs leads to this chart's Service.
httpRoute:
  enabled: false
  annotations: {}
  parentRefs: []
  hostnames: []
  rules: [{}]
grpcRoute:
  enabled: false
  annotations: {}
  parentRefs: []
  hostnames: []
  rules: [{}]

# For the gateway pods only. A policy on the Ray pods must open the link ports to the gateways and,
# for handle calls, to other Ray pods.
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
  extraIngress: []  # rules, such as for an extra container's port
  extraEgress: []  # rules, for every other server that `config` or `env` names

podMonitor:
  enabled: false
  interval: 15s
  labels: {}

prometheusRule:
  enabled: false
  labels: {}
  skip: []  # names of alerts in files/alerts.yaml to leave out

serviceAccount:
  create: false
  name: ""  # default: the objects' name with `create`, and otherwise the namespace's default account
  annotations: {}
  automount: false  # the gateway itself never calls Kubernetes

# Yours are merged with these. Set a field to null to drop it.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  seccompProfile: {type: RuntimeDefault}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

podAnnotations: {}
podLabels: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
topologySpreadConstraints:  # one without a labelSelector counts this release's pods
  - {topologyKey: topology.kubernetes.io/zone, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
  - {topologyKey: kubernetes.io/hostname, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway}
