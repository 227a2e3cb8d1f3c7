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
    - {name: http, port: 8642{{ if .Values.gateway.tlsSecret }}, appProtocol: https{{ end }}}
{{- with .Values.gateway.ingress }}
{{- if .host }}
{{- /* By default, ingress-nginx refuses a body of more than 1 MB. Other controllers ignore these. */}}
{{- $annotations := dict "nginx.ingress.kubernetes.io/proxy-body-size" "64m" }}
{{- if $.Values.gateway.tlsSecret }}
{{- $_ := set $annotations "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ mergeOverwrite $annotations .annotations | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  tls:
    - hosts: [{{ quote .host }}]
      {{- with .tlsSecret }}
      secretName: {{ quote . }}
      {{- end }}
  rules:
    - host: {{ quote .host }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: http}}
{{- end }}
{{- end }}
