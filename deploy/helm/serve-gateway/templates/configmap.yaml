{{- if include "gateway.enabled" . }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gateway.metadata" (dict "root" .) | nindent 2 }}
data:
  gateway.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
{{- end }}
