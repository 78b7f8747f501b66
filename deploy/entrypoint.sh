#!/usr/bin/env bash
# Sets up CANN, then runs one of:
#   serve [VLLM FLAGS]    the preflight, then vLLM
#   check [FLAGS]         longcat-ascend check, on the same checkpoint
#   any other command
# docs/deployment.md lists the variables.
set -euo pipefail
trap 'exit 143' TERM # as process 1, a shell would ignore it

fail() {
    echo "longcat-ascend: $*" >&2
    exit 2
}

set_up_cann() {
    local root=${LONGCAT_ASCEND_ROOT:-/usr/local/Ascend} script jemalloc
    set +eu # the vendor's scripts read unset variables
    for script in "$root"/{ascend-toolkit,cann-*/share/info/ascendnpu-ir/bin,nnal/atb}/set_env.sh; do
        # shellcheck source=/dev/null
        [[ -f $script ]] && source "$script"
    done
    set -eu
    # The base image sets these two only for interactive shells.
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/lib
    for jemalloc in /usr/{lib/"$(uname -m)"-linux-gnu,lib64}/libjemalloc.so.2; do
        if [[ -f $jemalloc ]]; then export LD_PRELOAD=${LD_PRELOAD:-$jemalloc}; fi
    done
}

# Sets `folder`, after a download if the weights come from a hub and are not in its cache.
find_weights() {
    folder=${LONGCAT_MODEL:-}
    [[ $folder ]] || fail "set LONGCAT_MODEL to the checkpoint's folder, or to its name on a hub."
    local library
    case ${LONGCAT_SOURCE:-local} in
    local) return ;;
    huggingface) library=huggingface_hub ;;
    modelscope) library=modelscope ;;
    *) fail "LONGCAT_SOURCE is '$LONGCAT_SOURCE'. Use local, huggingface or modelscope." ;;
    esac
    folder=$(python3 -c "
import contextlib, sys
with contextlib.redirect_stdout(sys.stderr):
    from $library import snapshot_download
    folder = snapshot_download(sys.argv[1])
print(folder)" "$folder") || fail "could not get $LONGCAT_MODEL from $LONGCAT_SOURCE. With no internet, use a local folder."
}

# Points HCCL and gloo at the interface that has this node's address, and sets `leader` to the first node's address.
join_group() {
    local address=${LONGCAT_NODE_ADDRESS:-} interface tries=0
    [[ $address && ${LONGCAT_LEADER:-} ]] || fail "a group of nodes needs LONGCAT_NODE_ADDRESS and LONGCAT_LEADER."
    interface=$(python3 -c '
import psutil, sys
print(next((name for name, own in psutil.net_if_addrs().items() if sys.argv[1] in [a.address for a in own]), ""))
' "$address")
    [[ $interface ]] || fail "no interface has the address $address. Give this node's own, and use the host's network."
    export VLLM_HOST_IP=$address HCCL_IF_IP=$address
    export HCCL_SOCKET_IFNAME=$interface GLOO_SOCKET_IFNAME=$interface TP_SOCKET_IFNAME=$interface
    # In Kubernetes the leader's name appears only once its pod runs.
    until leader=$(python3 -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$LONGCAT_LEADER" 2>/dev/null); do
        ((++tries < 120)) || fail "LONGCAT_LEADER, $LONGCAT_LEADER, does not resolve."
        sleep 5
    done
}

serve() {
    local devices=${LONGCAT_DEVICES:-8} nodes=${LONGCAT_NODES:-1} rank=${LONGCAT_NODE_RANK:-0}
    [[ $devices =~ ^[1-9][0-9]*$ ]] || fail "LONGCAT_DEVICES is '$devices'. Give this node's number of devices."
    if ! [[ $nodes =~ ^[1-9][0-9]*$ && $rank =~ ^(0|[1-9][0-9]*)$ ]] || ((rank >= nodes)); then
        fail "LONGCAT_NODE_RANK is '$rank' and LONGCAT_NODES is '$nodes'. Ranks run from 0 to the node count less one."
    fi
    local tensor_parallel=$((devices < 8 ? devices : 8))
    local engines=$((devices / tensor_parallel))
    ((devices % tensor_parallel == 0)) || fail "LONGCAT_DEVICES is $devices. Above 8, use a multiple of 8."

    local flags=(--tensor-parallel-size "$tensor_parallel" --shutdown-timeout "${LONGCAT_DRAIN_SECONDS:-300}")
    flags+=(--served-model-name "${LONGCAT_MODEL_NAME:-longcat}")
    # shellcheck disable=SC2207 # none of these flags holds a space or a wildcard
    flags+=($(python3 -c 'from longcat_ascend.spec.serve_flags import SERVE_FLAGS; print(*SERVE_FLAGS)'))
    if ((rank == 0)); then
        [[ ${VLLM_API_KEY:-} =~ ^[[:graph:]]+$ ]] ||
            fail "set VLLM_API_KEY to a secret with no spaces or line breaks, such as the output of: openssl rand -hex 32"
        flags+=(--host "${LONGCAT_HOST:-0.0.0.0}" --port "${LONGCAT_PORT:-8000}")
        flags+=(--middleware longcat_ascend.serving.drain.Drain)
    else
        flags+=(--headless --data-parallel-start-rank $((rank * engines)))
    fi
    if ((nodes * engines > 1)); then
        flags+=(--enable-expert-parallel --data-parallel-size $((nodes * engines)) --data-parallel-size-local "$engines")
    fi
    if ((nodes > 1)); then
        join_group
        flags+=(--data-parallel-address "$leader" --data-parallel-rpc-port "${LONGCAT_RPC_PORT:-13389}")
    fi
    export VLLM_HOST_IP=${VLLM_HOST_IP:-127.0.0.1}
    # Ranks finish loading 129 GiB at different times, and later than the defaults allow.
    export VLLM_ENGINE_READY_TIMEOUT_S=${LONGCAT_START_SECONDS:-3600}
    export HCCL_CONNECT_TIMEOUT=${HCCL_CONNECT_TIMEOUT:-1800}

    find_weights
    if [[ ${LONGCAT_PREFLIGHT:-on} != off ]]; then
        longcat-ascend doctor "$folder" --devices "$devices" ||
            fail "the preflight failed. Follow the cures above, or set LONGCAT_PREFLIGHT=off to start regardless."
    fi
    exec vllm serve "$folder" "${flags[@]}" "$@"
}

set_up_cann # with no arguments of its own, or the vendor's scripts would read ours
case ${1:-serve} in
serve) serve "${@:2}" ;;
check)
    find_weights
    exec longcat-ascend check "$folder" "${@:2}"
    ;;
*) exec "$@" ;;
esac
