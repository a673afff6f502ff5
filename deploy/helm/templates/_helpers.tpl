{{- define "lockstep.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default (printf "%s-%s" .Chart.AppVersion .Values.workers.device) }}
{{- end }}

{{- define "lockstep.tls" -}}
{{ .Values.tls.secretName | default (print .Release.Name "-tls") }}
{{- end }}

{{- define "lockstep.tokens" -}}
{{ .Values.tokens.secretName | default (print .Release.Name "-tokens") }}
{{- end }}

{{/* The labels of a component's pods, on one line. The arguments are the root context and the component's name. */}}
{{- define "lockstep.labels" -}}
{{ dict "app.kubernetes.io/name" "lockstep" "app.kubernetes.io/instance" (first .).Release.Name "app.kubernetes.io/component" (last .) | toJson }}
{{- end }}

{{/* The settings that coordinator and worker pods share. The arguments are the root context and the component's values. */}}
{{- define "lockstep.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
nodeSelector: {{ (last .).nodeSelector | toJson }}
tolerations: {{ (last .).tolerations | toJson }}
{{- with (first .).Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "lockstep.container" -}}
image: {{ include "lockstep.image" . | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}
