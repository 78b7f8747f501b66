# One host. Settings come from .env: see settings.example.
name: longcat
services:
  engine:
    extends:
      file: devices.yaml
      service: devices-${DEVICES:-8}
    image: ${IMAGE:-longcat-ascend:0.2.0}
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
      args:
        - BASE_IMAGE
    command: serve ${FLAGS:-}
    env_file: # so that any variable there, such as HCCL_* or LONGCAT_ASCEND_*, reaches the engine
      - {path: .env, required: false}
    environment:
      VLLM_API_KEY: ${VLLM_API_KEY:?set it in .env, for example to the output of openssl rand -hex 32}
      LONGCAT_SOURCE: ${SOURCE:-local}
      LONGCAT_MODEL: ${MODEL:-/weights}
      LONGCAT_DEVICES: ${DEVICES:-8}
      LONGCAT_PORT: ${PORT:-8000}
      LONGCAT_HOST_CACHE_GIB: ${HOST_CACHE_GIB:-0}
      HOSTS: "" # or adding a host would restart every engine
      HF_HUB_CACHE: /weights
      MODELSCOPE_CACHE: /weights
      # These are passed on from your shell too.
      HF_TOKEN:
      HF_ENDPOINT:
      HF_HUB_OFFLINE:
      LONGCAT_MODEL_NAME:
      LONGCAT_PREFLIGHT:
      LONGCAT_ASCEND_NGRAM_TABLES:
      HCCL_BUFFSIZE:
    ports:
      - ${PUBLISH:-127.0.0.1}:${PORT:-8000}:${PORT:-8000}
    volumes:
      - type: bind
        source: ${WEIGHTS:?set it in .env to the folder that holds the checkpoint}
        target: /weights
        bind: {create_host_path: false}
      - device-logs:/root/ascend/log
      - cache:/root/.cache # compiled kernels, and the self-test's note of a trial that crashed
    shm_size: ${SHARED_MEMORY:-16gb}
    ulimits:
      memlock: -1 # the driver pins the host memory that a device reads
    init: true
    restart: unless-stopped
    stop_grace_period: 330s # the entrypoint drains for 300
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - import sys, urllib.request; urllib.request.urlopen(sys.argv[1])
        - http://127.0.0.1:${PORT:-8000}/health
      start_period: 1h
      interval: 15s
      timeout: 10s
volumes:
  device-logs:
  cache:
