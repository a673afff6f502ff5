{{- /* An upgrade keeps the certificate and the tokens that the first install created. */ -}}
{{- if not .Values.tls.secretName }}
{{- $name := include "lockstep.tls" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
type: kubernetes.io/tls
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  {{- $service := print .Release.Name "-coordinator" }}
  {{- $scoped := print $service "." .Release.Namespace }}
  {{- $names := concat (list $service $scoped (print $scoped ".svc") "localhost") .Values.tls.extraNames }}
  {{- $authority := genCA "Lockstep" 3650 }}
  {{- $certificate := genSignedCert $service (list "127.0.0.1") $names 3650 $authority }}
  ca.crt: {{ b64enc $authority.Cert }}
  tls.crt: {{ b64enc $certificate.Cert }}
  tls.key: {{ b64enc $certificate.Key }}
  {{- end }}
{{- end }}
{{- if not .Values.tokens.secretName }}
{{- $name := include "lockstep.tokens" . }}
---
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
data:
  {{- with (lookup "v1" "Secret" .Release.Namespace $name).data }}
  {{- toYaml . | nindent 2 }}
  {{- else }}
  admin: {{ randAlphaNum 48 | b64enc }}
  worker: {{ randAlphaNum 48 | b64enc }}
  {{- end }}
{{- end }}
