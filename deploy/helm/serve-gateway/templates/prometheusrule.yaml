{{- if and (include "gateway.enabled" .) .Values.prometheusRule.enabled }}
{{- $skip := .Values.prometheusRule.skip | default list }}
{{- $unknown := $skip }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "gateway.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups:
    {{- range (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
    {{- $kept := list }}
    {{- range .rules }}
    {{- $unknown = without $unknown .alert }}
    {{- if not (has .alert $skip) }}
    {{- $kept = append $kept . }}
    {{- end }}
    {{- end }}
    {{- set . "rules" $kept | list | toYaml | nindent 4 }}
    {{- end }}
{{- with $unknown }}
{{- fail (printf "prometheusRule.skip: there is no alert %s" (join " or " .)) }}
{{- end }}
{{- end }}
