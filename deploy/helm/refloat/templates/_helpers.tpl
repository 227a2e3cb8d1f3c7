{{/* Short enough for a StatefulSet's revision label, which has 63 characters. */}}
{{- define "refloat.name" -}}
{{ ternary .Release.Name (printf "%s-refloat" .Release.Name) (contains "refloat" .Release.Name) | trunc 46 | trimSuffix "-" }}
{{- end }}

{{- define "refloat.taskNamespace" -}}
{{ .Values.tasks.namespace | default (printf "%s-tasks" .Release.Namespace) }}
{{- end }}

{{/* The namespace of each project, as a JSON list. */}}
{{- define "refloat.projectNamespaces" -}}
{{- $found := list (include "refloat.taskNamespace" .) }}
{{- range $name, $project := omit (.Values.config.projects | default dict) "default" }}
{{- $found = append $found (dig "namespace" $name ($project | default dict) | toString) }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/* Every namespace in which runs may create things, as a JSON list. */}}
{{- define "refloat.runNamespaces" -}}
{{- $allowed := dig "allow" "namespaces" list .Values.config | default list }}
{{- if kindIs "string" $allowed }}{{ $allowed = list $allowed }}{{ end }}
{{- without (concat (include "refloat.projectNamespaces" . | fromJsonArray) $allowed) "*" | uniq | toJson }}
{{- end }}

{{/* Empty if the gateway has no public address. */}}
{{- define "refloat.publicUrl" -}}
{{- with .Values.gateway }}{{ .url | default (and .ingress.host (printf "https://%s" .ingress.host)) }}{{ end }}
{{- end }}

{{/* Empty if the server takes no token. */}}
{{- define "refloat.tokenSecret" -}}
{{- if .Values.nats.token.secret }}{{ .Values.nats.token.secret }}
{{- else if not .Values.nats.url }}{{ include "refloat.name" . }}-nats
{{- end }}
{{- end }}

{{- define "refloat.tokenSource" -}}
secretKeyRef:
  name: {{ include "refloat.tokenSecret" . | quote }}
  key: {{ .Values.nats.token.key | quote }}
{{- end }}

{{/* This and the next take a list of the root and a component's name. */}}
{{- define "refloat.selector" -}}
app.kubernetes.io/name: refloat
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "refloat.labels" -}}
{{ include "refloat.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{/* What every pod's spec has. It takes a list of the root and the pod's own values. */}}
{{- define "refloat.pod" -}}
# A Service named refloat-nats would otherwise set REFLOAT_NATS_* variables.
enableServiceLinks: false
terminationGracePeriodSeconds: 30
securityContext:
  runAsNonRoot: true
  {{- /* OpenShift assigns the user and the group, and refuses any other. */}}
  {{- $user := (first .).Values.userId }}
  {{- if and $user (not ((first .).Capabilities.APIVersions.Has "security.openshift.io/v1")) }}
  runAsUser: {{ int64 $user }}
  runAsGroup: {{ int64 $user }}
  fsGroup: {{ int64 $user }}
  {{- end }}
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end }}

{{- define "refloat.natsConfig" -}}
authorization { token: $QUOTED_TOKEN }
# A write is on disk before it is acknowledged. A server older than 2.10 refuses to start.
jetstream { store_dir: /data, sync_interval: always }
# Monitoring asks for no credentials, and some versions of it show the clients' token.
http: "127.0.0.1:8222"
{{- end }}

{{- define "refloat.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}
