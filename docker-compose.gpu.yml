# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --build
services:
  calibserve:
    build:
      args:
        TORCH: cu130
    environment:
      CALIBSERVE_DEVICE: cuda  # Fail, rather than fall back to the CPU, if the GPU is not passed through.
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
