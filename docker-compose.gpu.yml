# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# Needs the NVIDIA Container Toolkit. Each replica sees every GPU, and claims its own share.
services:
  worker:
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, compute, utility]
