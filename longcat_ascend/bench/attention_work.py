"""The work of the attention ops, which depends on the requests' lengths."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from longcat_ascend.bench.operands import by_name, dtype_name, row_bytes, rows, traffic
from longcat_ascend.emulator.trace import Event
from longcat_ascend.errors import UserError
from longcat_ascend.spec.limits import PAGE
from longcat_ascend.spec.op_times import Work

WRITTEN_CACHES = ("kv_cache", "kr_cache", "k_cache", "ckv_cache")
_READ_CACHES = ("key", "value", "key_rope", "key_dequant_scale", "block_table", "atten_mask")
_SOFTMAX_FLOPS = 4  # for each score: maximum, exponent, sum, scale
_CAUSAL, _BAND = 3, 4  # values of sparse_mode
Requests = list[tuple[int, int]]  # each one's queries, and its keys


def prolog(event: Event) -> Work:
    given = by_name(event)
    tokens = rows(given["token_x"])
    weights = sum(math.prod(operand.shape) for name, operand in given.items() if name.startswith("weight_"))
    moved = traffic(event, WRITTEN_CACHES) + tokens * row_bytes(event, WRITTEN_CACHES)
    return Work("prolog", moved, 2 * tokens * weights, dtype_name(given["weight_dq"]))


def sparse_attention(event: Event, cores: int) -> Work:
    """Each core takes a run of queries, and gathers each one's rows by itself.

    A slot that holds -1 costs as much as a key: the kernel fills its row with zeros (MergeKv, in vllm-ascend's
    sparse_flash_attention_vllm_service_vector_mla.h).
    """
    width = by_name(event)["sparse_indices"].shape[-1] * event.scalars.get("sparse_block_size", 1)
    requests = _requests(_lengths(event, "actual_seq_lengths_query"), _lengths(event, "actual_seq_lengths_kv"))
    slots = np.minimum(_visible(requests, event.scalars.get("sparse_mode", _CAUSAL)), width)
    run = max(-(-len(slots) // cores), 1)
    busiest = max((slots[start : start + run].sum() for start in range(0, len(slots), run)), default=0)
    moved = slots.sum() * row_bytes(event, ("key", "key_rope")) + traffic(event, _READ_CACHES)
    scores = float(slots.sum() * by_name(event)["query"].shape[-2])
    return Work("sparse attention", float(moved), **_attention_flops(event, scores), slots=float(busiest))


def dense_attention(event: Event) -> Work:
    """It reads a request's keys once, and computes whole pages of scores, masked or not."""
    given, scalars = by_name(event), event.scalars
    keys = _lengths(event, "actual_seq_lengths_kv", "actual_seq_kvlen")
    if "block_table" not in given:
        keys = _differences(keys)
    requests = _requests(_lengths(event, "actual_seq_lengths", "actual_seq_qlen"), keys)
    mode = scalars.get("sparse_mode", 0)
    reach = scalars["pre_tokens"] + PAGE if mode == _BAND else math.inf
    pairs = (np.ceil(np.minimum(_visible(requests, mode), reach) / PAGE) * PAGE).sum()
    key_heads = scalars.get("num_key_value_heads") or given["query"].shape[-2]
    width = _query_width(event) + (event.outputs[0].shape[-1] if key_heads > 1 else 0)  # a latent is its own value
    read = sum(min(length, count + reach) for count, length in requests if count)
    moved = read * key_heads * width * given["key"].dtype.itemsize + traffic(event, _READ_CACHES)
    return Work("dense attention", moved, **_attention_flops(event, float(pairs) * given["query"].shape[-2]))


def indexer(event: Event) -> Work:
    given = by_name(event)
    requests = _requests(_lengths(event, "actual_seq_lengths_query"), _lengths(event, "actual_seq_lengths_key"))
    pairs = float(_visible(requests, event.scalars.get("sparse_mode", _CAUSAL)).sum())
    scale = given.get("key_dequant_scale")
    row = row_bytes(event, ["key"]) + (scale.dtype.itemsize if scale else 0)
    moved = row * sum(length for count, length in requests if count) + traffic(event, _READ_CACHES)
    flops = 2 * pairs * math.prod(given["query"].shape[-2:])
    return Work("indexer", moved, flops, dtype_name(given["key"]), pairs=pairs)


def _attention_flops(event: Event, scores: float) -> dict:
    widths = _query_width(event) + event.outputs[0].shape[-1]
    return {"matmul_flops": 2 * scores * widths, "vector_flops": _SOFTMAX_FLOPS * scores}


def _query_width(event: Event) -> int:
    return sum(operand.shape[-1] for operand in event.inputs if operand.name in ("query", "query_rope"))


def _lengths(event: Event, *names: str) -> Sequence[int]:
    """From a tensor or from a list, under any of the names that the op's versions use."""
    given = event.scalars | {operand.name: operand.values for operand in event.inputs}
    for name in names:
        if (values := given.get(name)) is not None:
            return values
    raise UserError(f"The trace of {event.name} lacks the values of {names[0]}, so it cannot be priced.")


def _differences(ends: Sequence[int]) -> list[int]:
    return [max(end - start, 0) for start, end in pairwise((0, *ends))]


def _requests(query_ends: Sequence[int], keys: Sequence[int]) -> Requests:
    return list(zip(_differences(query_ends), keys, strict=False))


def _visible(requests: Requests, mode: int) -> np.ndarray:
    """The keys that each query may see. A graph's padding has none."""
    is_causal = mode in (_CAUSAL, _BAND)
    return np.concatenate([length - is_causal * np.arange(count)[::-1] for count, length in requests]).clip(min=0)
