"""What each traced launch has to compute and move. Ours and the baselines' all pass through here."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.emulator.trace import Event, Operand

OUTPUT_WAIT = "vllm.output"  # the label of vLLM's one wait for a step's tokens
LAUNCHES = ("matmul", "vector", "collective")

_MATMULS = {  # the names of the two operands
    "mm": ("self", "mat2"),
    "bmm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "npu_quant_matmul": ("x1", "x2"),
    "npu_transpose_batchmatmul": ("input", "weight"),
}
_GATHERS = {"index", "index_select", "gather", "embedding"}
_SCATTERS = ("scatter", "index_put", "index_copy", "index_add", "index_fill")
_CACHES = {"kv_cache", "kr_cache", "k_cache", "ckv_cache"}
_PROMOTING = {"add", "sub", "mul", "div", "addcmul", "remainder", "maximum", "minimum", "where"}
_PROMOTING |= {"eq", "ne", "lt", "le", "gt", "ge"}
_SOFTMAX_FLOPS = 4  # for each score: maximum, exponent, sum, scale
_INDEX_FLOPS = 3  # for each head's score: ReLU, weight, sum


@dataclass(frozen=True)
class Routing:
    """Each token picks `picks` of `choices` at random. The first `experts` of those are real."""

    picks: int
    choices: int
    experts: int

    @classmethod
    def of(cls, config: LongcatConfig) -> "Routing":
        return cls(config.moe_topk, config.n_routed_experts + config.zero_expert_num, config.n_routed_experts)


@dataclass(frozen=True)
class Op:
    kind: str  # one of LAUNCHES, or replay, record, wait or sync
    name: str = ""
    label: str = ""
    stream: int = 0
    in_graph: bool = False
    implicit: bool = False  # a copy or cast that another op launches for itself
    matmul_flops: float = 0
    dtype: torch.dtype = torch.bfloat16  # of the matmul
    vector_flops: float = 0
    memory_bytes: float = 0
    host_bytes: float = 0  # over PCIe
    message_bytes: float = 0
    group_size: int = 1
    queries: int = 0  # of sparse attention and the indexer
    keys: float = 0  # the mean that a query reads
    event: int = 0

    @property
    def is_dispatched(self) -> bool:
        """Whether the host spends a call on it in each step."""
        return self.kind in (*LAUNCHES, "replay") and not (self.in_graph or self.implicit)


def ops_of(events: Iterable[Event], routing: Routing) -> list[Op]:
    return [op for event in events for op in _ops(event, routing)]


def _ops(event: Event, routing: Routing) -> Iterator[Op]:
    name = event.name.rpartition("::")[2]
    op = Op(event.kind, name, event.label[-1] if event.label else "vllm.graph", event.stream, event.in_graph)
    if event.kind == "collective":
        size, group = event.scalars["bytes"], event.scalars["group_size"]
        yield dataclasses.replace(op, message_bytes=size, group_size=group, memory_bytes=2 * size)
    elif event.kind != "kernel":
        yield dataclasses.replace(op, event=event.scalars.get("event", 0))
    else:
        op = dataclasses.replace(op, kind="vector")
        for what, size in _implicit(event, name):
            yield dataclasses.replace(op, name=f"{what} for {name}", implicit=True, memory_bytes=size)
        work = _work(event, name, routing)
        yield dataclasses.replace(op, kind="matmul" if "matmul_flops" in work else "vector", **work)


def _implicit(event: Event, name: str) -> Iterator[tuple[str, int]]:
    """torch_npu's kernels take dense operands of one dtype, so their wrappers copy or cast the others first."""
    if event.name.startswith(("triton::", "copy::")) or name == "copy_":
        return
    in_place = {*_CACHES, *(operand.name for operand in event.outputs if _is_scatter(name))}
    if name in _MATMULS:
        in_place.add(_MATMULS[name][1])  # a weight is strided only by a transpose, which a matmul reads as it is
    if name in _GATHERS:
        in_place.add("self")
    for operand in (*event.inputs, *event.outputs):
        if not operand.contiguous and operand.name not in in_place:
            yield "copy", 2 * _bytes([operand])
    if name.rstrip("_") in _PROMOTING:
        values = [operand for operand in event.inputs if operand.shape and operand.name != "condition"]
        common = torch.bool
        for operand in values:
            common = torch.promote_types(common, operand.dtype)
        for operand in values:
            if operand.dtype != common:
                yield "cast", _bytes([operand]) + math.prod(operand.shape) * common.itemsize


