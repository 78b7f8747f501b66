# The balancer, which rollout.sh starts on the machine that it runs on.
name: longcat-balancer
services:
  balancer:
    image: ${BALANCER_IMAGE:-nginx:1.28}
    entrypoint: [sh, /balancer.sh]
    environment:
      LONGCAT_REPLICAS: ${REPLICAS:?}
      LONGCAT_PORT: ${PORT:-8000}
      SCRIPT_CHECKSUM: ${SCRIPT_CHECKSUM:-} # so that an update of the script restarts it
    ports:
      - ${PUBLISH:-127.0.0.1}:${BALANCER_PORT:-8080}:8080
    volumes:
      - ../helm/files/balancer.sh:/balancer.sh:ro
    user: "101"
    cap_drop: [ALL]
    restart: unless-stopped
    stop_signal: SIGQUIT
    stop_grace_period: 330s
