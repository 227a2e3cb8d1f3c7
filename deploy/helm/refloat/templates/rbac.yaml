{{- $name := include "refloat.name" . }}
{{- $labels := include "refloat.labels" (list . "executor") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}-executor
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson .Values.executorAccount.annotations }}
{{- if .Values.tasks.createNamespace }}
{{- range include "refloat.projectNamespaces" . | fromJsonArray }}
---
apiVersion: v1
kind: Namespace
metadata:
  name: {{ quote . }}
  labels: {{- include "refloat.labels" (list $ "tasks") | nindent 4 }}
    pod-security.kubernetes.io/enforce: {{ $.Values.tasks.podSecurity }}
  annotations:
    # It holds users' Secrets and volumes.
    helm.sh/resource-policy: keep
{{- end }}
{{- end }}
{{- /* Releases of one name in different namespaces may share a namespace for runs. */}}
{{- $role := printf "%s.%s-executor" .Release.Namespace $name }}
{{- $manage := "[create, get, list, watch, patch, delete]" }}
{{- range include "refloat.runNamespaces" . | fromJsonArray }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ quote . }}
  labels: {{- $labels | nindent 4 }}
rules:
  # The kinds that runs may create by default. `patch` labels the pods that a later attempt awaits.
  - {apiGroups: [""], resources: [pods, persistentvolumeclaims], verbs: {{ $manage }}}
  - {apiGroups: [batch], resources: [jobs], verbs: {{ $manage }}}
  - {apiGroups: [argoproj.io], resources: [workflows], verbs: {{ $manage }}}
  - {apiGroups: [ray.io], resources: [rayjobs], verbs: {{ $manage }}}
  - {apiGroups: [kubeflow.org], resources: [pytorchjobs, tfjobs, xgboostjobs, mpijobs], verbs: {{ $manage }}}
  - {apiGroups: [trainer.kubeflow.org], resources: [trainjobs], verbs: {{ $manage }}}
  - {apiGroups: [jobset.x-k8s.io], resources: [jobsets], verbs: {{ $manage }}}
  - {apiGroups: [sparkoperator.k8s.io], resources: [sparkapplications], verbs: {{ $manage }}}
  - {apiGroups: [tekton.dev], resources: [pipelineruns], verbs: {{ $manage }}}
  - {apiGroups: [kubernetes.dask.org], resources: [daskjobs], verbs: {{ $manage }}}
  # The executor touches a pod only if it can follow the pod's owners up to its own resource.
  - {apiGroups: [apps], resources: [deployments, replicasets], verbs: [get]}
  - {apiGroups: [ray.io], resources: [rayclusters], verbs: [get]}
  - {apiGroups: [tekton.dev], resources: [taskruns], verbs: [get]}
  - {apiGroups: [kubernetes.dask.org], resources: [daskclusters, daskworkergroups], verbs: [get]}
  # A Workload says why Kueue does not admit a pod or a resource.
  - {apiGroups: [kueue.x-k8s.io], resources: [workloads], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  # Files go in and out of pods by exec.
  - {apiGroups: [""], resources: [pods/exec], verbs: [get, create]}
  # Only events say why a volume does not mount.
  - {apiGroups: [""], resources: [events], verbs: [list, watch]}
  # The executor hashes those that a task is given, for the cache, and masks secrets in its log.
  # A Katib Experiment may also keep its trial template in a ConfigMap.
  - {apiGroups: [""], resources: [secrets, configmaps], verbs: [get]}
  # An Argo Workflow may refer to templates in the cluster. The entry point of its image is looked
  # up with the pull secrets of its service account.
  - {apiGroups: [argoproj.io], resources: [workflowtemplates], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts], verbs: [get]}
  {{- range $.Values.tasks.extraRules }}
  - {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ quote . }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-executor, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
{{- if .Values.tasks.clusterWorkflowTemplates }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- $labels | nindent 4 }}
rules:
  - {apiGroups: [argoproj.io], resources: [clusterworkflowtemplates], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $role }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-executor, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
