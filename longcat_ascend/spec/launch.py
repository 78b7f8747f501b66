"""From devices and flags to a `vllm serve` command. `plan` prints it, and the image's entrypoint runs it."""

import argparse
import itertools
import re
from dataclasses import dataclass, replace
from typing import Any

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.weight_format import BFLOAT16, WeightFormat
from longcat_ascend.errors import UserError
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.flags import add_engine_flags, engine_from_flags, given_settings
from longcat_ascend.spec.limits import fill_devices

SERVED_NAME = "longcat"
RPC_PORT = 13389
START_SECONDS = 3600
# Wider tensor parallel would repeat the same KV cache on more devices, and on A2 it would leave the node.
_WIDEST_BY_DEFAULT = 8


@dataclass(frozen=True)
class Node:
    """One of the `count` hosts of an engine. Node 0 is the leader, which serves HTTP."""

    count: int = 1
    rank: int = 0
    leader: str = "LEADER_ADDRESS"
    rpc_port: int = RPC_PORT


def engine_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_engine_flags(parser)
    return parser


def split_flags(words: list[str]) -> tuple[list[str], list[str]]:
    """The flags that `plan` reads, and the rest. Those include vLLM's other ways to write a value, such as `auto`."""
    starts = [index for index, word in enumerate(words) if index == 0 or re.match(r"--?[a-zA-Z]", word)]
    known, rest = [], []
    for start, end in itertools.pairwise([*starts, len(words)]):
        name, equals, value = words[start].partition("=")
        flag = [name.replace("_", "-") + equals + value, *words[start + 1 : end]]
        if _is_read(flag):
            known += flag
        else:
            rest += words[start:end]
    return known, rest


def _is_read(flag: list[str]) -> bool:
    try:
        arguments, unread = engine_parser().parse_known_args(flag)
    except argparse.ArgumentError:
        return False
    return not unread and arguments.max_model_len != -1  # vLLM's word for the longest that fits


def serving_engine(
    arguments: argparse.Namespace,
    config: LongcatConfig,
    devices: int,
    stored_format: WeightFormat = BFLOAT16,
    nodes: int = 1,
    **defaults: Any,
) -> EngineSpec:
    """The flags, over a server's defaults: MTP, and `spread`'s layout. `devices` is the total of all nodes."""
    engine = engine_from_flags(arguments, config, devices, stored_format, draft_tokens=config.mtp_steps, **defaults)
    return spread(config, engine, given_settings(arguments), devices, nodes)


def spread(
    config: LongcatConfig, engine: EngineSpec, given: dict[str, Any], devices: int, nodes: int = 1
) -> EngineSpec:
    """Tensor parallel up to 8 devices and within a node; further devices become data-parallel ranks.

    The sizes in `given`, the user's own settings, are kept.
    """
    width, widest = given.get("tensor_parallel_size"), min(devices // nodes, _WIDEST_BY_DEFAULT)
    engine = replace(engine, data_parallel_size=given.get("data_parallel_size", 1))
    if "data_parallel_size" in given or devices <= widest:
        return fill_devices(config, engine, devices, width)
    is_chosen = width or engine.decode_context_parallel_size > 1
    width = fill_devices(config, engine, devices if is_chosen else widest, width).tensor_parallel_size
    count = 1 << (devices // width).bit_length() - 1  # the model's sizes divide only by powers of two
    if count > 1:
        engine = replace(engine, data_parallel_size=count, enable_expert_parallel=True)
    return fill_devices(config, engine, devices, width)


def serve_command(checkpoint: str, engine: EngineSpec, node: Node | None = None, name: str = SERVED_NAME) -> list[str]:
    """For one node. `engine.environment()` goes with it."""
    placing = _node_flags(engine, node) if node and node.count > 1 else []
    affinity = ["--middleware", "longcat_ascend.serving.affinity.KeepRank"] if engine.data_parallel_size > 1 else []
    layout = [*engine.vllm_flags(), *placing, *affinity]
    return ["vllm", "serve", checkpoint, *layout, "--served-model-name", name]


def network_variables(address: str, interface: str) -> dict[str, str]:
    """They point vLLM, HCCL and gloo at the interface that other nodes reach."""
    interfaces = dict.fromkeys(("HCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME"), interface)
    return {"VLLM_HOST_IP": address, "HCCL_IF_IP": address} | interfaces


def timeout_variables(start_seconds: int = START_SECONDS) -> dict[str, str]:
    """Ranks finish loading 129 GiB at different times, and later than the defaults allow."""
    return {"VLLM_ENGINE_READY_TIMEOUT_S": str(start_seconds), "HCCL_CONNECT_TIMEOUT": "1800"}


def _node_flags(engine: EngineSpec, node: Node) -> list[str]:
    width, (own_ranks, left_over) = engine.tensor_parallel_size, divmod(engine.ranks, node.count)
    if left_over or max(own_ranks, width) % min(own_ranks, width):
        raise UserError(
            f"Tensor parallel {width} and data parallel {engine.data_parallel_size} do not divide evenly among "
            f"{node.count} nodes. Change one of them, or the number of nodes."
        )
    flags: dict[str, object] = {}
    if width > own_ranks:  # one data-parallel rank spans several nodes
        if engine.kv_offloading_size:
            raise UserError(
                f"A host cache cannot serve tensor parallel {width}, which spans nodes. "
                f"Use --tensor-parallel-size {own_ranks}, or drop --kv-offloading-size."
            )
        flags |= {"nnodes": node.count, "node-rank": node.rank, "master-addr": node.leader}
        flags |= {"master-port": node.rpc_port + 1}
    else:
        flags |= {"data-parallel-size-local": own_ranks // width}
        flags |= {"data-parallel-start-rank": node.rank * own_ranks // width} if node.rank else {}
    if engine.data_parallel_size > 1:
        flags |= {"data-parallel-address": node.leader, "data-parallel-rpc-port": node.rpc_port}
    words = [word for flag, value in flags.items() for word in (f"--{flag}", str(value))]
    return ["--headless", *words] if node.rank else words
