"""What deploy/entrypoint.sh runs: it turns a container's variables into `plan`'s command, and becomes that command."""

import importlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.weight_format import WeightFormat
from longcat_ascend.cli import COULD_NOT_RUN
from longcat_ascend.doctor import npu_smi
from longcat_ascend.errors import UserError
from longcat_ascend.spec.chips import CHIPS
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.flags import given_settings
from longcat_ascend.spec.kernel_options import table_choices
from longcat_ascend.spec.launch import (
    RPC_PORT,
    SERVED_NAME,
    START_SECONDS,
    Node,
    engine_parser,
    network_variables,
    serve_command,
    serving_engine,
    split_flags,
    timeout_variables,
)
from longcat_ascend.spec.memory import MemoryBudget
from longcat_ascend.spec.plan import settled

_HUBS = {"local": None, "huggingface": "huggingface_hub", "modelscope": "modelscope"}
_ROLES = {"both": None, "prefill": "kv_producer", "decode": "kv_consumer"}
_KV_PORT = 36000  # Ascend's transport takes 1,000 ports for each device, from 20000 up
_DRAFT_FLAGS = "--spec|-sc"
# vLLM's flags that change what fits. Beside one that `plan` cannot read, its arithmetic would be wrong.
_MEMORY_FLAGS = f"{_DRAFT_FLAGS}|--max-model-len|--kv-cache-memory|--num-gpu-blocks|--config|--dtype[ =]float"


def serve(flags: list[str]) -> list[str]:
    devices, node, role = _number("DEVICES", 8), _node(), _choice("ROLE", _ROLES)
    if devices > 8 and devices % 8:
        raise UserError(f"LONGCAT_DEVICES is {devices}. Above 8, use a multiple of 8.")
    listening, (known, rest) = _listening_flags(node), _split(flags)
    if node.count > 1 or role:
        _use_the_nodes_address()
    _unless_set(VLLM_HOST_IP="127.0.0.1", **timeout_variables(_number("START_SECONDS", START_SECONDS)))

    folder = _checkpoint_folder()
    engine = _engine(folder, known, devices, node, unread=_find(rest, _MEMORY_FLAGS))
    if role:
        engine = replace(engine, kv_role=role, kv_port=_number("KV_PORT", _KV_PORT))
    if _choice("PREFLIGHT", {"on": True, "off": False}):
        _preflight(folder, known, devices, engine)
    return [*serve_command(folder, engine, node, _text("MODEL_NAME", SERVED_NAME)), *listening, *rest]


def check(flags: list[str]) -> list[str]:
    return ["longcat-ascend", "check", _checkpoint_folder(), *flags]


def _split(flags: list[str]) -> tuple[list[str], list[str]]:
    """The engine as `plan` would be told of it, and the flags that only vLLM reads."""
    flags = [word.lstrip("\r\n") for word in flags if not word.isspace()]  # Compose keeps the break after a backslash
    if joined := [word for word in flags if re.match(r"-[^=]*\s", word)]:
        raise UserError(f"{joined[0]!r} is several words. Use plain spaces in FLAGS, or one item for each in Helm.")
    known, rest = split_flags(flags)
    if host_cache := _number("HOST_CACHE_GIB", 0, least=0):
        known = ["--kv-offloading-size", str(host_cache), *known]
    return [*known, "--no-mtp"] if _find(rest, _DRAFT_FLAGS) else known, rest  # the user's own drafts come last


def _find(flags: list[str], prefixes: str) -> str | None:
    found = re.search(rf"(?<!\S)({prefixes})\S*", " ".join(flags).replace("_", "-"))
    return found[0] if found else None


def _engine(folder: str, flags: list[str], devices: int, node: Node, unread: str | None) -> EngineSpec:
    config, stored = LongcatConfig.read(folder), WeightFormat.of_folder(Path(folder))
    arguments, tables = engine_parser().parse_args(flags), table_choices()[0]
    engine = serving_engine(arguments, config, devices * node.count, stored, node.count, ngram_tables=tables)
    if engine.weight_format != stored:
        raise UserError(f"{folder} is not W8A8. Run `longcat-ascend quantize` and serve its output.")
    os.environ.update(engine.environment())
    if unread or not (device_bytes := _device_bytes()):
        cause = f"`plan` cannot read your {unread}" if unread else "npu-smi does not give a known chip's memory"
        print(
            f"longcat-ascend: the layout is not fitted to the devices, because {cause}. "
            "If the context is too short, give the flags that `longcat-ascend plan` prints.",
            file=sys.stderr,
        )
        return engine
    return settled(MemoryBudget(config, engine, device_bytes), given_settings(arguments)).engine


