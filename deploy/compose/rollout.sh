#!/usr/bin/env bash
# Starts, updates or stops the engine on every host in .env, through Docker over SSH, and the balancer on this machine.
#   rollout.sh [up|down]
set -euo pipefail
cd "$(dirname "$0")"

fail() {
    echo "rollout.sh: $*" >&2
    exit 2
}

# Compose reads the file, so that it means the same here as there.
settings=$(docker compose config --environment)
setting() { sed -n "s/^$1=//p" <<<"$settings"; }
read -ra hosts <<<"$(setting HOSTS)"
layout=$(setting LAYOUT)
((${#hosts[@]})) || fail "list the hosts' addresses as HOSTS in .env."
for host in "${hosts[@]}"; do
    [[ $host =~ ^[0-9]+(\.[0-9]+){3}$ ]] || fail "HOSTS holds '$host'. Give IPv4 addresses, separated by spaces."
done
case ${layout:=replicas} in
replicas) files=(-f compose.yaml) replicas=${hosts[*]} ;;
group) files=(-f compose.yaml -f group.yaml) replicas=${hosts[0]} ;;
*) fail "LAYOUT is '$layout'. Use replicas or group." ;;
esac

on_host() {
    local rank=$1 follower=true
    ((rank)) || follower=false
    echo "${hosts[rank]}: ${*:2}" >&2
    DOCKER_HOST=ssh://${hosts[rank]} PUBLISH=${hosts[rank]} NODE_ADDRESS=${hosts[rank]} NODE_RANK=$rank \
        NODES=${#hosts[@]} LEADER=${hosts[0]} FOLLOWER=$follower docker compose "${files[@]}" "${@:2}"
}
on_each_host() { for rank in "${!hosts[@]}"; do on_host "$rank" "$@"; done; }
balancer() { REPLICAS=$replicas docker compose -f balancer.yaml "$@"; }

case ${1:-up} in
up)
    on_each_host build
    balancer up --detach
    if [[ $layout == group ]]; then
        on_each_host stop # a group restarts as one; the leader goes first, and drains
        on_each_host up --detach
        on_host 0 up --wait
    else
        on_each_host up --wait # one at a time, so the rest keep serving; the first failure stops the rollout
    fi
    ;;
down)
    balancer down
    on_each_host down
    ;;
*) fail "the action is up or down." ;;
esac
