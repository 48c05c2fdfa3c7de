# A Ray head with a bridge, and Ray workers, as plain Deployments for the Helm chart's gateways.
# docs/kubernetes.md has the commands. If the head is lost, the workers restart and join the next.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: quickstart-head
spec:
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: quickstart, ray.io/node-type: head}
  template:
    metadata:
      # The chart's NetworkPolicy lets gateways reach the pods that have the last label.
      labels: {app: quickstart, ray.io/node-type: head, ray.io/is-ray-node: "yes"}
    spec:
      # The bridge looks for the raylet among the pod's processes.
      shareProcessNamespace: true
      # Otherwise a Service called "gateway" would set GATEWAY_PORT to a URL.
      enableServiceLinks: false
      containers:
        - name: ray
          image: rayproject/ray:2.61.0-py312
          command: [bash, -ec]
          args:
            - |
              ray start --head --num-cpus 0 --include-dashboard false --disable-usage-stats
              exec serve run quickstart:app --name quickstart
          env:
            - {name: PYTHONPATH, value: /home/ray/app}
            - &auth {name: RAY_AUTH_MODE, value: token}
            - &token
              name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: ray-token, key: auth_token}
          resources:
            requests: {cpu: 250m, memory: 2Gi}
            limits: {memory: 4Gi}
          volumeMounts: &mounts
            - {name: ray-logs, mountPath: /tmp/ray}
            - {name: shared-mem, mountPath: /dev/shm}
            - {name: app, mountPath: /home/ray/app}
      initContainers:
        - name: bridge
          # The Dockerfile's ray target, built on the image above.
          image: serve-gateway-ray:0.2.0
          restartPolicy: Always
          args: [bridge]
          env:
            - *auth
            - *token
            # Ray is not up yet when a native sidecar starts.
            - {name: GATEWAY_CLUSTER_TIMEOUT, value: "0"}
            - name: GATEWAY_TOKEN
              valueFrom:
                secretKeyRef: {name: gateway-token, key: token}
          # Passes once the bridge has joined Ray.
          readinessProbe:
            exec: {command: [/opt/gateway/bin/python, /opt/gateway/healthcheck.py]}
            timeoutSeconds: 10
          resources:
            requests: {cpu: 100m, memory: 512Mi}
            limits: {memory: 1Gi}
          volumeMounts: *mounts
      volumes:
        - {name: ray-logs, emptyDir: {}}
        - {name: shared-mem, emptyDir: {medium: Memory}}
        - {name: app, configMap: {name: quickstart}}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: quickstart-workers
spec:
  replicas: 1
  selector:
    matchLabels: {app: quickstart, ray.io/node-type: worker}
  template:
    metadata:
      labels: {app: quickstart, ray.io/node-type: worker, ray.io/is-ray-node: "yes"}
    spec:
      containers:
        - name: ray
          image: rayproject/ray:2.61.0-py312
          command: [bash, -ec]
          args:
            - |
              until (: >/dev/tcp/quickstart-head-svc/6379) 2>/dev/null; do sleep 1; done
              exec ray start --block --address quickstart-head-svc:6379 --num-cpus 1
          env:
            - {name: PYTHONPATH, value: /home/ray/app}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: ray-token, key: auth_token}
          resources:
            requests: {cpu: 250m, memory: 2Gi}
            limits: {memory: 4Gi}
          volumeMounts:
            - {name: shared-mem, mountPath: /dev/shm}
            - {name: app, mountPath: /home/ray/app}
      volumes:
        - {name: shared-mem, emptyDir: {medium: Memory}}
        - {name: app, configMap: {name: quickstart}}
---
apiVersion: v1
kind: Service
metadata:
  name: quickstart-head-svc
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: quickstart, ray.io/node-type: head}
  ports:
    - {name: gcs-server, port: 6379}
    - {name: bridge, port: 8266}
