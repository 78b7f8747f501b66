#!/usr/bin/env bash
# Sets up CANN, then runs one of:
#   serve [FLAGS]    the preflight, then vLLM
#   check [FLAGS]    longcat-ascend check, on the same checkpoint
#   any other command
# docs/deployment.md lists the variables.
trap 'exit 143' TERM # as process 1, a shell would ignore it

set_up_cann() {
    local script
    for script in "${LONGCAT_ASCEND_ROOT:-/usr/local/Ascend}"/{ascend-toolkit,cann-*/share/info/ascendnpu-ir/bin,nnal/atb}/set_env.sh; do
        # shellcheck source=/dev/null
        [[ -f $script ]] && source "$script"
    done
    # The base image adds this only for interactive shells.
    export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}/usr/local/lib
}

set_up_cann # with no arguments of its own, or the vendor's scripts would read ours
case ${1:-serve} in
serve | check) exec python3 -P -m longcat_ascend.cli.entrypoint "${1:-serve}" "${@:2}" ;;
*) exec "$@" ;;
esac
