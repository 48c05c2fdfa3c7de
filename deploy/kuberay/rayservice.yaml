# An ordinary RayService, for trying patch.py if you have none. It needs:
#
#   kubectl create configmap quickstart --from-file=examples/quickstart.py
#   kubectl create secret generic ray-token --from-literal=auth_token="$(openssl rand -hex 32)"
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: quickstart
spec:
  serveConfigV2: |
    applications:
      - name: quickstart
        import_path: quickstart:app
        deployments:
          - name: Quickstart
            num_replicas: 2
            ray_actor_options: {num_cpus: 0.5}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token, secretName: ray-token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template: &pod
        spec:
          containers:
            - name: ray
              image: rayproject/ray:2.61.0-py312
              env: [{name: PYTHONPATH, value: /home/ray/app}]
              resources:
                limits: {cpu: "1", memory: 4Gi}
              volumeMounts: [{name: app, mountPath: /home/ray/app}]
          volumes: [{name: app, configMap: {name: quickstart}}]
    workerGroupSpecs:
      - groupName: workers
        replicas: 1
        minReplicas: 1
        maxReplicas: 5
        rayStartParams: {}
        template: *pod
