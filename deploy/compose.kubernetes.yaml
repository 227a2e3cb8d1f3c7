# Tasks as pods of a cluster. `./up --kubeconfig FILE` adds this file to compose.yaml.
services:
  scheduler:
    environment:
      REFLOAT_BACKEND: kubernetes

  executor:
    environment:
      REFLOAT_BACKEND: kubernetes
      REFLOAT_NAMESPACE: ${REFLOAT_NAMESPACE:-}
      KUBECONFIG: /etc/kubeconfig
    volumes:
      - ./.private/kubeconfig:/etc/kubeconfig:ro
