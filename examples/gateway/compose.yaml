# The gateway under Docker Compose. It has been checked with `docker compose config`, but not run.
#
#   RAY_CKPT_API_KEY=... RAY_CKPT_ADMIN_KEY=... docker compose up --build
#   docker compose kill --signal HUP gateway    # reloads models.yaml

services:
  gateway:
    build:
      context: ../..
      dockerfile_inline: |
        FROM python:3.11-bookworm
        COPY . /src
        RUN pip install --no-cache-dir '/src[gateway,vllm]' && ray-ckpt setup
        RUN python -m venv /opt/sglang && /opt/sglang/bin/pip install --no-cache-dir '/src[sglang]'
        RUN ray-ckpt mark-image
    # In this image, give each SGLang model `python: /opt/sglang/bin/python`.
    command: [ray-ckpt, serve, /config/models.yaml, --host, 0.0.0.0, --port, "8000"]
    init: true
    ports: ["127.0.0.1:8000:8000"]
    environment:
      RAY_CKPT_API_KEY: ${RAY_CKPT_API_KEY:?Set a key for the clients}
      RAY_CKPT_ADMIN_KEY: ${RAY_CKPT_ADMIN_KEY:?Set a key for the administrator}
    volumes:
      - .:/config:ro # The whole folder, since a mount of one file misses an editor's saves.
      - cache:/root/.cache
    gpus: all
    # Snapshots need these two settings. Without them, vLLM and SGLang start cold and still swap.
    cap_add: [SYS_ADMIN, SYS_PTRACE, NET_ADMIN, SYS_TIME]
    security_opt: [seccomp=unconfined, apparmor=unconfined]
    devices: [/dev/net/tun] # Through it, a private network reaches the outside.
    shm_size: 16gb
    healthcheck:
      test: [CMD, curl, --fail, --silent, http://127.0.0.1:8000/health]
    stop_grace_period: 5m
    restart: unless-stopped

volumes:
  cache:
