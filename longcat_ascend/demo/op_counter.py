"""Counts the fused ops inside vLLM's worker, from the emulator's trace."""

import contextlib
from collections import Counter

from longcat_ascend.emulator import trace


class OpCounter:
    """A worker extension."""

    def start_counting(self) -> None:
        self._counting = contextlib.ExitStack()
        self._counted = self._counting.enter_context(trace.record())

    def stop_counting(self) -> list[tuple[str, int, int]]:
        self._counting.close()
        fused = [event for event in self._counted if event.name.startswith(("npu::", "_C_ascend::"))]
        in_graphs = Counter(event.name for event in fused if event.in_graph)
        return [(name, count, in_graphs[name]) for name, count in Counter(event.name for event in fused).most_common()]
