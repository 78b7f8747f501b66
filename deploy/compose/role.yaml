# Laid over compose.yaml by rollout.sh, for an engine that only prefills or only decodes.
services:
  engine:
    command: serve ${FLAGS:-} ${IS_PREFILLER:+${PREFILL_FLAGS:-}} ${IS_DECODER:+${DECODE_FLAGS:-}}
    network_mode: host # Mooncake needs it
    ports: !reset []
    environment:
      LONGCAT_ROLE: ${ROLE:?}
      LONGCAT_NODE_ADDRESS: ${NODE_ADDRESS:?}
      LONGCAT_KV_PORT: ${KV_PORT:?}
      LONGCAT_ASCEND_KV_SECRET: ${LONGCAT_ASCEND_KV_SECRET:?}
      HCCL_IF_BASE_PORT: ${HCCL_IF_BASE_PORT:?}
    volumes:
      - /etc/hccn.conf:/etc/hccn.conf:ro
