# Laid over balancer.yaml by rollout.sh, when prefill and decode are apart.
services:
  balancer:
    image: longcat-router:0.2.0
    build:
      context: ..
      dockerfile: router.Dockerfile
      args:
        NGINX_IMAGE: ${BALANCER_IMAGE:-nginx:1.28}
    environment:
      LONGCAT_PREFILLERS: ${PREFILLER_ADDRESSES:?}
