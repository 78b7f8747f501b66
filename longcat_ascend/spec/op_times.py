"""How long one op takes on a device: a fixed cost, plus its work. `bench` and `plan` share these prices.

Each constant comes from a published time of that op alone on A3. None was fitted to a whole step, and none changes
without a source. The sources, of which the first two are unreviewed third parties:

S  mindie-agent/sim, capture a3_glm53 (vllm-ascend 0.30, 8 ranks)
T  tsukiyokai/TileRT-Ascend, docs/evidence/ascend-decode (16 ranks)
H  Horacehxw/msModeling, docs/perf_database/reports (vLLM 0.15 in ACL graphs)
P  the model's paper, arXiv 2608.01662
C  Huawei's simulator TensorCast (msmodeling, tensor_cast/device.py)
"""

import math
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from longcat_ascend.spec.chips import PCIE, Chip

Curve = tuple[tuple[float, float], ...]  # joined by straight lines, and level past the ends

COMPUTE_EFFICIENCY, MEMORY_EFFICIENCY, LINK_EFFICIENCY = 0.7, 0.6, 0.7  # C. H's large matmuls reach 61 to 71%

# Fixed costs in microseconds: the published time, less the work as priced below.
_CUBE_FLOORS = {
    "matmul": 5,  # C. H: 8.6, 11, 19 and 32 for 5, 8, 16 and 33 MB of weights
    "float32 matmul": 9,  # S, H: a router takes 15
    "batched matmul": 12,  # S, H: 13 to 14, transposed
    "grouped matmul": 15,  # S: 53 to 88 with 256 groups
    "prolog": 20,  # S, T: 38 to 41
    "dense attention": 23,  # T: 32 for 8,192 rows
    "sparse attention": 18,  # S, T: 85 to 91 for 2,048 keys
    "indexer": 22,  # S: 25. P: 34 for four queries at 4K
}
_VECTOR_FLOORS: dict[str, Curve] = {  # against rows, since more rows start more cores
    "elementwise": ((1, 1.6),),  # H: a cast takes 1.65. T: an add takes 1.2
    "fused vector": ((1, 3.5), (256, 14)),  # H: norms, swiglu and quantisers take 3.2 to 4.6, and 14 to 24
    "gating": ((1, 5.8), (256, 14)),  # H: 5.9 and 35.7
    "routing": ((1, 12), (256, 14)),  # S: 13
}
_GATING_US_A_TOKEN = 0.083  # H
_US_A_GROUP = 0.16  # T, gmm-fastpath: 95 with 256 groups and 55 with 8, most of them empty
_PROLOG_SLOWNESS = 2.6  # S: 1,270 for 4,096 tokens, which is this many times its arithmetic
_CORE_US_A_SLOT = 72 / 2048  # S: 13,200 for 4,096 queries. P: 6,000 for 2,048
_CORE_US_A_PAIR = 24 * 0.089e-3  # P: 24,000 to score 128K keys for 2,048 queries

# Collectives with HCCL_OP_EXPANSION_MODE=AIV, against each rank's part. HCCL changes protocol past 0.5 MB.
_EXCHANGE_FLOOR = ((14e3, 7), (465e3, 13), (768e3, 45))  # H: all-gathers take 7, 30 and 75
_ALL_REDUCE_FLOOR = ((12e3, 11), (48e3, 14.5), (160e3, 18), (4e6, 28))  # against the whole. T: 11, 15. H: 20. S: 28
_LINK_EFFICIENCIES = {
    "all_gather": 1.0,  # H: 172 for 3.5 MB a rank
    "reduce_scatter": 0.85,  # H: 198 for the same
    "all_reduce": 0.875,  # S: 94 to 102 GB/s
    "all_to_all": LINK_EFFICIENCY,  # sgl-kernel-npu's README: 126 to 132 to dispatch or combine 128 tokens
    "broadcast": LINK_EFFICIENCY,
}
COLLECTIVES = tuple(_LINK_EFFICIENCIES)

# The host's time for one call outside a graph, in seconds.
CALL_SECONDS = 28e-6  # T: npu_grouped_matmul. For vLLM's calls, whose Python is counted below
MODEL_CALL_SECONDS = 46e-6  # with a model's Python around it: the recipe's eager step, 43.2 ms for 940 calls
CUSTOM_CALL_SECONDS = 110e-6  # T: an op of vllm-ascend's own
TRITON_CALL_SECONDS = 42e-6  # 24 in the launcher (triton-ascend issue 1675), and 18 in Python (triton PR 3648)


