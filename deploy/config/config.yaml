# The operator's file: see docs/kubernetes.md. The services take up a change without a restart.
