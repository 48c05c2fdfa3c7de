{{- if include "gateway.enabled" . }}
{{- $kept := include "gateway.keptReplicas" . }}
{{- $annotations := empty $kept | ternary dict (dict "serve-gateway/keeps-replicas" "true") }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gateway.metadata" (dict "root" . "annotations" $annotations) | nindent 2 }}
spec:
  {{- if or $kept (not (include "gateway.autoscaled" .)) }}
  replicas: {{ $kept | default .Values.replicas }}
  {{- end }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 25%}
  selector:
    matchLabels:
      {{- include "gateway.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gateway.labels" (dict "root" . "labels" .Values.podLabels) | nindent 8 }}
      annotations:
        # Variables are read once, so a new token needs new pods.
        checksum/token: {{ toJson .Values.token | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      # Otherwise a Service called "gateway" would set GATEWAY_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: {{ .Values.serviceAccount.automount }}
      {{- with include "gateway.serviceAccount" . }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .Values.drainDelay .Values.drainTimeout 10 }}
      securityContext:
        {{- .Values.podSecurityContext | default dict | toYaml | nindent 8 }}
      {{- with .Values.extraInitContainers }}
      initContainers:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      containers:
        - name: gateway
          image: {{ include "gateway.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [run]
          env:
            {{- if not .Values.config.clusters }}
            - name: GATEWAY_BRIDGE
              value: {{ join "," .Values.bridges | quote }}
            {{- end }}
            - name: GATEWAY_TOKEN
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.token.secretName }}, key: token}
            - name: GATEWAY_TOKEN_ALT
              valueFrom:
                secretKeyRef: {name: {{ quote .Values.token.secretName }}, key: token-alt, optional: true}
            - name: GATEWAY_CONFIG
              value: /etc/gateway/gateway.yaml
            - name: GATEWAY_WORKERS
              value: {{ quote .Values.workers }}
            - name: GATEWAY_DRAIN_DELAY
              value: {{ quote .Values.drainDelay }}
            - name: GATEWAY_DRAIN_TIMEOUT
              value: {{ quote .Values.drainTimeout }}
            {{- if eq .Values.zone "auto" }}
            - name: GATEWAY_ZONE
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['topology.kubernetes.io/zone']
            {{- else if .Values.zone }}
            - name: GATEWAY_ZONE
              value: {{ quote .Values.zone }}
            {{- end }}
            {{- with .Values.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- include "gateway.given" (list 10 (pick .Values "envFrom")) }}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 9000}
            - {name: admin, containerPort: 9901}
          startupProbe:
            httpGet: {path: /live, port: admin}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /live, port: admin}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /ready, port: admin}
            periodSeconds: 2
            timeoutSeconds: 2
          resources:
            {{- include "gateway.resources" . | nindent 12 }}
          securityContext:
            {{- .Values.securityContext | default dict | toYaml | nindent 12 }}
          volumeMounts:
            # The whole folder: a file mounted with subPath would never be updated.
            - {name: config, mountPath: /etc/gateway, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.volumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
        {{- with .Values.extraContainers }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      volumes:
        - name: config
          configMap: {name: {{ include "gateway.configMap" . | quote }}}
        - name: tmp
          emptyDir: {medium: Memory, sizeLimit: 64Mi}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      {{- with .Values.topologySpreadConstraints }}
      {{- $ours := dict "matchLabels" (include "gateway.selector" $ | fromYaml) }}
      topologySpreadConstraints:
        {{- range . }}
        {{- set (deepCopy .) "labelSelector" (.labelSelector | default $ours) | list | toYaml | nindent 8 }}
        {{- end }}
      {{- end }}
      {{- include "gateway.given" (list 6 (pick .Values "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity")) }}
{{- end }}
