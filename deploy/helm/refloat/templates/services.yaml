{{- $name := include "refloat.name" . }}
{{- $nats := .Values.nats }}
{{- $store := .Values.store }}
{{- $settings := dict
  "REFLOAT_NATS_URL" ($nats.url | default (printf "nats://%s-nats:4222" $name))
  "REFLOAT_NATS_REPLICAS" $nats.streamReplicas
  "REFLOAT_BACKEND" "kubernetes"
  "REFLOAT_NAMESPACE" (include "refloat.taskNamespace" .)
  "REFLOAT_CONFIG" "/etc/refloat/config.yaml"
  "REFLOAT_STORE" ($store.url | default "/store")
  "REFLOAT_HELPER_IMAGE" .Values.tasks.helperImage
  "REFLOAT_HEALTH_HOST" "0.0.0.0"
  "REFLOAT_HEALTH_PORT" 9464
}}
{{- if not $nats.url }}
{{- $_ := set $settings "REFLOAT_NATS_STORAGE" (toString $nats.bundled.volume.size) }}
{{- end }}
{{- with .Values.retention }}
{{- $_ := set $settings "REFLOAT_RETENTION" . }}
{{- end }}
{{- with include "refloat.publicUrl" . }}
{{- $_ := set $settings "REFLOAT_DASHBOARD_URL" . }}
{{- end }}
{{- with $store.directSecret }}
{{- $_ := merge $settings (dict "REFLOAT_DIRECT_SECRET" . "REFLOAT_DIRECT_IMAGE" $.Values.image) }}
{{- end }}
{{- $files := list }}
{{- range $file, $source := dict
  "creds" $nats.creds
  "ca" $nats.ca
  "cert" (dict "secret" $nats.clientCertificate.secret "key" "tls.crt")
  "key" (dict "secret" $nats.clientCertificate.secret "key" "tls.key")
}}
{{- if $source.secret }}
{{- $_ := set $settings (printf "REFLOAT_NATS_%s" (upper $file)) (printf "/etc/nats/%s" $file) }}
{{- $files = append $files (dict "secret" (dict "name" $source.secret "items" (list (dict "key" $source.key "path" $file)))) }}
{{- end }}
{{- end }}

{{- range $service, $given := .Values.services }}
{{- $own := mergeOverwrite (deepCopy $.Values.serviceDefaults) $given }}
{{- $isExecutor := eq $service "executor" }}
{{- $hasVolume := and $isExecutor (not $store.url) }}
{{- $tlsSecret := eq $service "gateway" | ternary $.Values.gateway.tlsSecret "" }}
{{- $secrets := eq $service "triggers" | ternary $.Values.notifySecrets list }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-{{ $service }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- include "refloat.labels" (list $ $service) | nindent 4 }}
spec:
  replicas: {{ $own.replicas }}
  progressDeadlineSeconds: 1800
  # Services are upgraded together: no new one migrates the stored runs while an old one answers.
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- include "refloat.selector" (list $ $service) | nindent 6 }}
  template:
    metadata:
      labels: {{- include "refloat.labels" (list $ $service) | nindent 8 }}
      annotations: {{ mergeOverwrite (dict "prometheus.io/scrape" "true" "prometheus.io/port" "9464") $own.podAnnotations | toJson }}
    spec:
      {{- include "refloat.pod" (list $ $own) | nindent 6 }}
      {{- if $isExecutor }}
      serviceAccountName: {{ $name }}-executor
      {{- end }}
      automountServiceAccountToken: {{ $isExecutor }}
      containers:
        - name: {{ $service }}
          image: {{ quote $.Values.image }}
          imagePullPolicy: {{ $.Values.imagePullPolicy }}
          args: [serve, {{ $service }}]
          env:
            {{- range $variable, $value := mergeOverwrite (deepCopy $settings) $own.env }}
            - {name: {{ quote $variable }}, value: {{ kindIs "float64" $value | ternary (int64 $value) $value | quote }}}
            {{- end }}
            {{- if include "refloat.tokenSecret" $ }}
            - name: REFLOAT_NATS_TOKEN
              valueFrom: {{- include "refloat.tokenSource" $ | nindent 16 }}
            {{- end }}
            {{- if eq $service "gateway" }}
            {{- $host := printf "%s-gateway.%s" $name $.Release.Namespace }}
            {{- $names := list (printf "%s-gateway" $name) $host (printf "%s.svc" $host) (printf "%s.svc.cluster.local" $host) }}
            - {name: REFLOAT_HTTP_HOST, value: 0.0.0.0}
            - {name: REFLOAT_HTTP_NAMES, value: {{ append (concat $names $.Values.gateway.names) $.Values.gateway.ingress.host | compact | join "," | quote }}}
            - name: REFLOAT_HTTP_TOKEN
              valueFrom:
                secretKeyRef:
                  name: {{ $.Values.gateway.token.secret | default (printf "%s-gateway" $name) | quote }}
                  key: {{ $.Values.gateway.token.key | quote }}
            {{- if $.Values.gateway.oidc.secret }}
            - name: REFLOAT_OIDC_SECRET
              valueFrom:
                secretKeyRef:
                  name: {{ quote $.Values.gateway.oidc.secret }}
                  key: {{ quote $.Values.gateway.oidc.key }}
            {{- end }}
            {{- if $tlsSecret }}
            - {name: REFLOAT_HTTP_CERT, value: /etc/tls/tls.crt}
            - {name: REFLOAT_HTTP_KEY, value: /etc/tls/tls.key}
            {{- end }}
            {{- end }}
          {{- if and $isExecutor $store.secret }}
          envFrom:
            - secretRef: {name: {{ quote $store.secret }}}
          {{- end }}
          ports:
            - {name: health, containerPort: 9464}
          # A service answers /healthz while it waits for old ones to stop and while it migrates, so
          # neither gets it restarted. Only /readyz waits for them.
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 90
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{ toJson $own.resources }}
          securityContext: {{- include "refloat.confined" $ | nindent 12 }}
          volumeMounts:
            - {name: config, mountPath: /etc/refloat}
            - {name: home, mountPath: /var/lib/refloat}
            - {name: tmp, mountPath: /tmp}
            {{- if $files }}
            - {name: nats, mountPath: /etc/nats}
            {{- end }}
            {{- if $hasVolume }}
            - {name: store, mountPath: /store}
            {{- end }}
            {{- range $number, $secret := $secrets }}
            {{- $folder := has (dir $secret) (list "." "default") | ternary "" (printf "projects/%s/" (dir $secret)) }}
            - {name: secret-{{ $number }}, mountPath: /var/lib/refloat/{{ $folder }}secrets/{{ base $secret }}}
            {{- end }}
            {{- if $tlsSecret }}
            - {name: tls, mountPath: /etc/tls}
            {{- end }}
      volumes:
        {{- with $tlsSecret }}
        - name: tls
          secret: {secretName: {{ quote . }}}
        {{- end }}
        {{- range $number, $secret := $secrets }}
        - name: secret-{{ $number }}
          secret: {secretName: {{ base $secret | quote }}}
        {{- end }}
        - name: config
          configMap: {name: {{ $name }}-config}
        - {name: home, emptyDir: {}}
        - {name: tmp, emptyDir: {}}
        {{- if $files }}
        - name: nats
          projected: {sources: {{ toJson $files }}}
        {{- end }}
        {{- if $hasVolume }}
        - name: store
          persistentVolumeClaim:
            claimName: {{ $store.volume.existingClaim | default (printf "%s-store" $name) | quote }}
        {{- end }}
{{- end }}