def _work(event: Event, name: str, routing: Routing) -> dict:
    given = {operand.name: operand for operand in event.inputs}
    if event.name.startswith("copy::"):
        return {"host_bytes": _bytes(event.outputs)}
    if event.name.startswith("triton::"):
        return _triton(event, name)
    if name in _MATMULS:
        left, right = (given[key] for key in _MATMULS[name])
        return _matmul(event, 2 * math.prod(event.outputs[0].shape) * left.shape[-1], right.dtype)
    if "grouped_matmul" in name:
        return _grouped_matmul(event, given, routing)
    if "mla_prolog" in name:
        return _prolog(event, given)
    if "lightning_indexer" in name:
        return _indexer(event, given)
    if "attention" in name:
        return _attention(event, given)
    if name in _GATHERS:
        return {"memory_bytes": _bytes(event.inputs[1:]) + 2 * _bytes(event.outputs)}
    if _is_scatter(name):
        return {"memory_bytes": 2 * _bytes(event.inputs[1:])}
    if name == "npu_kv_rmsnorm_rope_cache":
        return {"memory_bytes": _traffic(event, _CACHES) + _bytes([given["kv"]])}
    if name in ("copy_", "fill_", "zero_"):
        return {
            "memory_bytes": _bytes(operand for operand in event.inputs if operand.name != "self")
            + _bytes(event.outputs)
        }
    return {"memory_bytes": _traffic(event), "vector_flops": sum(math.prod(o.shape) for o in event.outputs)}


def _is_scatter(name: str) -> bool:
    return any(word in name for word in _SCATTERS)


def _bytes(operands: Iterable[Operand]) -> int:
    return sum(math.prod(operand.shape) * operand.dtype.itemsize for operand in operands)


def _traffic(event: Event, without: Iterable[str] = ()) -> int:
    return _bytes(operand for operand in (*event.inputs, *event.outputs) if operand.name not in without)


def _row_bytes(given: dict[str, Operand], names: Iterable[str]) -> int:
    """One token's share of the caches with these names, each [..., heads, width]."""
    return sum(math.prod(given[name].shape[-2:]) * given[name].dtype.itemsize for name in names if name in given)


def _triton(event: Event, name: str) -> dict:
    floats = [operand for operand in event.inputs if operand.dtype.is_floating_point]
    if "host_uva" in name:  # it fills its output from mapped host memory
        return {"host_bytes": _bytes(floats), "memory_bytes": _bytes(floats)}
    if "bytes_loaded" in event.scalars:
        return {"memory_bytes": event.scalars["bytes_loaded"] + event.scalars["bytes_stored"]}
    return {"memory_bytes": 2 * _bytes(operand for operand in floats if "cache" not in operand.name)}  # it did not run


def _matmul(event: Event, flops: float, dtype: torch.dtype) -> dict:
    return {"matmul_flops": flops, "dtype": dtype, "memory_bytes": _traffic(event)}


def _prolog(event: Event, given: dict[str, Operand]) -> dict:
    tokens = math.prod(given["token_x"].shape[:-1])
    weights = sum(math.prod(operand.shape) for name, operand in given.items() if name.startswith("weight_"))
    written = tokens * _row_bytes(given, ("kv_cache", "kr_cache"))
    work = _matmul(event, 2 * tokens * weights, given["weight_dq"].dtype)
    return work | {"memory_bytes": _traffic(event, _CACHES) + written}


