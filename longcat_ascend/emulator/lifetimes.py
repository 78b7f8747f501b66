"""Memory that is freed while the device may still use it. A card's allocator would hand it to the next tensor."""

from collections.abc import Iterable

import torch

from longcat_ascend.emulator import native, ordering

Memory = torch.UntypedStorage  # the host's side of it, which outlives the device's and keeps its address from reuse
_lent: dict[tuple[Memory, int], tuple[int, int, str]] = {}  # by borrowing stream: the owner, last tick and kernel


def is_allocated(memory: Memory) -> bool:
    return bool(native.reachable_until(memory.data_ptr()))


def record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
    vars(native.host_alias(tensor).untyped_storage()).setdefault("recorded", set()).add(stream.stream_id)


def check_reuse(name: str, stream: int, accesses: Iterable[ordering.Access]) -> None:
    """Freed memory returns at once to the stream that first used it, unless record_stream() says otherwise."""
    for (memory, borrower), (owner, tick, kernel) in list(_lent.items()):
        if ordering.is_after(owner, borrower, tick) or borrower in vars(memory).get("recorded", ()):
            _lent.pop((memory, borrower), None)
        elif owner == stream and not is_allocated(memory):
            del _lent[memory, borrower]
            raise RuntimeError(
                f"missing wait between NPU streams: {name} on stream {stream} may reuse the memory of a freed tensor "
                f"that {kernel} on stream {borrower} is still using. Keep the tensor until the wait."
            )
    if name == "copy::to_host":  # harmless if nobody reads the copy, as when vLLM's warm-up drops its outputs
        return
    for memory, *_ in accesses:
        owner = vars(memory).setdefault("owner", stream)
        if owner != stream and is_allocated(memory):
            _lent[memory, stream] = owner, ordering.clocks[stream][stream], name


def check_graph_inputs(inputs: dict[Memory, str]) -> None:
    for memory, kernel in inputs.items():
        if not is_allocated(memory):
            raise RuntimeError(f"this NPU graph's {kernel} uses a tensor that has been freed since the capture")
