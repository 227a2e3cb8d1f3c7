# The operator's file: see docs/reference/kubernetes.md. The services take up a change without a restart.
