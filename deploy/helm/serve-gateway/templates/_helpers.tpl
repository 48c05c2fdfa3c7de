{{/* Not empty if the chart is to render its objects. */}}
{{- define "gateway.enabled" -}}
{{- if not (hasKey .Values "enabled") }}
{{- /* --reuse-values drops the defaults that are new. To render nothing would delete the release. */}}
{{- fail "the chart's defaults are missing: upgrade with --reset-then-reuse-values, not --reuse-values" }}
{{- end }}
{{- if .Values.enabled }}true{{ end }}
{{- end }}

{{- define "gateway.name" -}}
{{- $name := .Release.Name }}
{{- if not (contains .Values.nameOverride $name) }}
{{- $name = printf "%s-%s" $name .Values.nameOverride }}
{{- end }}
{{- .Values.fullnameOverride | default $name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "gateway.selector" -}}
app.kubernetes.io/name: {{ .Values.nameOverride | default .Chart.Name | quote }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes `root`, and optionally one object's own `labels`. No label replaces the selector's. */}}
{{- define "gateway.labels" -}}
{{- $selector := include "gateway.selector" .root | fromYaml }}
{{- $usual := dict "app.kubernetes.io/version" .root.Chart.AppVersion "app.kubernetes.io/managed-by" .root.Release.Service }}
{{- mergeOverwrite $usual (.root.Values.commonLabels | default dict) (.labels | default dict) $selector | toYaml }}
{{- end }}

{{/* Takes `root`, and optionally `name`, `labels` and `annotations`. */}}
{{- define "gateway.metadata" -}}
name: {{ .name | default (include "gateway.name" .root) | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "gateway.labels" . | nindent 2 }}
{{- with .annotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* Takes an indent and a map. Gives the entries that are not empty, each on a new line. */}}
{{- define "gateway.given" -}}
{{- range $field, $value := last . }}
{{- if $value }}
{{- dict $field $value | toYaml | nindent (first $) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "gateway.image" -}}
{{- with .Values.image }}
{{- .repository }}:{{ .tag | default $.Chart.AppVersion }}{{ with .digest }}@{{ . }}{{ end }}
{{- end }}
{{- end }}

{{- define "gateway.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) }}
{{- if eq (toString ($resources.limits).memory) "auto" }}
{{- $_ := set $resources.limits "memory" (printf "%dMi" (add 256 (mul 2048 .Values.workers))) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{- define "gateway.serviceAccount" -}}
{{- with .Values.serviceAccount }}
{{- .name | default (ternary (include "gateway.name" $) "" .create) }}
{{- end }}
{{- end }}
