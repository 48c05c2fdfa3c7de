# The source of the chart's values.schema.json. After a change, run update_chart.py.
type: object
additionalProperties: false
properties:
  enabled: &boolean {type: boolean}
  nameOverride: &name {type: string, pattern: "^([a-z]([-a-z0-9]{0,61}[a-z0-9])?)?$"}
  fullnameOverride: *name
  commonLabels: &strings {type: object, additionalProperties: &string {type: string}}
  image:
    <<: &closed {type: object, additionalProperties: false}
    properties:
      repository: *string
      tag: *string
      digest: {type: string, pattern: "^(sha256:[0-9a-f]{64})?$"}
      pullPolicy: {enum: [Always, IfNotPresent, Never]}
  imagePullSecrets: &list {type: array}
  bridges: {type: array, minItems: 1, items: {type: string, pattern: "^[^,/ ]+:[0-9]+$"}}
  token:
    <<: *closed
    properties:
      secretName: {type: string, minLength: 1}
      value: *string
      alt: *string
  reloadConfig: *boolean
  workers: &count {type: integer, minimum: 1}
  drainDelay: &seconds {type: integer, minimum: 0}
  drainTimeout: *seconds
  zone: *string
  env: *list
  envFrom: &objects {type: array, items: &object {type: object}}
  volumes: *list
  volumeMounts: *list
  extraContainers: *objects
  extraInitContainers: *objects
  resources:
    <<: *closed
    properties:
      requests: &amounts {type: [object, "null"]}
      limits: *amounts
      claims: *objects
  replicas: {type: integer, minimum: 0}
  autoscaling:
    <<: *closed
    properties:
      enabled: *boolean
      maxReplicas: *count
      targetCPUUtilization: *count
      behavior: *object
  podDisruptionBudget:
    <<: *closed
    properties:
      enabled: *boolean
      maxUnavailable: &amount {type: [integer, string]}
      minAvailable: *amount
  service:
    <<: *closed
    properties:
      type: {enum: [ClusterIP, NodePort, LoadBalancer]}
      labels: *strings
      annotations: *object
      httpPort: &port {type: integer, minimum: 1, maximum: 65535}
      grpcPort: *port
      loadBalancerSourceRanges: &names {type: array, items: {type: string, minLength: 1}}
      externalTrafficPolicy: &traffic {enum: ["", Cluster, Local]}
      internalTrafficPolicy: *traffic
  ingress: &ingress
    <<: *closed
    properties:
      enabled: *boolean
      className: *string
      annotations: *strings
      hosts: *names
      paths: {type: array, minItems: 1, items: {type: string, pattern: "^/"}}
      tls: *objects
  grpcIngress: *ingress
  httpRoute: &route
    <<: *closed
    properties:
      enabled: *boolean
      annotations: *strings
      parentRefs: {type: array, items: {type: object, required: [name]}}
      hostnames: *names
      rules: {<<: *objects, minItems: 1}
  grpcRoute: *route
  networkPolicy:
    <<: *closed
    properties:
      enabled: *boolean
      clients: *list
      monitoring: *list
      ray: {type: array, minItems: 1}
      linkPorts: {type: string, pattern: "^([0-9]+-[0-9]+)?$"}
      proxyPorts: {type: array, items: *port}
      extraIngress: *objects
      extraEgress: *list
  podMonitor:
    <<: *closed
    properties:
      enabled: *boolean
      interval: *string
      labels: *object
  prometheusRule:
    <<: *closed
    properties:
      enabled: *boolean
      labels: *strings
      skip: *names
  serviceAccount:
    <<: *closed
    properties:
      create: *boolean
      name: *string
      annotations: *strings
      automount: *boolean
  podSecurityContext: *object
  securityContext: *object
  podAnnotations: *strings
  podLabels: *strings
  priorityClassName: *string
  nodeSelector: *object
  tolerations: *list
  affinity: *object
  topologySpreadConstraints: *objects
  global: *object
