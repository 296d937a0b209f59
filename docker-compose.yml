# `docker compose up` needs no edits. docs/cluster/compose.md says how to submit to this cluster.
name: mlsched

x-image: &image
  build:
    context: .
    args: [TORCH_INDEX]
  init: true

x-role: &role
  <<: *image
  user: "1000:1000"
  restart: unless-stopped
  security_opt: ["no-new-privileges:true"]
  cap_drop: [ALL]
  environment:
    MLSCHED_URL: redis://redis:6379/0
    MLSCHED_PASSWORD_FILE: /secrets/redis-password
    MLSCHED_HOME: /var/lib/mlsched
  depends_on:
    redis:
      condition: service_healthy

# A daemon touches this file every few seconds, through Redis and Celery.
x-alive: &alive
  test: ["CMD-SHELL", "find /tmp/alive -newermt '-30 seconds' | grep -q ."]
  interval: 5s
  timeout: 3s
  retries: 3
  start_period: 30s

services:
  # Runs once and exits. It alone is root, since Docker makes new volumes as root.
  setup:
    <<: *image
    user: "0:0"
    network_mode: none
    cap_drop: [ALL]
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    command:
      [python, -m, mlsched.local.compose_setup, --owner, "1000", --secrets, /secrets,
       --joining, /joining, --outputs, /outputs, --data, /data]
    volumes:
      - secrets:/secrets
      - joining:/joining
      - redis:/data
      - ./outputs:/outputs

  redis:
    <<: *image
    user: "1000:1000"
    restart: unless-stopped
    security_opt: ["no-new-privileges:true"]
    cap_drop: [ALL]
    command:
      [python, -m, mlsched.local.compose_redis, /data,
       redis-server, /secrets/redis.conf, --bind, 0.0.0.0, --port, "6379"]
    ports: ["127.0.0.1:${MLSCHED_REDIS_PORT:-6380}:6379"]
    volumes:
      - secrets:/secrets:ro
      - redis:/data
    depends_on:
      setup:
        condition: service_completed_successfully
    healthcheck:
      test:
        - CMD-SHELL
        - REDISCLI_AUTH=$$(cat /secrets/redis-password) redis-cli -p 6379 ping | grep -q PONG
      interval: 2s
      timeout: 3s
      retries: 30

  scheduler:
    <<: *role
    # Containers have neither the submitter's folder nor their PATH.
    command:
      [mlsched, scheduler, --set, snapshot=true, --set, node_env=true, --health-file, /tmp/alive]
    volumes:
      - secrets:/secrets:ro
    healthcheck: *alive

  # Scale with `--scale worker=N`. Replicas divide the machine's cores and GPUs between them.
  worker:
    <<: *role
    command:
      [mlsched, node, --name, worker, --replica, --set, storage=/outputs, --health-file, /tmp/alive]
    # Its jobs can read its files, so it has none with the admin's password.
    environment:
      MLSCHED_URL: redis://join@redis:6379/0
      MLSCHED_PASSWORD_FILE: /joining/password
      MLSCHED_HOME: /var/lib/mlsched
    shm_size: 8gb
    volumes:
      - joining:/joining:ro
      - nodes:/var/lib/mlsched
      - ./outputs:/outputs
    healthcheck: *alive

  flower:
    <<: *role
    command:
      [mlsched, flower, --host, 0.0.0.0, --port, "5555", --password-file, /secrets/flower-password]
    ports: ["127.0.0.1:${MLSCHED_FLOWER_PORT:-5555}:5555"]
    volumes:
      - secrets:/secrets:ro
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen('http://127.0.0.1:5555/healthcheck', timeout=2)
      interval: 5s
      timeout: 5s
      retries: 3
      start_period: 30s

  # Log in with the name `default` and Redis's password, or as a user that you have added.
  web:
    <<: *role
    # Its port is published on the host's loopback only.
    command: [mlsched, web, --host, 0.0.0.0, --port, "8470", --no-tls]
    ports: ["127.0.0.1:${MLSCHED_WEB_PORT:-8470}:8470"]
    volumes:
      - secrets:/secrets:ro
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import urllib.request as r; r.urlopen('http://127.0.0.1:8470/', timeout=2)
      interval: 5s
      timeout: 5s
      retries: 3
      start_period: 30s

volumes:
  secrets:
  joining:
  redis:
  nodes:
