# Refloat on one machine, with tasks as processes in the executor's container. Start it with ./up.
name: refloat

x-confined: &confined
  restart: unless-stopped
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-environment: &environment
  REFLOAT_NATS_URL: nats://nats:4222
  REFLOAT_NATS_TOKEN: ${REFLOAT_NATS_TOKEN:?run deploy/up, which generates it}
  REFLOAT_CONFIG: /etc/refloat/config.yaml
  REFLOAT_HEALTH_HOST: 0.0.0.0
  REFLOAT_HEALTH_PORT: "9464"
  REFLOAT_RETENTION: ${REFLOAT_RETENTION:-}

x-service: &service
  <<: *confined
  image: ${REFLOAT_IMAGE:-refloat:local}
  # Whoever owns the name in a public registry is not to be trusted with the token.
  pull_policy: never
  environment: *environment
  volumes:
    - ./config:/etc/refloat:ro
  tmpfs: [/tmp]
  init: true
  stop_grace_period: 30s
  depends_on:
    nats: {condition: service_healthy}
  healthcheck:
    test:
      - CMD
      - python3
      - -c
      - |
        import http.client, sys
        service = http.client.HTTPConnection("127.0.0.1", 9464)
        service.request("GET", "/readyz")
        sys.exit(service.getresponse().status != 200)
    interval: 5s
    timeout: 5s
    # A service is not ready until the stored runs are migrated, which may take minutes.
    start_period: 30m

services:
  nats:
    <<: *confined
    image: ${REFLOAT_NATS_IMAGE:-nats:2.10-alpine}
    entrypoint: [nats-server, --config, /etc/nats/nats.conf]
    environment:
      # NATS parses a variable as configuration, where a bare 1e5 would be a number.
      QUOTED_TOKEN: '"${REFLOAT_NATS_TOKEN:?run deploy/up, which generates it}"'
    ports: ["127.0.0.1:${REFLOAT_NATS_PORT:-4222}:4222"]
    volumes:
      - ./nats.conf:/etc/nats/nats.conf:ro
      - nats:/data
    healthcheck:
      test: [CMD, wget, -q, -Y, "off", -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      timeout: 5s
      start_period: 2m

  compiler:
    <<: *service
    command: [serve, compiler]

  scheduler:
    <<: *service
    command: [serve, scheduler]

  executor:
    <<: *service
    command: [serve, executor]
    # The others run the image that this one builds.
    build:
      context: ..
      dockerfile: deploy/Dockerfile
      args: [BASE_IMAGE, PIP_INDEX_URL, PIP_NO_INDEX]
    volumes:
      - ./config:/etc/refloat:ro
      - home:/var/lib/refloat
    # Tasks run here, and may build and run programs in their temporary folder.
    tmpfs: ["/tmp:exec"]

  retry:
    <<: *service
    command: [serve, retry]

  tuner:
    <<: *service
    command: [serve, tuner]

  triggers:
    <<: *service
    command: [serve, triggers]
    environment:
      <<: *environment
      REFLOAT_DASHBOARD_URL: ${REFLOAT_DASHBOARD_URL:-http://127.0.0.1:${REFLOAT_HTTP_PORT:-8642}}
    volumes:
      - ./config:/etc/refloat:ro
      # For the secrets that hold the addresses of receivers.
      - home:/var/lib/refloat

  gateway:
    <<: *service
    command: [serve, gateway]
    environment:
      <<: *environment
      REFLOAT_HTTP_HOST: 0.0.0.0
      REFLOAT_HTTP_TOKEN: ${REFLOAT_HTTP_TOKEN:-}
      # These are for a team, which reaches the gateway through a reverse proxy on this machine.
      REFLOAT_DASHBOARD_URL: ${REFLOAT_DASHBOARD_URL:-}
      REFLOAT_OIDC_SECRET: ${REFLOAT_OIDC_SECRET:-}
      FORWARDED_ALLOW_IPS: ${FORWARDED_ALLOW_IPS:-127.0.0.1}
    ports: ["127.0.0.1:${REFLOAT_HTTP_PORT:-8642}:8642"]
    volumes:
      - ./config:/etc/refloat:ro
      - gateway:/var/lib/refloat

volumes:
  nats:
  home:
  gateway:
