#!/usr/bin/env bash
# Starts, updates or stops the engines on every host in .env, through Docker over SSH, and the balancer on this machine.
#   rollout.sh [up|down]
set -euo pipefail
cd "$(dirname "$0")"
this_machine=127.0.0.1

fail() {
    echo "rollout.sh: $*" >&2
    exit 2
}

# In JSON, a value stays on one line even if it was typed on several.
settings=$(docker compose -f rollout-settings.yaml config --format json)
setting() { sed -nE "s/\\\\[nrt]/ /g; s/^ *\"$1\": \" *(.*[^ ])? *\",?\$/\\1/p" <<<"$settings"; }
number() {
    [[ $(setting "$1") =~ ^[1-9][0-9]*$ ]] || fail "$1 is '$(setting "$1")'. Give a whole number above 0."
    setting "$1"
}
layout=$(setting LAYOUT)
devices=$(number DEVICES)
per_host=$(number ENGINES_PER_HOST)
port=$(number PORT)
((devices * per_host <= 16)) || fail "$per_host engines of $devices devices do not fit one host. DEVICES is for each."

read_hosts() {
    local host stray
    read -ra hosts <<<"$(setting HOSTS)"
    ((${#hosts[@]} || per_host > 1)) || fail "list the hosts' addresses as HOSTS in .env."
    ((${#hosts[@]})) || hosts=("$this_machine")
    for host in "${hosts[@]}"; do
        [[ $host =~ ^[0-9]+(\.[0-9]+){3}$ ]] || fail "HOSTS holds '$host'. Give IPv4 addresses, separated by spaces."
    done
    host=$(printf '%s\n' "${hosts[@]}" | sort | uniq -d)
    [[ -z $host ]] || fail "HOSTS holds $host twice. For two engines there, set ENGINES_PER_HOST=2."
    [[ -f .env ]] || return 0
    # Compose would skip an address on a line of its own, and all but the last HOSTS.
    stray=$(sed -nE 's/^[[:space:]]*([0-9]+(\.[0-9]+){3})[[:space:]]*$/\1/p' .env)
    for host in $stray; do
        [[ " ${hosts[*]} " == *" $host "* ]] || fail "$host in .env is not part of HOSTS. Put the whole list in quotes."
    done
    (($(grep -cE '^[^#=]*\bHOSTS *[=:]' .env) < 2)) || fail ".env sets HOSTS twice. Give one list."
}
read_hosts

# Engine N runs on host N / per_host. A host's further engines take its next devices and ports.
count=$((${#hosts[@]} * per_host)) addresses=() prefillers=0
for ((engine = 0; engine < count; engine++)); do
    addresses+=("${hosts[engine / per_host]}:$((port + engine % per_host))")
done
files=(-f compose.yaml) balancer_files=(-f balancer.yaml)
((per_host == 1)) || files+=(-f shared-host.yaml)
if [[ " ${hosts[*]} " == *" $this_machine "* ]]; then
    [[ $layout == replicas ]] || fail "LAYOUT=$layout needs HOSTS, with addresses that other containers can reach."
    balancer_files+=(-f balancer-local.yaml)
fi
case $layout in
replicas) ;;
group)
    ((per_host == 1)) || fail "a group has one engine on each host. Remove ENGINES_PER_HOST."
    files+=(-f group.yaml) addresses=("${addresses[0]}")
    ;;
disaggregated)
    prefillers=$(number PREFILLERS)
    decoders=$(number DECODERS)
    ((prefillers + decoders == count)) ||
        fail "PREFILLERS and DECODERS add up to $((prefillers + decoders)), but the hosts run $count engines."
    [[ $(setting HAS_SECRET) ]] || fail "set LONGCAT_ASCEND_KV_SECRET in .env to the output of: openssl rand -hex 32"
    files+=(-f role.yaml) balancer_files+=(-f balancer-router.yaml)
    kv_port=$(number KV_PORT)
    hccl_port=$(number HCCL_PORT)
    ;;
*) fail "LAYOUT is '$layout'. Use replicas, group or disaggregated." ;;
esac

on_engine() (
    engine=$1 place=$(($1 % per_host)) host=${hosts[$1 / per_host]}
    export PUBLISH=$host PORT=$((port + place)) NODE_ADDRESS=$host
    [[ $host == "$this_machine" ]] || export DOCKER_HOST=ssh://$host
    ((place == 0)) || export COMPOSE_PROJECT_NAME=longcat-$place
    for ((device = 0; per_host > 1 && device < devices; device++)); do
        export "DEVICE_$device=$((place * devices + device))"
    done
    case $layout in
    group)
        export NODES=$count NODE_RANK=$engine LEADER=${hosts[0]} FOLLOWER=true
        ((engine)) || FOLLOWER=false
        ;;
    disaggregated)
        export KV_PORT=$((kv_port + 100 * place)) HCCL_IF_BASE_PORT=$((hccl_port + 100 * place))
        if ((engine < prefillers)); then export ROLE=prefill IS_PREFILLER=1; else export ROLE=decode IS_DECODER=1; fi
        ;;
    esac
    echo "$host:$PORT: ${*:2}" >&2
    docker compose "${files[@]}" "${@:2}"
)
on_each_engine() { for ((next = 0; next < count; next++)); do on_engine "$next" "$@"; done; }
balancer() {
    REPLICAS=${addresses[*]:prefillers} PREFILLER_ADDRESSES=${addresses[*]:0:prefillers} \
        SCRIPT_CHECKSUM=$(cksum <../helm/files/balancer.sh) docker compose "${balancer_files[@]}" "$@"
}

case ${1:-up} in
up)
    on_each_engine build
    balancer up --detach
    if [[ $layout == group ]]; then
        on_each_engine stop # a group restarts as one; the leader goes first, and drains
        on_each_engine up --detach
        on_engine 0 up --wait
    else
        on_each_engine up --wait # one at a time, so the rest keep serving; the first failure stops the rollout
    fi
    ;;
down)
    balancer down
    on_each_engine down
    ;;
*) fail "the action is up or down." ;;
esac
