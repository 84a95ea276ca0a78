# PDMESH_CLUSTER_TOKEN=$(openssl rand -hex 32) docker compose -f deploy/compose.yaml up --build
# The gateway is then at http://127.0.0.1:8000, and Jaeger at http://127.0.0.1:16686.
name: pdmesh

x-pdmesh: &pdmesh
  build: {context: .., dockerfile: deploy/Dockerfile}
  restart: on-failure
  environment:
    PDMESH_HOST: 0.0.0.0
    PDMESH_BOOTSTRAP: bootstrap:8998
    PDMESH_MODEL: ${PDMESH_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
    PDMESH_CLUSTER_TOKEN: ${PDMESH_CLUSTER_TOKEN:?set it to a random secret}
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4317
  volumes: [models:/home/pdmesh/.cache]
  stop_grace_period: 40s

x-worker: &worker
  <<: *pdmesh
  depends_on: [bootstrap]

services:
  bootstrap:
    <<: *pdmesh
    command: pdmesh bootstrap
  gateway:
    <<: *worker
    command: pdmesh gateway --grpc-port 8001
    ports: [127.0.0.1:8000:8000, 127.0.0.1:8001:8001]
  prefill:
    <<: *worker
    command: pdmesh prefill --num-threads ${THREADS:-1}
  decode:
    <<: *worker
    command: pdmesh decode --num-threads ${THREADS:-1}
  jaeger:
    image: jaegertracing/all-in-one:1.62.0
    ports: [127.0.0.1:16686:16686]

volumes:
  models:
