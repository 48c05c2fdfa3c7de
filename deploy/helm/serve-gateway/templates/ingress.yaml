{{- if include "gateway.enabled" . }}
{{- $service := include "gateway.name" . }}
{{- /* Two objects, because controllers take the backend's protocol from an annotation. */}}
{{- range $port, $ingress := dict "http" .Values.ingress "grpc" .Values.grpcIngress }}
{{- if $ingress.enabled }}
{{- $name := eq $port "http" | ternary $service (print $service "-grpc") }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "gateway.metadata" (dict "root" $ "name" $name "annotations" $ingress.annotations) | nindent 2 }}
spec:
  {{- include "gateway.given" (list 2 (dict "ingressClassName" $ingress.className "tls" $ingress.tls)) }}
  rules:
    {{- range $host := $ingress.hosts | default (list "") }}
    - http:
        paths:
          {{- range $ingress.paths }}
          - path: {{ quote . }}
            pathType: Prefix
            backend:
              service: {name: {{ quote $service }}, port: {name: {{ $port }}}}
          {{- end }}
      {{- with $host }}
      host: {{ quote . }}
      {{- end }}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
