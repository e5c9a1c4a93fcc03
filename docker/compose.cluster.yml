# Replicas behind a load balancer, sharing PostgreSQL and an S3 store.
#
#   docker/make-secrets
#   docker compose -f docker-compose.yml -f docker/compose.cluster.yml up --detach --wait

name: tensorkiln-cluster

x-secrets:
  - &admin-key ${TENSORKILN_ADMIN_KEY:?run docker/make-secrets}
  - &postgres-password ${POSTGRES_PASSWORD:?run docker/make-secrets}
  - &s3-keys
    AWS_ACCESS_KEY_ID: tensorkiln
    AWS_SECRET_ACCESS_KEY: ${S3_SECRET_KEY:?run docker/make-secrets}

x-store: &store
  <<: *s3-keys
  TENSORKILN_DATABASE_URL: postgresql://tensorkiln@postgres/tensorkiln
  PGPASSWORD: *postgres-password
  TENSORKILN_BLOB_URL: s3://tensorkiln
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"

x-service: &service
  restart: unless-stopped
  networks: [inside]

x-started: &started
  postgres: {condition: service_healthy}
  s3: {condition: service_healthy}

services:
  balancer:
    <<: *service
    image: ${HAPROXY_IMAGE:-haproxy:3.2}
    read_only: true
    cap_drop: [ALL]
    volumes: [./docker/haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro]
    networks: [default, inside]
    ports: ["127.0.0.1:${TENSORKILN_PORT:-8000}:8000"]
    depends_on:
      api: {condition: service_healthy}

  api:
    <<: *service
    scale: 2
    environment:
      <<: *store
      TENSORKILN_ADMIN_KEY: *admin-key
    # Each replica's own cache of the bucket.
    volumes: !override [/data]
    ports: !reset []
    depends_on: *started

  worker:
    <<: *service
    scale: 2
    environment: *store
    volumes: !override [/data]
    network_mode: !reset null
    depends_on: *started

  postgres:
    <<: *service
    image: ${POSTGRES_IMAGE:-postgres:17}
    environment:
      POSTGRES_USER: tensorkiln
      POSTGRES_PASSWORD: *postgres-password
    volumes: [postgres:/var/lib/postgresql/data]
    healthcheck:
      # Over TCP, since the server that sets the database up listens on a Unix socket alone.
      test: [CMD, pg_isready, --host=127.0.0.1, --username=tensorkiln]
      interval: 5s
      start_period: 60s

  # It makes the bucket at the first write.
  s3:
    <<: *service
    image: ${SEAWEEDFS_IMAGE:-chrislusf/seaweedfs:4.18}
    entrypoint: [weed]
    command:
      - server
      - -dir=/data
      - -volume.max=0
      - -volume.preStopSeconds=0
      - -master.volumeSizeLimitMB=1024
      - -master.telemetry=false
      # Its other interfaces ask for no key, so they stay inside the container.
      - -ip=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port.iceberg=0
    environment: *s3-keys
    volumes: [s3:/data]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s

networks:
  inside: {internal: true}

volumes:
  postgres:
  s3:
