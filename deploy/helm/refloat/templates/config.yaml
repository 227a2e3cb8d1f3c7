apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "refloat.name" . }}-config
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "refloat.labels" (list . "config") | nindent 4 }}
data:
  config.yaml: | {{- toYaml .Values.config | nindent 4 }}
