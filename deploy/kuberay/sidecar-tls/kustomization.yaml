# sidecar.yaml with keys and TLS. After the commands at the top of that file:
#
#   kubectl create secret tls gateway-tls --cert=tls.crt --key=tls.key
#   kubectl create secret generic gateway-keys --from-literal=TEAM_A_KEY="$(openssl rand -hex 32)"
#   kubectl kustomize --load-restrictor LoadRestrictionsNone deploy/kuberay/sidecar-tls | kubectl apply -f -
resources: [../sidecar.yaml]
configMapGenerator:
  - name: gateway-config
    files: [gateway.yaml]
    # Running gateways reload it. A new name would build a new Ray cluster.
    options: {disableNameSuffixHash: true}
patches:
  - target: {kind: RayService}
    patch: |
      # KubeRay checks the serve port in plain HTTP, which the gateways no longer speak. So the
      # head takes no traffic, and a worker's readiness is Ray's own and its gateway's.
      - {op: add, path: /spec/excludeHeadPodFromServeSvc, value: true}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/containers/0/readinessProbe
        value:
          httpGet: {path: /api/local_raylet_healthz, port: 52365}
          periodSeconds: 5
          timeoutSeconds: 2

      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/volumes/-
        value: &volume
          name: gateway
          projected:
            sources:
              - configMap: {name: gateway-config}
              - secret: {name: gateway-tls}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/initContainers/0/volumeMounts/-
        value: &mount {name: gateway, mountPath: /etc/gateway, readOnly: true}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/initContainers/0/env/-
        value: &config {name: GATEWAY_CONFIG, value: /etc/gateway/gateway.yaml}
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/initContainers/0/envFrom
        value: &keys [{secretRef: {name: gateway-keys}}]

      # Repeat these, and the probe above, for every worker group: one without them needs no key.
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/volumes/-
        value: *volume
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/initContainers/0/volumeMounts/-
        value: *mount
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/initContainers/0/env/-
        value: *config
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/0/template/spec/initContainers/0/envFrom
        value: *keys
