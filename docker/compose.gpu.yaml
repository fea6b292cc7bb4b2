# Turns compose.yaml into a head and one worker that has all of the machine's GPUs:
#   docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build --detach
# The head changes its image too, because Ray demands the same release of Python on every node.
services:
  head:
    image: parley:cuda
    build: {target: cuda}

  worker:
    image: parley:cuda
    shm_size: 16gb
    deploy:
      replicas: 1
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
