# Gives site-a an NVIDIA GPU. The host needs the NVIDIA Container Toolkit.
#   docker compose -f docker/compose.yaml -f docker/compose.gpu.yaml up --build
services:
  site-a:
    image: fedshift-cuda
    pull_policy: build
    build:
      context: ..
      dockerfile: docker/Dockerfile
      args: {TORCH: torch torchvision}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
