{{- if and (include "gateway.enabled" .) (include "gateway.autoscaled" .) }}
{{- if gt (int .Values.replicas) (int .Values.autoscaling.maxReplicas) }}
{{- fail "replicas is more than autoscaling.maxReplicas" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "gateway.metadata" (dict "root" .) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "gateway.name" . | quote }}}
  minReplicas: {{ .Values.replicas }}
  maxReplicas: {{ .Values.autoscaling.maxReplicas }}
  {{- include "gateway.given" (list 2 (pick .Values.autoscaling "behavior")) }}
  metrics:
    {{- if or .Values.extraContainers .Values.extraInitContainers }}
    # The other containers would dilute the figure, or void it if they request no CPU.
    - type: ContainerResource
      containerResource:
        container: gateway
    {{- else }}
    - type: Resource
      resource:
    {{- end }}
        name: cpu
        target: {type: Utilization, averageUtilization: {{ .Values.autoscaling.targetCPUUtilization }}}
{{- end }}
