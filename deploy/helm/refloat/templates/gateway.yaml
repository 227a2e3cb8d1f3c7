{{- $name := printf "%s-gateway" (include "refloat.name" .) }}
{{- $labels := include "refloat.labels" (list . "gateway") }}
{{- if not .Values.gateway.token.secret }}
{{- $key := .Values.gateway.token.key }}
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
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
spec:
  selector: {{- include "refloat.selector" (list . "gateway") | nindent 4 }}
  ports:
    - {name: http, port: 8642}
