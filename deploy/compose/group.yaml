# Laid over compose.yaml by rollout.sh, for one engine across several hosts.
services:
  engine:
    network_mode: host # HCCL needs it
    ports: !reset []
    environment:
      LONGCAT_NODES: ${NODES:?}
      LONGCAT_NODE_RANK: ${NODE_RANK:?}
      LONGCAT_NODE_ADDRESS: ${NODE_ADDRESS:?}
      LONGCAT_LEADER: ${LEADER:?}
    volumes:
      - /etc/hccn.conf:/etc/hccn.conf:ro
    healthcheck:
      disable: ${FOLLOWER:?} # only the leader serves HTTP
