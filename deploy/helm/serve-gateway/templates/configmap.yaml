apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gateway.metadata" . | nindent 2 }}
data:
  gateway.yaml: |
    {{- toYaml .Values.config | nindent 4 }}
