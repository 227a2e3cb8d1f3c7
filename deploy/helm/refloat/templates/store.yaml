{{- if not (or .Values.store.url .Values.store.volume.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "refloat.name" . }}-store
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "refloat.labels" (list . "store") | nindent 4 }}
  annotations:
    # The journals outlive the release on NATS's volume, and they point into this one.
    helm.sh/resource-policy: keep
spec:
  {{- with .Values.store.volume }}
  accessModes: [{{ .accessMode }}]
  {{- with .storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .size }}}
  {{- end }}
{{- end }}
