{{- /* Mistakes that the schema cannot see, or could not explain. */}}
{{- $nats := .Values.nats }}
{{- $store := .Values.store }}
{{- if not .Values.image }}
{{- fail "Set image to Refloat's image, which deploy/Dockerfile builds." }}
{{- end }}
{{- if has .Release.Namespace (include "refloat.runNamespaces" . | fromJsonArray) }}
{{- fail "Tasks cannot run in the release's namespace, where they could read its Secrets. Name another in tasks.namespace, config.projects and config.allow.namespaces." }}
{{- end }}
{{- $own := include "refloat.projectNamespaces" . | fromJsonArray }}
{{- if ne (len $own) (len (uniq $own)) }}
{{- fail "Two projects have one namespace, where each could read the other's Secrets. Change config.projects or tasks.namespace." }}
{{- end }}
{{- with .Values.gateway.ingress }}
{{- if and (not .host) (or .className .tlsSecret .annotations) }}
{{- fail "There is no Ingress without gateway.ingress.host. Set it." }}
{{- end }}
{{- end }}
{{- if and (not .Values.tasks.createNamespace) (ne .Values.tasks.podSecurity "baseline") }}
{{- fail "tasks.podSecurity is for a namespace that the chart creates. Label your own with pod-security.kubernetes.io/enforce." }}
{{- end }}
{{- $executors := dig "executor" "replicas" .Values.serviceDefaults.replicas .Values.services }}
{{- if and (gt (int $executors) 1) (not $store.url) (ne $store.volume.accessMode "ReadWriteMany") }}
{{- fail "Executors must share the store. Set store.url to a bucket, or store.volume.accessMode to ReadWriteMany." }}
{{- end }}
{{- if and (or $store.secret $store.directSecret) (not $store.url) }}
{{- fail "store.secret and store.directSecret are for a bucket. Set store.url." }}
{{- end }}
{{- if contains "@" $nats.url }}
{{- fail "nats.url would show its credentials in every Deployment. Use nats.token or nats.creds." }}
{{- end }}
{{- if and (not $nats.url) (or $nats.creds.secret $nats.ca.secret $nats.clientCertificate.secret (gt (int $nats.streamReplicas) 1)) }}
{{- fail "The bundled NATS is one server with a token. For creds, TLS or replicated streams, set nats.url to your own." }}
{{- end }}