def _grouped_matmul(event: Event, given: dict[str, Operand], routing: Routing) -> dict:
    """The rows of identity experts and of other cards' experts are not computed, nor idle experts' weights read."""
    rows, weight = given["x"].shape[0], given["weight"]
    held = weight.shape[0]
    hit = experts_hit(rows / routing.picks, held, routing)
    computed = max(rows * held / routing.choices, hit)
    per_expert = [operand for operand in event.inputs if operand.name in ("weight", "scale", "weight_scale")]
    per_row = _traffic(event) - _bytes(per_expert)
    return {
        "matmul_flops": 2 * computed * math.prod(weight.shape[1:]),
        "dtype": weight.dtype,
        "memory_bytes": _bytes(per_expert) * hit / held + per_row * computed / rows,
    }


def experts_hit(tokens: float, held: int, routing: Routing) -> float:
    """The expected number of distinct experts that the busiest card reads. The others wait for that card."""
    chance = 1 - (1 - routing.picks / routing.choices) ** tokens
    exactly = (math.comb(held, count) * chance**count * (1 - chance) ** (held - count) for count in range(held))
    return sum(1 - at_most ** (routing.experts // held) for at_most in accumulate(exactly))


def _requests(given: dict[str, Operand], lengths: str) -> list[tuple[int, int]]:
    """Each request's new tokens, and its keys with those included. Padding has no keys."""
    ends, keys = given["actual_seq_lengths_query"].values, given[lengths].values
    assert ends is not None and keys is not None
    queries = (end - start for start, end in pairwise((0, *ends)))
    return [(count, length) for count, length in zip(queries, keys, strict=False) if count > 0 and length > 0]


def _pairs(requests: list[tuple[int, int]], most: float = math.inf) -> float:
    """Of a query and a key that it sees."""
    return sum(min(max(length - back, 0), most) for count, length in requests for back in range(count))


def _attention(event: Event, given: dict[str, Operand]) -> dict:
    """Dense attention reads a request's keys once. Sparse attention gathers its own rows for each query."""
    requests, selection = _requests(given, "actual_seq_lengths_kv"), given.get("sparse_indices")
    pairs = _pairs(requests, selection.shape[-1] if selection else math.inf)
    rows = pairs if selection else sum(length for _, length in requests)
    is_latent = given["key"].shape[-2] == 1  # then the values are the keys
    row = _row_bytes(given, ("key", "key_rope") if is_latent else ("key", "key_rope", "value"))
    widths = sum(given[name].shape[-1] for name in ("query", "query_rope") if name in given)
    scores = pairs * given["query"].shape[-2]
    queries = sum(count for count, _ in requests) if selection else 0
    return {
        "matmul_flops": 2 * scores * (widths + event.outputs[0].shape[-1]),
        "vector_flops": _SOFTMAX_FLOPS * scores,
        "memory_bytes": rows * row + _traffic(event, ("key", "value", "key_rope", "block_table")),
        "queries": queries,
        "keys": pairs / queries if queries else 0,
    }


def _indexer(event: Event, given: dict[str, Operand]) -> dict:
    requests = _requests(given, "actual_seq_lengths_key")
    pairs, queries = _pairs(requests), sum(count for count, _ in requests)
    heads, width = given["query"].shape[-2:]
    scale = given.get("key_dequant_scale")
    row = _row_bytes(given, ["key"]) + (scale.dtype.itemsize if scale else 0)
    rest = _traffic(event, ("key", "key_dequant_scale", "block_table"))
    return {
        "matmul_flops": 2 * pairs * heads * width,
        "dtype": given["key"].dtype,
        "vector_flops": pairs * (_INDEX_FLOPS * heads + math.log2(event.outputs[0].shape[-1])),  # and a heap's depth
        "memory_bytes": sum(length for _, length in requests) * row + rest,
        "queries": queries,
        "keys": pairs / queries if queries else 0,
    }
