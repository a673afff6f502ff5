{{- $name := print .Release.Name "-worker" }}
{{- $labels := include "lockstep.labels" (list . "worker") }}
{{- $values := .Values.workers }}
{{- $resources := deepCopy $values.resources }}
{{- if eq $values.device "cuda" }}
{{- $resources = merge $resources (dict "limits" (dict "nvidia.com/gpu" $values.slots)) }}
{{- end }}
# In a StatefulSet, a replaced pod keeps its name, so a cordon or a drain of that worker stays in force.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  replicas: {{ $values.replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "lockstep.pod" (list . $values) | nindent 6 }}
      {{- with $values.runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ int $values.gracePeriodSeconds }}
      containers:
        - name: worker
          {{- include "lockstep.container" . | nindent 10 }}
          command:
            - lockstep-worker
            - --coordinator={{ .Release.Name }}-coordinator:7411
            - --tls-ca=/etc/lockstep/ca.crt
            - --token-file=/etc/lockstep/worker.token
            - --state-dir=/var/lib/lockstep/worker
            - --name=$(POD_NAME)
            - --address=$(POD_IP)
            - --device={{ $values.device }}
            - --slots={{ $values.slots }}
            - --http=127.0.0.1:7413
            - --log-format=json
            {{- range $root, $_ := $values.dataRoots }}
            - --data-root={{ $root }}=/data/{{ $root }}
            {{- end }}
          args: {{ toJson $values.args }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- range $variable, $value := $values.env }}
            {{- /* Without int64, Helm would write a large number with an exponent. */}}
            - {name: {{ quote $variable }}, value: {{ kindIs "string" $value | ternary $value (int64 $value) | quote }}}
            {{- end }}
          # The probe allows ten minutes, since the driver has to initialise every GPU.
          startupProbe:
            exec: {command: [bash, /opt/lockstep/deploy/probe.sh, /healthz]}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 300
          readinessProbe:
            exec: {command: [bash, /opt/lockstep/deploy/probe.sh, /readyz]}
            timeoutSeconds: 10
          livenessProbe:
            exec: {command: [bash, /opt/lockstep/deploy/probe.sh, /healthz]}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ toJson $resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/lockstep}
            - {name: secrets, mountPath: /etc/lockstep, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
            {{- range $root, $_ := $values.dataRoots }}
            - {name: root-{{ $root }}, mountPath: /data/{{ $root }}, readOnly: true}
            {{- end }}
      volumes:
        - {name: state, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ $values.shmSize }}}}
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: {{ include "lockstep.tls" . }}
                  items: [{key: ca.crt, path: ca.crt}]
              - secret:
                  name: {{ include "lockstep.tokens" . }}
                  items: [{key: worker, path: worker.token}]
        {{- range $root, $source := $values.dataRoots }}
        {{- /* For fsGroup, the kubelet changes the owner of every file in a volume that is not read-only at its source. */}}
        {{- $volume := deepCopy $source }}
        {{- range $kind, $settings := pick $volume "persistentVolumeClaim" "csi" "nfs" "iscsi" "fc" }}
        {{- $_ := set $settings "readOnly" true }}
        {{- end }}
        - {{ merge (dict "name" (print "root-" $root)) $volume | toJson }}
        {{- end }}
