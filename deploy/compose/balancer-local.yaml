# Laid over balancer.yaml by rollout.sh, when the replicas listen on this machine's loopback.
services:
  balancer:
    network_mode: host
    ports: !reset []
    environment:
      LONGCAT_LISTEN: ${PUBLISH:-127.0.0.1}:${BALANCER_PORT:-8080}
