{{- if and (include "gateway.enabled" .) .Values.serviceAccount.create }}
{{- $name := include "gateway.serviceAccount" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gateway.metadata" (dict "root" . "name" $name "annotations" .Values.serviceAccount.annotations) | nindent 2 }}
{{- end }}
