{{- if include "gateway.enabled" . }}
{{- range $protocol := list "http" "grpc" }}
{{- $route := get $.Values (print $protocol "Route") }}
{{- if $route.enabled }}
{{- if not $route.parentRefs }}
{{- fail (printf "%sRoute.parentRefs must name a Gateway" $protocol) }}
{{- end }}
{{- $backend := dict "name" (include "gateway.name" $) "port" (get $.Values.service (print $protocol "Port")) }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: {{ upper $protocol }}Route
metadata:
  {{- include "gateway.metadata" (dict "root" $ "annotations" $route.annotations) | nindent 2 }}
spec:
  {{- include "gateway.given" (list 2 (pick $route "parentRefs" "hostnames")) }}
  rules:
    {{- range $route.rules }}
    {{- /* An empty list stays: a rule that redirects may have no backend. */}}
    - {{ mergeOverwrite (dict "backendRefs" (list $backend)) . | toYaml | indent 6 | trim }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
