{{- if include "gateway.enabled" . }}
{{- if .Values.token.value }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "gateway.metadata" (dict "root" . "name" .Values.token.secretName) | nindent 2 }}
data:
  token: {{ b64enc .Values.token.value | quote }}
  {{- with .Values.token.alt }}
  token-alt: {{ b64enc . | quote }}
  {{- end }}
{{- else if .Values.token.alt }}
{{- fail "token.alt needs token.value; or add the key token-alt to your own Secret" }}
{{- end }}
{{- end }}
