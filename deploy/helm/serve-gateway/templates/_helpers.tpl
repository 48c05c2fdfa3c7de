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

{{/* A name that changes with the file makes the Deployment replace its pods. */}}
{{- define "gateway.configMap" -}}
{{- include "gateway.name" . }}
{{- if not .Values.reloadConfig }}-{{ toYaml .Values.config | sha256sum | trunc 10 }}{{ end }}
{{- end }}

{{/* Every bridge's HOST:PORT, with commas between them. */}}
{{- define "gateway.bridges" -}}
{{- $bridges := list }}
{{- range .Values.config.clusters }}
{{- $bridges = concat $bridges .bridges }}
{{- end }}
{{- $bridges | default .Values.bridges | join "," }}
{{- end }}

{{/* Not empty if there is to be an autoscaler. One cannot keep a Deployment at zero. */}}
{{- define "gateway.autoscaled" -}}
{{- if and .Values.autoscaling.enabled .Values.replicas }}true{{ end }}
{{- end }}

{{/*
The number of pods that run now, if the Deployment must state it although it is autoscaled.
Kubernetes resets a Deployment to one pod when `replicas` leaves its manifest. So a release that
began with a fixed number goes on stating one, and an annotation marks it.
*/}}
{{- define "gateway.keptReplicas" -}}
{{- $name := include "gateway.name" . }}
{{- with and (include "gateway.autoscaled" .) (lookup "apps/v1" "Deployment" .Release.Namespace $name) }}
{{- if not (lookup "autoscaling/v2" "HorizontalPodAutoscaler" $.Release.Namespace $name) }}
{{- max .spec.replicas $.Values.replicas }}
{{- else if hasKey (.metadata.annotations | default dict) "serve-gateway/keeps-replicas" }}
{{- .spec.replicas }}
{{- end }}
{{- end }}
{{- end }}

{{/* A pod that runs once. Takes `root`, `role`, `hook` and `command`. No selector of gateways finds it. */}}
{{- define "gateway.hook" -}}
{{- $values := .root.Values }}
{{- $own := dict "app.kubernetes.io/name" (print "serve-gateway-" .role) "app.kubernetes.io/instance" .root.Release.Name }}
{{- /* A service mesh's proxy would keep the pod from ever ending. */}}
{{- $noMesh := dict "sidecar.istio.io/inject" "false" }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ printf "%s-%s" (include "gateway.name" .root) .role | quote }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- merge $own $noMesh ($values.commonLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    helm.sh/hook: {{ .hook }}
    helm.sh/hook-delete-policy: before-hook-creation{{ if ne .hook "test" }},hook-succeeded{{ end }}
    linkerd.io/inject: disabled
spec:
  restartPolicy: Never
  enableServiceLinks: false
  automountServiceAccountToken: false
  {{- with include "gateway.serviceAccount" .root }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  securityContext:
    {{- $values.podSecurityContext | default dict | toYaml | nindent 4 }}
  containers:
    - name: {{ .role }}
      image: {{ include "gateway.image" .root | quote }}
      imagePullPolicy: {{ $values.image.pullPolicy }}
      command:
        {{- toYaml .command | nindent 8 }}
      resources:
        requests: {cpu: 10m, memory: 64Mi}
        limits: {memory: 64Mi}
      securityContext:
        {{- $values.securityContext | default dict | toYaml | nindent 8 }}
  {{- include "gateway.given" (list 2 (pick $values "imagePullSecrets" "nodeSelector" "tolerations")) }}
{{- end }}

{{/* Takes two lists. Not empty if they have an item in common. An empty list stands for any item. */}}
{{- define "gateway.overlap" -}}
{{- if not (and (first .) (last .)) }}true{{ end }}
{{- range first . }}
{{- if has . (last $ | default list) }}true{{ end }}
{{- end }}
{{- end }}
