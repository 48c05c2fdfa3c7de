# A gateway in every Ray pod. Clients keep using quickstart-serve-svc, on 8000 and 9000.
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
    # The gateway owns the serve port. Serve's proxy moves aside, and carries the fallback.
    proxy_location: HeadOnly
    http_options: {host: 0.0.0.0, port: 8001}
    grpc_options: {port: 9001}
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
          labels: {serve-gateway/sidecar: quickstart}
        spec:
          # 60 s for the gateway to drain and exit, and then 30 s for Ray.
          terminationGracePeriodSeconds: 90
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
                - {name: serve-grpc, containerPort: 9000}
              # Kubernetes would stop Ray first. This drains the gateway while its replicas live.
              lifecycle: &drain-first
                preStop:
                  exec:
                    command:
                      - sh
                      - -c
                      - |
                        for process in /proc/[0-9]*; do
                          if grep -qsx gateway $process/comm && kill ${process#/proc/}; then
                            while [ -e $process ]; do sleep 1; done
                          fi
                        done
              resources: &ray-resources
                requests: {cpu: "1", memory: 4Gi}
                limits: {cpu: "1", memory: 4Gi}
              volumeMounts: &mounts
                - {name: ray-logs, mountPath: /tmp/ray}
                - {name: shared-mem, mountPath: /dev/shm}
                - {name: app, mountPath: /home/ray/app}
          # A native sidecar, which restarts even where the pod's restartPolicy is Never.
          initContainers:
            - name: gateway
              # The Dockerfile's ray target, built on the image above.
              image: &gateway-image serve-gateway-ray:0.2.0
              restartPolicy: Always
              args: [run]
              env: &gateway-env
                - {name: GATEWAY_WORKERS, value: "1"}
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
              ports:
                - {name: gateway-admin, containerPort: 9901}
              livenessProbe: &live
                httpGet: {path: /live, port: 9901}
                initialDelaySeconds: 10
                timeoutSeconds: 5
              # Not /ready: KubeRay deploys the applications only once this pod is ready.
              readinessProbe:
                httpGet: {path: /live, port: 9901}
                periodSeconds: 2
              resources: &gateway-resources
                requests: {cpu: "1", memory: 512Mi}
                # A worker, the supervisor and a bridge.
                limits: {memory: 3328Mi}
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
            terminationGracePeriodSeconds: 90
            shareProcessNamespace: true
            enableServiceLinks: false
            containers:
              # KubeRay probes /-/healthz on the serve port, and the gateway answers.
              - name: ray-worker
                image: *ray-image
                env: *ray-env
                ports:
                  - {name: serve, containerPort: 8000}
                  - {name: serve-grpc, containerPort: 9000}
                lifecycle: *drain-first
                resources: *ray-resources
                volumeMounts: *mounts
            initContainers:
              - name: gateway
                image: *gateway-image
                restartPolicy: Always
                args: [run]
                env: *gateway-env
                ports:
                  - {name: gateway-admin, containerPort: 9901}
                livenessProbe: *live
                readinessProbe:
                  httpGet: {path: /ready, port: 9901}
                  periodSeconds: 2
                resources: *gateway-resources
                volumeMounts: *mounts
            volumes: *volumes
---
# Serve's proxy checks no key, so it is closed to other pods, and so are Ray's own ports.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: quickstart-ray
spec:
  podSelector: &ray-pods
    matchLabels: {serve-gateway/sidecar: quickstart}
  policyTypes: [Ingress]
  ingress:
    # Ray's own traffic, and handle calls between replicas on the link ports.
    - from:
        - podSelector: *ray-pods
    # Anyone may call the gateways.
    - ports: [{port: 8000}, {port: 9000}]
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
      ports: [{port: 8080}, {port: 9901}]
