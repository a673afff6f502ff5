{{- $name := print .Release.Name "-coordinator" }}
{{- $labels := include "lockstep.labels" (list . "coordinator") }}
{{- $values := .Values.coordinator }}
{{- $storage := .Values.storage }}
{{- if and (not $storage.url) (or $storage.endpoint $storage.region $storage.secretName) }}
{{- fail "the other values of storage need storage.url" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  type: {{ $values.serviceType }}
  selector: {{ $labels }}
  ports:
    - {name: grpc, port: 7411, targetPort: grpc}
    - {name: https, port: 7412, targetPort: https}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  # Under OrderedReady, an upgrade does not replace a pod that never became ready.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      {{- include "lockstep.pod" (list . $values) | nindent 6 }}
      {{- with $values.serviceAccountName }}
      serviceAccountName: {{ quote . }}
      {{- end }}
      containers:
        - name: coordinator
          {{- include "lockstep.container" . | nindent 10 }}
          command:
            - lockstep-coordinator
            - --listen=0.0.0.0:7411
            - --http=0.0.0.0:7412
            - --state-dir=/var/lib/lockstep/coordinator
            - --tls-cert=/etc/lockstep/tls.crt
            - --tls-key=/etc/lockstep/tls.key
            - --admin-token-file=/etc/lockstep/admin.token
            - --worker-token-file=/etc/lockstep/worker.token
            - --log-format=json
            {{- with $storage.url }}
            - {{ print "--storage=" . | quote }}
            {{- end }}
          args: {{ toJson $values.args }}
          # The client reads these variables under `kubectl exec`.
          env:
            - {name: LOCKSTEP_COORDINATOR, value: "127.0.0.1:7411"}
            - {name: LOCKSTEP_TLS_SERVER_NAME, value: {{ $name }}}
            - {name: LOCKSTEP_TLS_CA, value: /etc/lockstep/ca.crt}
            - {name: LOCKSTEP_TOKEN_FILE, value: /etc/lockstep/admin.token}
            {{- with $storage.endpoint }}
            - {name: AWS_ENDPOINT_URL, value: {{ quote . }}}
            {{- end }}
            {{- with $storage.region }}
            - {name: AWS_REGION, value: {{ quote . }}}
            {{- end }}
          {{- with $storage.secretName }}
          envFrom: [{secretRef: {name: {{ quote . }}}}]
          {{- end }}
          ports:
            - {name: grpc, containerPort: 7411}
            - {name: https, containerPort: 7412}
          # The probe allows ten minutes, since the coordinator may have to migrate its database.
          startupProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /readyz}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /healthz}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $values.resources }}
          volumeMounts:
            - {name: state, mountPath: /var/lib/lockstep}
            - {name: secrets, mountPath: /etc/lockstep, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
        - name: secrets
          projected:
            defaultMode: 0440
            sources:
              - secret:
                  name: {{ include "lockstep.tls" . }}
              - secret:
                  name: {{ include "lockstep.tokens" . }}
                  items: [{key: admin, path: admin.token}, {key: worker, path: worker.token}]
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ $values.storage.size }}
