"""Each stream's share of the cores.

Some kernels wait until all their cores have arrived. If two of them start at once and each gets only a part of the
cores that it asked for, neither ever ends. So streams that run such kernels side by side must divide the cores.
"""

from typing import NamedTuple

from longcat_ascend.emulator import ordering


class Cores(NamedTuple):
    cube: int
    vector: int


ALL = Cores(24, 48)  # of a 910B1 and a 910_9391
# Parts of the names of ops whose source synchronises all cores (ops-transformer, and vllm-ascend's own kernels).
# The indexers and dense attention are counted with their siblings, and collectives run on the vector cores under AIV.
_CROSS_CORE = ("mla_prolog", "init_routing", "grouped_matmul", "attention", "indexer", "scatter_nd_update_sk", "hccl::")

limits: dict[int, Cores] = {}  # by stream
_latest: dict[tuple[int, Cores], tuple[int, str]] = {}  # by stream and share: the last such kernel's tick and name


def set_limit(stream: int, cube: int, vector: int) -> None:
    """-1 leaves that kind of core as it is."""
    before = limits.get(stream, ALL)
    limit = Cores(before.cube if cube == -1 else cube, before.vector if vector == -1 else vector)
    if not (0 < limit.cube <= ALL.cube and 0 < limit.vector <= ALL.vector):
        raise RuntimeError(f"a stream cannot have {limit} on a device with {ALL}")
    limits[stream] = limit


def check(name: str, stream: int, limit: Cores | None) -> None:
    if name.startswith(("aten::", "triton::")) or not any(part in name for part in _CROSS_CORE):
        return
    mine = limit or ALL
    for (other, theirs), (tick, kernel) in _latest.items():
        is_too_many = mine.cube + theirs.cube > ALL.cube or mine.vector + theirs.vector > ALL.vector
        if is_too_many and not ordering.is_after(stream, other, tick):
            raise RuntimeError(
                f"possible deadlock: {name} on stream {stream} and {kernel} on stream {other} may run at once, and "
                "each waits for all of its cores. Divide the cores with torch.npu.set_stream_limit."
            )
    _latest[stream, mine] = ordering.clocks[stream][stream], name
