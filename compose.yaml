# Two federating Synapses, and a replicated Sotto on the first. A trial, not a production set-up.
#   docker compose up --build --detach
#
# HOME_PORT, PARTNER_PORT               the client APIs, on 127.0.0.1
# SENDER_RATE_BURST, ROOM_RATE_BURST    Sotto's settings of those names
# *_IMAGE                               the base images; tests/stand-ins makes them where no registry can be reached

x-confined: &confined
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  # Only Docker's own names resolve, and that of a stopped container fails quickly.
  dns: [127.0.0.1]
  dns_search: ["."]
  dns_opt: ["timeout:1", "attempts:1"]

x-build: &build
  context: .
  args:
    BUILDER_IMAGE: ${BUILDER_IMAGE:-rust:1.95-bookworm}
    RUNTIME_IMAGE: ${RUNTIME_IMAGE:-gcr.io/distroless/cc-debian12:nonroot}
    PYTHON_IMAGE: ${PYTHON_IMAGE:-python:3.13-slim-bookworm}

x-postgres: &postgres
  <<: *confined
  image: ${POSTGRES_IMAGE:-postgres:17-bookworm}
  user: "999:999"
  entrypoint: [sh, /postgres.sh]
  environment:
    PGDATA: /var/lib/postgresql/data/cluster
  tmpfs: ["/var/run/postgresql:uid=999,gid=999"]
  stop_signal: SIGINT
  healthcheck:
    test: [CMD, pg_isready, --quiet, --host, 127.0.0.1]
    interval: 5s
    start_period: 1m
  depends_on:
    setup: { condition: service_completed_successfully }

x-synapse: &synapse
  <<: *confined
  image: ${SYNAPSE_IMAGE:-ghcr.io/element-hq/synapse:v1.163.2}
  user: "991:991"
  entrypoint: [sh, -c, "python3 /no_such_name.py & exec python3 -m synapse.app.homeserver -c /data/homeserver.yaml"]
  tmpfs: [/tmp]
  healthcheck:
    test: [CMD, curl, --fail, --silent, --noproxy, "*", "http://127.0.0.1:8008/health"]
    interval: 10s
    start_period: 2m

x-appservice: &appservice
  <<: *confined
  build: { <<: *build, target: sotto }
  environment:
    SOTTO_SIDECAR: https://crypto-1:29332,https://crypto-2:29332
    SOTTO_SENDER_RATE_BURST: ${SENDER_RATE_BURST:-}
    SOTTO_ROOM_RATE_BURST: ${ROOM_RATE_BURST:-}
  networks: [matrix, ledger, agents]
  stop_grace_period: 30s # Longer than drain_timeout.
  depends_on:
    ledger-db: { condition: service_healthy }

x-sidecar: &sidecar
  <<: *confined
  build: { <<: *build, target: sotto-crypto }
  environment:
    SOTTO_GRPC_LISTEN: 0.0.0.0:29332
  networks: [matrix, keys]
  depends_on:
    keys-db: { condition: service_healthy }

services:
  setup:
    build: { <<: *build, target: compose-setup }
    network_mode: none
    volumes:
      - setup:/volumes/setup
      - home:/volumes/home
      - partner:/volumes/partner
      - home-db:/volumes/home-db
      - partner-db:/volumes/partner-db
      - ledger-db:/volumes/ledger-db
      - keys-db:/volumes/keys-db
      - sotto-1:/volumes/sotto-1
      - sotto-2:/volumes/sotto-2
      - crypto-1:/volumes/crypto-1
      - crypto-2:/volumes/crypto-2

  home:
    <<: *synapse
    volumes: ["home:/data", &no-such-name "./deploy/compose/no_such_name.py:/no_such_name.py:ro"]
    ports: ["127.0.0.1:${HOME_PORT:-8008}:8008"]
    networks:
      federation: { aliases: [home.test] }
      home-port: {}
      home-store: {}
      matrix: {}
    depends_on:
      home-db: { condition: service_healthy }

  partner:
    <<: *synapse
    volumes: ["partner:/data", *no-such-name]
    ports: ["127.0.0.1:${PARTNER_PORT:-8009}:8008"]
    networks:
      federation: { aliases: [partner.test] }
      partner-port: {}
      partner-store: {}
    depends_on:
      partner-db: { condition: service_healthy }

  home-db:
    <<: *postgres
    command: [synapse]
    volumes: ["home-db:/var/lib/postgresql/data", &postgres-sh "./deploy/compose/postgres.sh:/postgres.sh:ro"]
    networks: [home-store]

  partner-db:
    <<: *postgres
    command: [synapse]
    volumes: ["partner-db:/var/lib/postgresql/data", *postgres-sh]
    networks: [partner-store]

  ledger-db:
    <<: *postgres
    command: [ledger]
    volumes: ["ledger-db:/var/lib/postgresql/data", *postgres-sh]
    networks: [ledger]

  keys-db:
    <<: *postgres
    command: [keys]
    volumes: ["keys-db:/var/lib/postgresql/data", *postgres-sh]
    networks: [keys]

  sotto-1:
    <<: *appservice
    volumes: ["sotto-1:/data"]

  sotto-2:
    <<: *appservice
    volumes: ["sotto-2:/data"]

  crypto-1:
    <<: *sidecar
    volumes: ["crypto-1:/data"]

  crypto-2:
    <<: *sidecar
    volumes: ["crypto-2:/data"]

  proxy:
    <<: *confined
    image: ${HAPROXY_IMAGE:-haproxy:3.2}
    user: "65534:65534"
    entrypoint: [haproxy, -W, -db, -f, /haproxy.cfg]
    stop_signal: SIGTERM
    volumes: ["./deploy/compose/haproxy.cfg:/haproxy.cfg:ro"]
    networks: [matrix]

  agent:
    <<: *confined
    build:
      context: .
      dockerfile: deploy/compose/agent.Dockerfile
      args:
        PYTHON_IMAGE: ${PYTHON_IMAGE:-python:3.13-slim-bookworm}
    command: ["9999", --host, 0.0.0.0, --log-calls]
    networks: [agents]
    healthcheck:
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/9999"]
      interval: 10s
      start_period: 1m

networks:
  agents: { internal: true }
  federation: { internal: true }
  home-store: { internal: true }
  keys: { internal: true }
  ledger: { internal: true }
  matrix: { internal: true }
  partner-store: { internal: true }
  # An internal network cannot publish a port. There are two, so that they do not link the Synapses.
  home-port: &no-way-out
    driver_opts: { com.docker.network.bridge.enable_ip_masquerade: "false" }
  partner-port: *no-way-out

volumes:
  setup:
  home:
  partner:
  home-db:
  partner-db:
  ledger-db:
  keys-db:
  sotto-1:
  sotto-2:
  crypto-1:
  crypto-2:
