# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up
# Needs the NVIDIA Container Toolkit. Each replica sees every GPU, and claims its own share.
services:
  worker:
    # Stops with the cause if the image's torch does not suit the driver or the cards.
    entrypoint: [python, -m, mlsched.local.compose_gpu]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu, compute, utility]
