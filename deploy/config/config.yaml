# The operator's file: see docs/reference/operator-file.md.
# The services pick up a change without a restart.
