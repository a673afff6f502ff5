{{- if .Values.networkPolicy.enabled }}
{{- $workers := include "lockstep.labels" (list . "worker") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-coordinator
spec:
  podSelector:
    matchLabels: {{ include "lockstep.labels" (list . "coordinator") }}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {{ $workers }}}}]
      ports: [{port: 7411}]
    {{- /* An empty `from` would admit everyone. */}}
    {{- with .Values.networkPolicy.clients }}
    - from: {{ toJson . }}
      ports: [{port: 7411}, {port: 7412}]
    {{- end }}
---
# Ranks listen on any port, with no encryption and no token, so only other ranks may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ .Release.Name }}-worker
spec:
  podSelector:
    matchLabels: {{ $workers }}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {{ $workers }}}}]
{{- end }}
