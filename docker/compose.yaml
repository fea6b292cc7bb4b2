# A head and two CPU workers on one machine:
#   export RAY_AUTH_TOKEN=$(openssl rand -hex 32)
#   docker compose -f docker/compose.yaml up --build --detach
#   parley submit sentiment run.dir=/shared/runs/sentiment --address http://127.0.0.1:8265
# For GPUs, see compose.gpu.yaml.
name: parley

x-node: &node
  image: parley:cpu
  init: true
  shm_size: 4gb
  environment:
    RAY_AUTH_MODE: token
    RAY_AUTH_TOKEN: ${RAY_AUTH_TOKEN:?export a random token first}
    HF_TOKEN: # Passed on if it is set. Add your rewarders' secrets in the same way.
  volumes: ["shared:/shared"]

services:
  head:
    <<: *node
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    # With no cores to offer, the head keeps to the drivers.
    command: ray start --block --head --port=6379 --dashboard-host=0.0.0.0 --num-cpus=0 --metrics-export-port=8080
    ports: ["127.0.0.1:8265:8265", "127.0.0.1:8080:8080"] # The Jobs API, and the metrics.
    healthcheck:
      test: ray status --address=127.0.0.1:6379
      interval: 10s
      timeout: 20s
      retries: 12

  worker:
    <<: *node
    command: ray start --block --address=head:6379
    depends_on:
      head: {condition: service_healthy}
    pull_policy: never # The head's build makes the image.
    deploy: {replicas: 2}

volumes:
  shared:
