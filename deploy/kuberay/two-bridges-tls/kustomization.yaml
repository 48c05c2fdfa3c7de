# two-bridges.yaml for gateways that serve TLS, which refuse a bridge that does not encrypt.
# After the commands at the top of that file, and before those in values.yaml:
#
#   kubectl kustomize --load-restrictor LoadRestrictionsNone deploy/kuberay/two-bridges-tls | kubectl apply -f -
resources: [../two-bridges.yaml]
patches:
  - target: {kind: RayService}
    patch: |
      - op: add
        path: /spec/rayClusterConfig/headGroupSpec/template/spec/initContainers/0/env/-
        value: &encrypt {name: GATEWAY_ENCRYPT, value: "1"}
      - op: add
        path: /spec/rayClusterConfig/workerGroupSpecs/1/template/spec/initContainers/0/env/-
        value: *encrypt