def _preflight(folder: str, flags: list[str], devices: int, engine: EngineSpec) -> None:
    layout, _ = split_flags(["-dp", "1", *engine.vllm_flags()])  # what was chosen for the user, too
    if subprocess.call(["longcat-ascend", "doctor", folder, "--devices", str(devices), *flags, *layout]):
        raise UserError("The preflight failed. Follow the fixes above, or set LONGCAT_PREFLIGHT=off to start anyway.")


def _device_bytes() -> int | None:
    """What `plan` assumes for this host's chip. A chip's row in npu-smi ends with its memory's `used / total` MiB."""
    totals = {int(total) << 20 for total in re.findall(r"/ *(\d+) *\| *$", npu_smi.read(), re.MULTILINE)}
    return next((chip.usable_bytes for chip in CHIPS.values() if chip.memory_bytes in totals), None)


def _listening_flags(node: Node) -> list[str]:
    flags = ["--shutdown-timeout", str(_number("DRAIN_SECONDS", 300, least=0))]
    if node.rank:
        return flags
    if not re.fullmatch(r"[!-~]+", os.environ.get("VLLM_API_KEY", "")):
        raise UserError("Set VLLM_API_KEY to a secret with no spaces or line breaks, from: openssl rand -hex 32")
    flags += ["--host", _text("HOST", "0.0.0.0"), "--port", str(_number("PORT", 8000))]
    return [*flags, "--middleware", "longcat_ascend.serving.drain.Drain"]


def _node() -> Node:
    count, rank = _number("NODES", 1), _number("NODE_RANK", 0, least=0)
    if rank >= count:
        raise UserError(f"LONGCAT_NODE_RANK is {rank}, but LONGCAT_NODES is {count}. Give 0 to {count - 1}.")
    return Node(count, rank, _leader_address(), _number("RPC_PORT", RPC_PORT)) if count > 1 else Node()


def _leader_address() -> str:
    name = _text("LEADER")
    for _ in range(120):  # in Kubernetes the leader's name appears only once its pod runs
        try:
            return socket.gethostbyname(name)
        except socket.gaierror:
            time.sleep(5)
    raise UserError(f"LONGCAT_LEADER, {name}, does not resolve. Give the first node's address.")


def _use_the_nodes_address() -> None:
    address = _text("NODE_ADDRESS")
    owners = [name for name, own in psutil.net_if_addrs().items() if address in [entry.address for entry in own]]
    if not owners:
        raise UserError(f"No interface has LONGCAT_NODE_ADDRESS, {address}. Give this node's, on the host's network.")
    _unless_set(**network_variables(address, owners[0]))


def _unless_set(**defaults: str) -> None:
    os.environ.update({name: value for name, value in defaults.items() if not os.environ.get(name)})


def _checkpoint_folder() -> str:
    """After a download, if the weights come from a hub and are not in its cache."""
    model, library = _text("MODEL"), _choice("SOURCE", _HUBS)
    try:
        return str(importlib.import_module(library).snapshot_download(model)) if library else model
    except Exception as error:  # each hub has errors of its own
        raise UserError(f"Could not download {model} ({error}). With no internet, use a local folder.") from error


def _text(setting: str, default: str = "") -> str:
    if value := os.environ.get(f"LONGCAT_{setting}", "").strip() or default:
        return value
    raise UserError(f"Set LONGCAT_{setting}. docs/deployment.md explains it.")


def _number(setting: str, default: int, least: int = 1) -> int:
    value = _text(setting, str(default))
    if not value.isdecimal() or int(value) < least:
        raise UserError(f"LONGCAT_{setting} is {value!r}. Give a whole number, {least} or more.")
    return int(value)


def _choice(setting: str, meanings: dict[str, Any]) -> Any:
    """The first is the default."""
    value = _text(setting, next(iter(meanings)))
    if value.lower() not in meanings:
        raise UserError(f"LONGCAT_{setting} is {value!r}. Use one of: {', '.join(meanings)}.")
    return meanings[value.lower()]


def main(action: str, *flags: str) -> int:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # process 1 would ignore it
    try:
        command = {"serve": serve, "check": check}[action](list(flags))
        os.execvp(command[0], command)
    except (UserError, OSError) as error:
        print(f"longcat-ascend: {error}", file=sys.stderr)
        return COULD_NOT_RUN


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
