# Built from deploy/Dockerfile, and pushed to where the cluster can pull it. Required.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []
# The user and the group of the services and of the bundled NATS. Null leaves them to the cluster's
# admission, which must then assign a user and an fsGroup. On OpenShift that needs no setting.
userId: 10001

# Each is a Deployment of `refloat serve NAME`, and may set any key of `serviceDefaults`.
services:
  compiler: {}
  scheduler: {}
  executor:
    resources:
      limits: {memory: 2Gi}
  retry: {}
  tuner: {}
  triggers: {}
  gateway: {}

serviceDefaults:
  replicas: 1
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {cpu: "2", memory: 1Gi}
  # Further variables, such as REFLOAT_SLOTS.
  env: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# The operator's file: see docs/reference/operator-file.md.
config: {}

# How long a finished run is kept, such as 30d. Empty keeps it for good.
retention: ""

gateway:
  # An existing Secret. Without one, a token is generated.
  token: {secret: "", key: token}
  # Host names by which it is reached, besides its Service's and localhost.
  names: []
  # Its address as people reach it, for sign-in and for the links in notifications. Empty is
  # https:// and the Ingress's host.
  url: ""
  # An existing Secret with the client secret for `config.auth.oidc`, if the provider gave one.
  oidc: {secret: "", key: client-secret}
  # A Secret of the type kubernetes.io/tls, with which the gateway itself serves HTTPS.
  tlsSecret: ""
  ingress:
    # Empty installs no Ingress.
    host: ""
    className: ""
    # A Secret of the type kubernetes.io/tls. Empty is the controller's default certificate.
    tlsSecret: ""
    annotations: {}

# The Secrets in the release's namespace that `notify` may take a receiver's address from. Each is
# NAME for the default project, or PROJECT/NAME.
notifySecrets: []

tasks:
  # Empty is the release's namespace followed by -tasks. It cannot be the release's own, because
  # a pod can use any Secret and any service account of its namespace.
  namespace: ""
  # Whether to create that namespace, and that of each project in `config`.
  createNamespace: true
  # The Pod Security level of the namespaces that the chart creates: restricted, baseline or
  # privileged. With privileged, whoever can submit a run can take over a node.
  podSecurity: baseline
  helperImage: busybox
  # RBAC rules for the kinds that `config` allows beyond the default ones.
  extraRules: []
  # Lets runs use Argo's ClusterWorkflowTemplates. It adds a ClusterRole, which only an
  # administrator of the cluster can install.
  clusterWorkflowTemplates: false

executorAccount:
  # For a cloud's workload identity.
  annotations: {}

store:
  # A bucket, such as s3://runs/refloat. Empty uses the volume.
  url: ""
  # A Secret of the bucket's variables, such as AWS_ACCESS_KEY_ID, for the executors.
  secret: ""
  # The same in the tasks' namespace. It turns on the direct route.
  directSecret: ""
  volume:
    size: 50Gi
    # Empty is the cluster's default.
    storageClass: ""
    accessMode: ReadWriteOnce
    existingClaim: ""

nats:
  # Your own servers, separated by commas. Empty installs the bundled one.
  url: ""
  # Existing Secrets. Without a token's, the bundled server gets a generated one.
  token: {secret: "", key: token}
  creds: {secret: "", key: user.creds}
  ca: {secret: "", key: ca.crt}
  # Of the type kubernetes.io/tls.
  clientCertificate: {secret: ""}
  streamReplicas: 1
  bundled:
    # It must be 2.10 or later, to sync each write. The probes need wget in it.
    image: nats:2.10-alpine
    resources:
      requests: {cpu: 100m, memory: 256Mi}
      limits: {cpu: "2", memory: 2Gi}
    volume:
      size: 10Gi
      storageClass: ""
    nodeSelector: {}
    tolerations: []
    affinity: {}
