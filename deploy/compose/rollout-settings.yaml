# What rollout.sh needs from .env, with the defaults. Compose reads the file, so it means the same in both.
services:
  settings:
    image: never-started
    environment:
      HOSTS: ${HOSTS:-}
      LAYOUT: ${LAYOUT:-replicas}
      DEVICES: ${DEVICES:-8}
      ENGINES_PER_HOST: ${ENGINES_PER_HOST:-1}
      PORT: ${PORT:-8000}
      PREFILLERS: ${PREFILLERS:-1}
      DECODERS: ${DECODERS:-1}
      KV_PORT: ${LONGCAT_KV_PORT:-36000}
      HCCL_PORT: ${HCCL_IF_BASE_PORT:-60000}
      HAS_SECRET: ${LONGCAT_ASCEND_KV_SECRET:+yes}
