"""Which graph a traced step replays."""

from collections.abc import Sequence
from typing import Any

from longcat_ascend.bench.tracing import Point
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.speed import FEWEST_SPLIT_TOKENS


def keep_only(graphs: Any, points: Sequence[Point], spec: EngineSpec) -> None:
    """Captures cost most of a start. Each point still gets the graph that it would get among all of them."""
    decodes = {_requests(graphs, point) for point in points}
    prefills = {_tokens(graphs, point, spec) for point in points if point.prefill or not _requests(graphs, point)}
    graphs.decode_cudagraph_capture_request_sizes = sorted(decodes - {0})
    graphs.prefill_cudagraph_capture_token_sizes = sorted(prefills - {0})


def filled(graphs: Any, point: Point, spec: EngineSpec) -> Point:
    """With real tokens in place of a graph's padding, if the ranks split the tokens.

    Otherwise the traced rank, which is the last, would get the padding while the others did the work.
    """
    if point.prefill:
        tokens = _tokens(graphs, point, spec)
        new = max(tokens // point.batch, point.prefill)
        whole = Point(point.batch, max(point.context, new), new)
    else:
        whole = Point(_requests(graphs, point) or point.batch, point.context)
        tokens = whole.batch * (1 + spec.draft_tokens)
    return whole if spec.tensor_parallel_size > 1 and tokens >= FEWEST_SPLIT_TOKENS else point


def _requests(graphs: Any, point: Point) -> int:
    return _next_larger(graphs.decode_cudagraph_capture_request_sizes, point.batch)


def _tokens(graphs: Any, point: Point, spec: EngineSpec) -> int:
    needed = point.batch * (point.prefill or 1 + spec.draft_tokens)
    return _next_larger(graphs.prefill_cudagraph_capture_token_sizes, needed)


def _next_larger(sizes: list[int] | None, needed: int) -> int:
    """0 if there is none, and the step runs eagerly."""
    return min((size for size in sizes or () if size >= needed), default=0)
