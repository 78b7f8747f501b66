"""Counts and modelled times of one step, whole and by part."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from longcat_ascend.bench.cost import seconds
from longcat_ascend.bench.work import LAUNCHES, OUTPUT_WAIT, Op
from longcat_ascend.spec.chips import Chip

_LAYER = re.compile(r"^model\.layers\.(\d+)")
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


@dataclass(frozen=True)
class Row:
    name: str
    count: int
    modelled_ms: float  # on the device, each op alone
    megabytes: float
    gigaflops: float


def counts(ops: Sequence[Op]) -> Counts:
    launches = [op for op in ops if op.kind in LAUNCHES]
    output_waits = sum(op.kind == "sync" and op.label == OUTPUT_WAIT for op in ops)
    return Counts(
        ops_per_step=len(launches),
        ops_per_layer=_most_in_a_layer(launches),
        collectives_per_layer=_most_in_a_layer([op for op in launches if op.kind == "collective"]),
        ngram_ops=sum(op.label.startswith(_NGRAM) for op in launches),
        host_syncs_per_step=sum(op.kind == "sync" for op in ops) - min(output_waits, 1),
        our_ops_outside_graph=sum(not op.in_graph and not op.label.startswith("vllm.") for op in launches),
        dispatches_per_step=sum(op.is_dispatched for op in ops),
    )


def _most_in_a_layer(ops: Sequence[Op]) -> int:
    return max(Counter(found[1] for op in ops if (found := _LAYER.match(op.label))).values(), default=0)


def part(op: Op) -> str:
    """The block that launched it, the same in every layer."""
    label = _LAYER.sub("layers", op.label).removeprefix("model.")
    block = re.match(r"layers\.(self_attn(\.\d)?|mlps?)|layers|[^.]+", label)
    assert block
    return (label if label.startswith("vllm.") else block[0]) + ("" if op.in_graph else " (eager)")


def rows(ops: Sequence[Op], chip: Chip, key: Callable[[Op], str]) -> list[Row]:
    """The launches, grouped; the slowest group first."""
    groups = defaultdict(list)
    for op in ops:
        if op.kind in LAUNCHES:
            groups[key(op)].append(op)
    return sorted((row(name, group, chip) for name, group in groups.items()), key=lambda row: -row.modelled_ms)


def row(name: str, launches: Sequence[Op], chip: Chip) -> Row:
    return Row(
        name,
        count=len(launches),
        modelled_ms=1e3 * sum(seconds(op, chip) for op in launches),
        megabytes=sum(op.memory_bytes + op.host_bytes for op in launches) / 1e6,
        gigaflops=sum(op.matmul_flops + op.vector_flops for op in launches) / 1e9,
    )


def blocks(ops: Sequence[Op], chip: Chip) -> list[Row]:
    """The last layer's first attention, with its indexer, and its MoE.

    Models differ in where they reduce, so collectives are left out, with the copy that vLLM makes for each.
    """
    last = max(int(found[1]) for op in ops if (found := _LAYER.match(op.label)))
    patterns = {"attention": r"self_attn(?!\.1)", "MoE": r"mlp\b"}
    kept = (op for op, then in pairwise(ops) if not (op.name == "copy_" and then.kind == "collective"))
    launches = [op for op in kept if op.kind in ("matmul", "vector")]
    return [
        row(name, [op for op in launches if re.match(rf"model\.layers\.{last}\.{pattern}", op.label)], chip)
        for name, pattern in patterns.items()
    ]
