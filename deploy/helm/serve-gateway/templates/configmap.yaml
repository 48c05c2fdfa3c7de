{{- if include "gateway.enabled" . }}
{{- $current := include "gateway.configMap" . }}
{{- $files := dict $current (dict "gateway.yaml" (printf "%s\n" (toYaml .Values.config))) }}
{{- /* Pods of earlier revisions keep their files, so that they can restart after a failed upgrade. */}}
{{- $selector := include "gateway.selector" . | fromYaml }}
{{- range (lookup "apps/v1" "ReplicaSet" .Release.Namespace "").items }}
{{- $labels := omit (.spec.selector.matchLabels | default dict) "pod-template-hash" }}
{{- if and .spec.replicas (deepEqual $labels $selector) }}
{{- range .spec.template.spec.volumes }}
{{- if and (eq .name "config") .configMap (ne (.configMap).name $current) }}
{{- with lookup "v1" "ConfigMap" $.Release.Namespace .configMap.name }}
{{- $_ := set $files .metadata.name .data }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- range $name, $data := $files }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gateway.metadata" (dict "root" $ "name" $name) | nindent 2 }}
data:
  {{- toYaml $data | nindent 2 }}
{{- end }}
{{- end }}
