{{- $policy := .Values.networkPolicy }}
{{- if and (include "gateway.enabled" .) $policy.enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gateway.metadata" (dict "root" .) | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gateway.selector" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  ingress:
    - ports: [{port: http}, {port: grpc}]
      {{- with $policy.clients }}
      from:
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- with $policy.monitoring }}
    - ports: [{port: admin}]
      from:
        {{- toYaml . | nindent 8 }}
    {{- end }}
    {{- if $policy.clients }}
    # For `helm test`.
    - ports: [{port: http}, {port: grpc}]
      from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: serve-gateway-test
              app.kubernetes.io/instance: {{ quote .Release.Name }}
    {{- end }}
    {{- with $policy.extraIngress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  egress:
    - ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
    - to:
        {{- toYaml $policy.ray | nindent 8 }}
      {{- with $policy.linkPorts }}
      ports:
        - {port: {{ splitList "-" . | first }}, endPort: {{ splitList "-" . | last }}}
        {{- range include "gateway.bridges" $ | splitList "," }}
        - {port: {{ splitList ":" . | last }}}
        {{- end }}
        {{- range $policy.proxyPorts }}
        - {port: {{ . }}}
        {{- end }}
      {{- end }}
    {{- with $policy.extraEgress }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
