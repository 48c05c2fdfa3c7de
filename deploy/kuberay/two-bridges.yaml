# Two bridges for the Helm chart's gateways. Install the chart with two-bridges.values.yaml.
# docs/kubernetes.md explains the choices. It needs Kubernetes 1.29, KubeRay 1.6, and:
#
#   kubectl create configmap quickstart --from-file=examples/quickstart.py
#   kubectl create secret generic ray-token --from-literal=auth_token="$(openssl rand -hex 32)"
#   kubectl create secret generic gateway-token --from-literal=token="$(openssl rand -hex 32)"
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: quickstart
spec:
  # How long streams on the old cluster have after an upgrade.
  rayClusterDeletionDelaySeconds: 300
  serveConfigV2: |
    # Serve's proxies carry the fallback, and are the way back. The NetworkPolicy below keeps
    # clients from them.
    proxy_location: EveryNode
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: quickstart
        import_path: quickstart:app
        route_prefix: /
        deployments:
          - name: Quickstart
            num_replicas: 2
            ray_actor_options: {num_cpus: 0.5}
  rayClusterConfig:
    rayVersion: "2.61.0"
    # Named, because the sidecars must be given the same Secret.
    authOptions: {mode: token, secretName: ray-token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        metadata: &metadata
          labels: {serve-gateway/ray: quickstart}
        spec:
          # The sidecar looks for the raylet among the pod's processes.
          shareProcessNamespace: true
          # Otherwise a Service called "gateway" would set GATEWAY_PORT to a URL.
          enableServiceLinks: false
          containers:
            - name: ray-head
              image: &ray-image rayproject/ray:2.61.0-py312
              env: &ray-env
                - {name: PYTHONPATH, value: /home/ray/app}
                - name: RAY_NODE_ZONE
                  valueFrom:
                    fieldRef:
                      fieldPath: metadata.labels['topology.kubernetes.io/zone']
              # KubeRay builds its Services from this container's ports alone.
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
                - {name: bridge, containerPort: 8266}
              resources: &ray-resources
                requests: {cpu: "1", memory: 4Gi}
                limits: {cpu: "1", memory: 4Gi}
              volumeMounts: &mounts
                - {name: ray-logs, mountPath: /tmp/ray}
                - {name: shared-mem, mountPath: /dev/shm}
                - {name: app, mountPath: /home/ray/app}
          # A native sidecar, which restarts even where the pod's restartPolicy is Never.
          initContainers:
            - &bridge
              name: bridge
              # The Dockerfile's ray target, built on the image above.
              image: serve-gateway-ray:0.2.0
              restartPolicy: Always
              args: [bridge]
              env:
                # Ray is not up yet when a native sidecar starts.
                - {name: GATEWAY_CLUSTER_TIMEOUT, value: "0"}
                - {name: GATEWAY_LINK_PORTS, value: 20000-20099}
                # KubeRay gives these to its own containers only. So too with RAY_USE_TLS.
                - {name: RAY_AUTH_MODE, value: token}
                - name: RAY_AUTH_TOKEN
                  valueFrom:
                    secretKeyRef: {name: ray-token, key: auth_token}
                - name: GATEWAY_TOKEN
                  valueFrom:
                    secretKeyRef: {name: gateway-token, key: token}
                - name: GATEWAY_TOKEN_ALT
                  valueFrom:
                    secretKeyRef: {name: gateway-token, key: token-alt, optional: true}
              livenessProbe:
                tcpSocket: {port: 8266}
                initialDelaySeconds: 10
              # Passes once the bridge has joined Ray.
              readinessProbe:
                exec: {command: [/opt/gateway/bin/python, /opt/gateway/healthcheck.py]}
                timeoutSeconds: 10
              resources:
                requests: {cpu: 100m, memory: 512Mi}
                limits: {memory: 1Gi}
              volumeMounts: *mounts
          volumes: &volumes
            - {name: ray-logs, emptyDir: {}}
            - {name: shared-mem, emptyDir: {medium: Memory}}
            - {name: app, configMap: {name: quickstart}}
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 1
        maxReplicas: 5
        rayStartParams: {}
        template:
          metadata: *metadata
          spec:
            containers:
              - &worker
                name: ray-worker
                image: *ray-image
                env: *ray-env
                resources: *ray-resources
                volumeMounts: *mounts
            volumes: *volumes
      # The second bridge, off the head, in a group that the autoscaler never shrinks.
      - groupName: standby
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {num-cpus: "0"}
        template:
          metadata:
            labels: {serve-gateway/ray: quickstart, serve-gateway/standby: quickstart}
          spec:
            shareProcessNamespace: true
            enableServiceLinks: false
            containers: [*worker]
            initContainers: [*bridge]
            volumes: *volumes
---
# During an upgrade this lists both clusters' standbys. Gateways keep to their own cluster's.
apiVersion: v1
kind: Service
metadata:
  name: quickstart-standby
spec:
  clusterIP: None
  # KubeRay calls a worker ready only while it has one of Serve's proxies, and this one has none.
  publishNotReadyAddresses: true
  selector:
    serve-gateway/standby: quickstart
  ports:
    - {name: bridge, port: 8266}
---
# Serve's proxy checks no key, so it is closed to other pods, and so are Ray's own ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: quickstart-ray
spec:
  podSelector: &ray-pods
    matchLabels: {serve-gateway/ray: quickstart}
  policyTypes: [Ingress]
  ingress:
    # Ray's own traffic, and handle calls between replicas on the link ports.
    - from:
        - podSelector: *ray-pods
    # The gateways use the bridges, the links and Serve's proxy.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: serve-gateway}
      ports: [{port: 8266}, {port: 20000, endPort: 20099}, {port: 8000}, {port: 9000}]
    # KubeRay deploys through the dashboard, and checks the head's serve port.
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
          namespaceSelector:
            matchExpressions:
              # Keep only the operator's namespace.
              - key: kubernetes.io/metadata.name
                operator: In
                values: [default, kuberay-system, ray-system]
      ports: [{port: 8265}, {port: 8000}]
    # Metrics.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports: [{port: 8080}]
