"""Counts and modelled times of traced steps, whole and by part."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from longcat_ascend.bench.tracing import layer_of
from longcat_ascend.bench.work import OUTPUT_WAIT, Op
from longcat_ascend.bench.workloads import TracedStep

_NGRAM = ("model.embedding", "history")  # the token windows, the hash, the tables and their projection


@dataclass(frozen=True)
class Counts:
    """Launches include collectives, and the copies and casts that an op makes for itself."""

    ops_per_step: int
    ops_per_layer: int
    collectives_per_layer: int
    ngram_ops: int
    host_syncs_per_step: int  # besides vLLM's one wait for the output
    our_ops_outside_graph: int
    dispatches_per_step: int  # ours and vLLM's, each graph's replay included


@dataclass
class Row:
    name: str
    count: float = 0
    modelled_ms: float = 0  # on the device, each op alone
    megabytes: float = 0
    gigaflops: float = 0


def counts(ops: Sequence[Op]) -> Counts:
    launches = [op for op in ops if op.work]
    output_waits = sum(op.kind == "sync" and op.label == OUTPUT_WAIT for op in ops)
    return Counts(
        ops_per_step=len(launches),
        ops_per_layer=_most_in_a_layer(launches),
        collectives_per_layer=_most_in_a_layer([op for op in launches if op.is_collective]),
        ngram_ops=sum(op.label.startswith(_NGRAM) for op in launches),
        host_syncs_per_step=sum(op.kind == "sync" for op in ops) - min(output_waits, 1),
        our_ops_outside_graph=sum(not op.in_graph and not op.label.startswith("vllm.") for op in launches),
        dispatches_per_step=sum(op.host_seconds > 0 and op.kind != "python" for op in ops),
    )


def _most_in_a_layer(ops: Sequence[Op]) -> int:
    return max(Counter(layer for op in ops if (layer := layer_of(op.label)) is not None).values(), default=0)


def part(op: Op) -> str:
    """The block that launched it, the same in every layer."""
    label = re.sub(r"^model\.(layers)\.\d+|^model\.", r"\1", op.label)
    block = re.match(r"vllm\..*|layers\.(self_attn|mlps?)|[^.]+", label)
    assert block
    return block[0] + ("" if op.in_graph else " (eager)")


def kind(op: Op) -> str:
    """In a few classes."""
    assert op.work
    if op.is_collective:
        return "collectives"
    if not op.work.uses_cube_cores:
        return "vector ops"
    return {"grouped matmul": "experts"}.get(op.work.kind, "matmuls" if "matmul" in op.work.kind else op.work.kind)


def rows(steps: Sequence[TracedStep], key: Callable[[Op], str]) -> list[Row]:
    """The launches of all the steps, grouped; the slowest group first."""
    groups: dict[str, Row] = {}
    for step in steps:
        for op in step.ops:
            if op.work and (name := key(op)):
                row = groups.setdefault(name, Row(name))
                row.count += step.repeats
                row.modelled_ms += step.repeats * op.seconds * 1e3
                row.megabytes += step.repeats * (op.work.memory_bytes + op.work.host_bytes) / 1e6
                row.gigaflops += step.repeats * (op.work.matmul_flops + op.work.vector_flops) / 1e9
    return sorted(groups.values(), key=lambda row: -row.modelled_ms)


def blocks(ops: Sequence[Op]) -> list[Row]:
    """The last layer's first attention, with its indexer, and its MoE.

    Models differ in where they reduce, so collectives are left out, with the copy that vLLM makes for each.
    """
    layer = rf"model\.layers\.{max(layer_of(op.label) or 0 for op in ops)}\."

    def block(op: Op) -> str:
        patterns = {"attention": r"self_attn(?!\.1)", "MoE": r"mlp\b"}
        return next((name for name, pattern in patterns.items() if re.match(layer + pattern, op.label)), "")

    kept = [op for op, then in pairwise(ops) if not (op.is_collective or (op.name == "copy_" and then.is_collective))]
    return sorted(rows([TracedStep(kept)], block), key=lambda row: row.name)
