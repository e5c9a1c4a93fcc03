# An API and a compile worker on one volume. docs/deployment.md has the variants.
#
#   docker compose up --detach --wait
#   docker compose exec api cat /data/admin.key

name: tensorkiln

x-tensorkiln: &tensorkiln
  image: tensorkiln:full
  # It is built here, from the API's `build`.
  pull_policy: never
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  volumes: [data:/data]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  # Requests in flight get 20 s.
  stop_grace_period: 30s

services:
  api:
    <<: *tensorkiln
    build:
      context: .
      dockerfile: docker/Dockerfile
      target: full
      args: [BASE_IMAGE, TORCH_BACKEND, UV_FIND_LINKS]
    command: [serve, --no-compile, --models, /opt/tensorkiln/models]
    environment:
      TENSORKILN_ADMIN_KEY: ${TENSORKILN_ADMIN_KEY:-}
      TENSORKILN_API_KEY: ${TENSORKILN_API_KEY:-}
    ports: ["127.0.0.1:${TENSORKILN_PORT:-8000}:8000"]

  worker:
    <<: *tensorkiln
    command: [worker]
    network_mode: none
    healthcheck: {disable: true}

volumes:
  data:
