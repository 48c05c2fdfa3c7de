{{- if and (include "gateway.enabled" .) .Values.replicas }}
{{- if not .Values.reloadConfig }}
{{- /* Helm's --wait ends when the last old pod is told to stop, and that pod serves for drainDelay more. */}}
---
{{- include "gateway.hook" (dict "root" . "role" "drain" "hook" "post-upgrade,post-rollback" "command" (list "sleep" (add .Values.drainDelay 2 | toString))) }}
{{- end }}
{{- $tls := .Values.config.tls }}
{{- $mode := not (kindIs "map" $tls) | ternary "http" "https" }}
{{- if and (kindIs "map" $tls) (hasKey $tls "client_ca") }}
{{- $mode = "tcp" }}
{{- end }}
{{- $command := list "python" "-c" (.Files.Get "files/test.py") $mode (include "gateway.name" .) }}
---
{{- include "gateway.hook" (dict "root" . "role" "test" "hook" "test" "command" (concat $command (toStrings (list .Values.service.httpPort .Values.service.grpcPort)))) }}
{{- end }}
