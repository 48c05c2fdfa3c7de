# With first-release.yaml, every value.
enabled: true
nameOverride: edge
fullnameOverride: front
commonLabels: {team: platform, cost-centre: "42", app.kubernetes.io/name: not-the-selector}
image: {digest: "sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef"}
envFrom: [{secretRef: {name: keys}}]
extraContainers:
  - name: logs
    image: example.com/logs:1
    securityContext: &confined {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
extraInitContainers: [{name: fetch, image: "example.com/fetch:1", securityContext: *confined}]
autoscaling:
  behavior: {scaleDown: {stabilizationWindowSeconds: 600}}
service:
  loadBalancerSourceRanges: [10.0.0.0/8]
  externalTrafficPolicy: Local
  internalTrafficPolicy: Cluster
ingress:
  enabled: true
  className: public
  annotations: {note: http}
  hosts: [api.example.com, "*.example.org"]
  paths: [/v1, /classifier]
  tls: [{secretName: api, hosts: [api.example.com]}]
grpcIngress: {enabled: true, annotations: {note: grpc}}
httpRoute:
  enabled: true
  annotations: {note: route}
  parentRefs: [{name: public, namespace: edge}]
  hostnames: [api.example.com]
  rules:
    - matches: [{path: {type: PathPrefix, value: /v1}}]
      timeouts: {request: 0s}
    - filters: [{type: RequestRedirect, requestRedirect: {hostname: example.com}}]
      backendRefs: []
grpcRoute: {enabled: true, parentRefs: [{name: public}], hostnames: [grpc.example.com]}
networkPolicy:
  extraIngress: [{ports: [{port: 2020}]}]
prometheusRule: {enabled: true, labels: {release: prometheus}, skip: [GatewayDown]}
serviceAccount: {create: true, name: caller, annotations: {role: reader}, automount: true}
podSecurityContext: {runAsUser: null, fsGroup: 2000}
securityContext: {readOnlyRootFilesystem: false}
priorityClassName: system-cluster-critical
topologySpreadConstraints:
  - {topologyKey: rack, maxSkew: 2, whenUnsatisfiable: DoNotSchedule}
  - {topologyKey: row, maxSkew: 1, whenUnsatisfiable: ScheduleAnyway, labelSelector: {matchLabels: {team: ml}}}