def python_seconds(requests: int, has_drafts: bool) -> float:
    """vLLM's scheduler and runner in one step. Measured by `bench host` on an AMD EPYC; no Kunpeng time is public."""
    fixed, each = (3.93e-3, 54e-6) if has_drafts else (2.34e-3, 30e-6)
    return fixed + each * requests


@dataclass(frozen=True)
class Work:
    """What one launch has to compute and move."""

    kind: str  # a name in one of the tables above
    memory_bytes: float = 0
    matmul_flops: float = 0
    dtype: str = "bfloat16"  # of the matmul
    vector_flops: float = 0
    rows: float = 1
    groups: int = 0  # of a grouped matmul, empty or not
    slots: float = 0  # places in the selections that sparse attention's busiest core walks
    pairs: float = 0  # of a query and a key, that the indexer scores
    host_bytes: float = 0  # over PCIe
    message_bytes: float = 0  # the larger of a collective's input and output
    group_size: int = 1
    group_span: int = 1  # devices from the group's first to its last
    cube_cores: int | None = None  # a limit. The op then has that share of the device

    @property
    def uses_cube_cores(self) -> bool:
        return self.kind in _CUBE_FLOORS


class Price(NamedTuple):
    """An op's seconds with nothing beside it, and the share of each resource that it holds meanwhile."""

    seconds: float
    cube_cores: float
    memory: float
    link: float


def seconds(work: Work, chip: Chip) -> float:
    return price(work, chip).seconds


def price(work: Work, chip: Chip) -> Price:
    cores = work.cube_cores or chip.cube_cores
    share = cores / chip.cube_cores
    memory = work.memory_bytes / (chip.bytes_per_second * MEMORY_EFFICIENCY)
    link = _wire_seconds(work, chip) + pcie_seconds(work.host_bytes)
    # Computing and reading overlap only in part: H's matmuls of 256 rows take well over the longer of the two.
    roofline = math.hypot(_compute_seconds(work, chip), memory) / share
    by_core = 1e-6 * (work.slots * _CORE_US_A_SLOT + work.pairs * _CORE_US_A_PAIR / cores)
    total = 1e-6 * _floor_us(work) + max(roofline, by_core, link)
    return Price(total, share * work.uses_cube_cores, memory / total, link / total)


def pcie_seconds(size: float) -> float:
    return size / (PCIE.bytes_per_second * LINK_EFFICIENCY)


def _compute_seconds(work: Work, chip: Chip) -> float:
    rate = {"int8": chip.int8_ops, "float32": chip.float32_flops}.get(work.dtype, chip.bf16_flops)
    slowness = _PROLOG_SLOWNESS if work.kind == "prolog" else 1
    return slowness * (work.matmul_flops / rate + work.vector_flops / chip.vector_flops) / COMPUTE_EFFICIENCY


def _floor_us(work: Work) -> float:
    if work.uses_cube_cores:
        return _CUBE_FLOORS[work.kind] + _US_A_GROUP * work.groups
    if work.kind == "all_reduce":
        return _along(_ALL_REDUCE_FLOOR, work.message_bytes)
    if work.kind in COLLECTIVES:
        return _along(_EXCHANGE_FLOOR, work.message_bytes / work.group_size)
    return _along(_VECTOR_FLOORS[work.kind], work.rows) + _GATING_US_A_TOKEN * work.rows * (work.kind == "gating")


def _along(curve: Curve, x: float) -> float:
    for (left, low), (right, high) in pairwise(curve):
        if x < right:
            return low + (high - low) * max(x - left, 0) / (right - left)
    return curve[-1][1]


def _wire_seconds(work: Work, chip: Chip) -> float:
    """Inside each node first, then between nodes, where each rank carries its own part."""
    if work.group_size == 1:
        return 0
    span = max(work.group_span, work.group_size)
    nodes = min(math.ceil(span / chip.devices_in_a_node), work.group_size)
    neighbours = work.group_size // nodes
    near, far = chip.link(min(span, chip.devices_in_a_node)), chip.links[-1]
    wires = max(neighbours - 1, 1) / (near.reach - 1) if near.is_mesh else 1
    inside = (1 - 1 / neighbours) / (near.bytes_per_second * wires)
    between = (1 - 1 / nodes) / far.bytes_per_second / (1 if work.kind == "all_to_all" else neighbours)
    one_way = work.message_bytes * (inside + between) / _LINK_EFFICIENCIES[work.kind]
    return (one_way + math.log2(nodes) * far.latency_seconds) * (2 if work.kind == "all_reduce" else 1)
