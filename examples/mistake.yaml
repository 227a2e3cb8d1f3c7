# `4GB` is not a Kubernetes quantity, so this is refused before anything runs.
tasks:
  fit:
    command: [python3, -m, trainer]
    resources: {memory: 4GB}
    retry: {limit: 50}
