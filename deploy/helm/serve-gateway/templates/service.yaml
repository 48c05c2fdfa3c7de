{{- if include "gateway.enabled" . }}
{{- if and .Values.service.loadBalancerSourceRanges (ne .Values.service.type "LoadBalancer") }}
{{- fail "service.loadBalancerSourceRanges needs service.type LoadBalancer" }}
{{- end }}
{{- if and .Values.service.externalTrafficPolicy (eq .Values.service.type "ClusterIP") }}
{{- fail "service.externalTrafficPolicy needs service.type NodePort or LoadBalancer" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "gateway.metadata" (dict "root" . "labels" .Values.service.labels "annotations" .Values.service.annotations) | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  {{- include "gateway.given" (list 2 (pick .Values.service "loadBalancerSourceRanges" "externalTrafficPolicy" "internalTrafficPolicy")) }}
  selector:
    {{- include "gateway.selector" . | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.httpPort }}, targetPort: http}
    - name: grpc
      port: {{ .Values.service.grpcPort }}
      targetPort: grpc
      {{- if not (kindIs "map" .Values.config.tls) }}
      appProtocol: kubernetes.io/h2c
      {{- end }}
{{- end }}
