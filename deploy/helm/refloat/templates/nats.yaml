{{- if not .Values.nats.url }}
{{- $name := printf "%s-nats" (include "refloat.name" .) }}
{{- $labels := include "refloat.labels" (list . "nats") }}
{{- $selector := include "refloat.selector" (list . "nats") }}
{{- $own := .Values.nats.bundled }}
{{- if not .Values.nats.token.secret }}
{{- $key := .Values.nats.token.key }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
data:
  {{ quote $key }}: {{ dig "data" $key (randAlphaNum 48 | b64enc) $installed | quote }}
---
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
data:
  nats.conf: | {{- include "refloat.natsConfig" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: nats, port: 4222}
---
# Tasks have no token for the bus. With this they cannot reach it either.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- $selector | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 4222}]
      from:
        - namespaceSelector:
            matchExpressions:
              - {key: kubernetes.io/metadata.name, operator: NotIn, values: {{ include "refloat.runNamespaces" . }}}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  serviceName: {{ $name }}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations:
        # The server reads its file only when it starts, so a change must replace the pod.
        checksum/config: {{ include "refloat.natsConfig" . | sha256sum | quote }}
    spec:
      {{- include "refloat.pod" (list . $own) | nindent 6 }}
      automountServiceAccountToken: false
      containers:
        - name: nats
          image: {{ quote $own.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          command: [nats-server, --config, /etc/nats/nats.conf]
          env:
            - name: TOKEN
              valueFrom: {{- include "refloat.tokenSource" . | nindent 16 }}
            # NATS parses a variable as configuration, where a bare 1e5 would be a number.
            - {name: QUOTED_TOKEN, value: '"$(TOKEN)"'}
          ports:
            - {name: nats, containerPort: 4222}
          # Large streams take minutes to recover after a crash.
          startupProbe:
            exec: {command: [wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 900
          readinessProbe:
            exec: {command: [wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]}
            timeoutSeconds: 5
          livenessProbe:
            exec: {command: [wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz?js-enabled-only=true"]}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $own.resources }}
          securityContext: {{- include "refloat.confined" . | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/nats}
            - {name: data, mountPath: /data}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $own.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ $own.volume.size }}}
{{- end }}
