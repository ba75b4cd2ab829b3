# Nightdesk on one Linux machine, as separate processes. Run `sh deploy/make-env.sh` first; see docs/how-to/deploy.md.

x-common: &common
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 20m, max-file: "5"}

x-probe: &probe
  interval: 10s
  timeout: 5s
  retries: 3
  start_period: 90s

x-image: &image
  <<: *common
  build:
    context: .
    dockerfile: deploy/Dockerfile
    args:
      BASE: ${BASE_IMAGE:-debian:trixie-slim}
  init: true

x-settings: &settings
  type: bind
  source: ${SETTINGS_FILE:-/dev/null}
  target: /etc/nightdesk.toml
  read_only: true

# A company's certificate authorities, at the same path as on the host.
x-authority: &authority
  type: bind
  source: ${CA_FILE:-/dev/null}
  target: ${CA_FILE:-/etc/no-authority}
  read_only: true

x-proxy: &proxy
  SSL_CERT_FILE: ${CA_FILE:-/etc/ssl/certs/ca-certificates.crt}
  # Those with no value are passed on only if they are set.
  http_proxy:
  https_proxy:
  HTTP_PROXY:
  HTTPS_PROXY:
  no_proxy: router,${no_proxy:-},${NO_PROXY:-}
  NO_PROXY: router,${no_proxy:-},${NO_PROXY:-}

x-service: &service
  <<: *image
  env_file: [.env]
  environment:
    <<: *proxy
    NIGHTDESK_API_TOKEN: ${NIGHTDESK_API_TOKEN:?run sh deploy/make-env.sh}
    NIGHTDESK_SECRET_KEY: ${NIGHTDESK_SECRET_KEY:?run sh deploy/make-env.sh}
    NIGHTDESK_DATABASE_URL: postgresql://nightdesk:${POSTGRES_PASSWORD:?run sh deploy/make-env.sh}@postgres/nightdesk
    NIGHTDESK_REDIS_URL: redis://:${REDIS_PASSWORD:?run sh deploy/make-env.sh}@redis:6379/0
    GRAFANA_PASSWORD: "" # the one thing in .env that is not theirs
  volumes: [*settings, *authority]
  networks: [service, store]
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  stop_grace_period: 40s # longer than worker.drain_seconds
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}
  healthcheck:
    <<: *probe
    test: [CMD, curl, -sS, --fail-with-body, --noproxy, "*", "http://127.0.0.1:7420/readyz"]

services:
  router:
    <<: *service
    command: router --config /etc/nightdesk.toml --host 0.0.0.0 --port 7420
    ports: ["${ROUTER_ADDRESS:-127.0.0.1:7420}:7420"]
    volumes: [*settings, *authority, "router:/var/lib/nightdesk"]
    networks: [service, store, pool]
    healthcheck:
      <<: *probe
      # A load balancer needs /servingz. A router's /readyz also fails during a halt, or while no machine is connected.
      test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:7420/healthz"]

  worker:
    <<: *service
    command: worker --config /etc/nightdesk.toml --host 0.0.0.0 --port 7420

  watchdog:
    <<: *service
    command: watchdog --config /etc/nightdesk.toml --host 0.0.0.0 --port 7420

  # It gets neither .env nor nightdesk.toml, since both may hold model keys. It asks the router for [sandbox].
  daemon:
    <<: *image
    command: >-
      daemon --insecure --name=compose --sandbox=docker --workspace=/project
      "--data=${MACHINE_DATA:-/var/lib/nightdesk-machine}" ${DAEMON_OPTIONS:-}
    user: root # to use the engine, and to give workspaces to the sandboxes' user
    environment:
      <<: *proxy
      NIGHTDESK_DAEMON__URL: ${NIGHTDESK_DAEMON__URL:-http://router:7420}
      NIGHTDESK_DAEMON__FOLLOW_SERVICE: "true"
      NIGHTDESK_DAEMON__POOL_TOKEN: ${NIGHTDESK_DAEMON__POOL_TOKEN:?run sh deploy/make-env.sh}
      NIGHTDESK_SANDBOX__NETWORK: ${NIGHTDESK_SANDBOX__NETWORK:-}
    volumes:
      - ${ENGINE_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
      # The engine mounts parts of this folder into sandboxes, so it has the same path on both sides.
      - ${MACHINE_DATA:-/var/lib/nightdesk-machine}:${MACHINE_DATA:-/var/lib/nightdesk-machine}
      - ${WORKSPACE:-empty}:/project:ro
      - *authority
    networks: [pool]
    depends_on:
      router: {condition: service_healthy}
    healthcheck:
      <<: *probe
      # It opens no port. It is well if it has a connection (state 01) to port 7420 (1CFC), and the engine answers.
      test:
        - CMD-SHELL
        - grep -q ':1CFC 01 ' /proc/net/tcp && curl -fsS --unix-socket /var/run/docker.sock http://localhost/_ping

  postgres:
    <<: *common
    image: postgres:17
    command: postgres -c max_connections=300
    environment:
      POSTGRES_USER: nightdesk
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?run sh deploy/make-env.sh}
    volumes: ["postgres:/var/lib/postgresql/data"]
    networks: [store]
    shm_size: 256mb
    healthcheck:
      <<: *probe
      # Over TCP, because the server that first sets the database up listens only on a socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -U, nightdesk]

  redis:
    <<: *common
    image: redis:7.4
    # It saves nothing: the sweep refills it from SQL.
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?run sh deploy/make-env.sh}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?run sh deploy/make-env.sh}
    networks: [store]
    healthcheck:
      <<: *probe
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]

  prometheus:
    <<: *common
    image: prom/prometheus:v3.5.0
    # Prometheus reads a token from a file, and not from a variable.
    entrypoint: [sh, -c, 'printenv METRICS_TOKEN > /run/nightdesk/metrics_token && exec prometheus "$$@"', prometheus]
    command: [--config.file=/etc/prometheus/prometheus.yml, --storage.tsdb.path=/prometheus]
    environment:
      METRICS_TOKEN: ${NIGHTDESK_METRICS_TOKEN:?run sh deploy/make-env.sh}
    tmpfs: ["/run/nightdesk:mode=1777"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    networks: [service]
    healthcheck:
      <<: *probe
      test: [CMD, wget, -qO-, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *common
    image: grafana/grafana:12.3.1
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?run sh deploy/make-env.sh}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/nightdesk.json
    ports: ["${GRAFANA_ADDRESS:-127.0.0.1:3000}:3000"]
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - grafana:/var/lib/grafana
    networks: [service]
    healthcheck:
      <<: *probe
      test: [CMD, wget, -qO-, "http://127.0.0.1:3000/api/health"]

# Sandboxes are on none of these. Their only way out is the daemon's proxy.
networks:
  service:
  pool:
  store:
    internal: true

volumes:
  router:
  postgres:
  prometheus:
  grafana:
  empty:
