"""Target: the Triton kernels with which vLLM's multi-module drafter arranges its inputs.

Why: vllm-ascend runs them through triton-ascend, and covers that only by unit tests. These plain torch functions take
the same arguments. The self-test compares the two, and puts these in their place if the kernels fail.
Goes when: vllm-ascend tests this drafter on devices.

A request's rows hold the tokens that it must redo after a rejection, then the ones that it keeps, then unused rows.
Our model has no multimodal embeddings, so those arguments are ignored.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.worker.gpu.spec_decode.multi_module_mtp import speculator

NAMES = (
    "prepare_input_buffers",
    "prepare_input_hidden_states_and_embeddings",
    "pad_trailing_draft_slots",
    "cache_inputs",
    "update_draft_inputs",
)
TARGETS = tuple(f"vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator:{name}" for name in NAMES)


def apply() -> None:
    vars(speculator).update({name: globals()[name] for name in NAMES})


def prepare_input_buffers(
    count: int,
    batch: Any,
    cached_ids: Tensor,
    cached_counts: Tensor,
    sampled: Tensor,
    rejected: Tensor,
    last_sampled: Tensor,
    prompt_ahead: Tensor,
    overrides: Tensor,
    buffers: Any,
    last_rows: Tensor,
    max_requests: int,
    steps: int,
) -> None:
    starts, state, has_sampled = buffers.query_start_loc, batch.idx_mapping[:count].long(), sampled[:count] > 0
    redone, last = _redone_and_last(starts, rejected[:count], cached_counts[state])
    rows, request, offset = _rows(len(batch.input_ids), starts, count)
    is_used = rows <= last[request]
    ids = _redone_then_kept(cached_ids[state], batch.input_ids.roll(-1), redone, starts)
    following = torch.where(has_sampled, last_sampled.view(-1)[state], prompt_ahead[0][state])
    _write(buffers.input_ids, is_used, torch.where(rows == last[request], following[request], ids))
    _write(buffers.positions, is_used, (batch.positions[starts[:count]] - redone)[request] + offset)
    overrides[:count] = torch.where(has_sampled[:, None], -1, prompt_ahead[1:steps].index_select(1, state).T)
    buffers.seq_lens[:count], last_rows[:count] = batch.seq_lens[:count] - redone, last
    starts[count + 1 :] = starts[count].clone()
    buffers.seq_lens[count:].zero_()
    last_rows[count:].zero_()


def prepare_input_hidden_states_and_embeddings(
    count: int,
    longest: int,
    hidden: Tensor,
    main_hidden: Tensor,
    cached_hidden: Tensor,
    cached_counts: Tensor,
    embeddings: None,
    cached_embeddings: None,
    batch: Any,
    buffers: Any,
    rejected: Tensor,
    steps: int,
) -> None:
    starts, state = buffers.query_start_loc, batch.idx_mapping[:count].long()
    redone, last = _redone_and_last(starts, rejected[:count], cached_counts[state])
    rows, request, _ = _rows(len(main_hidden), starts, count)
    _write(hidden, rows <= last[request], _redone_then_kept(cached_hidden[state], main_hidden, redone, starts))


def pad_trailing_draft_slots(slots: Tensor, starts: Tensor, last_rows: Tensor, count: int) -> None:
    rows, request, _ = _rows(slots.shape[1], starts, count)
    slots.masked_fill_((rows > last_rows[request]) & (rows < starts[count]), -1)


def cache_inputs(
    buffers: Any,
    embeddings: None,
    hidden: Tensor,
    cached_ids: Tensor,
    cached_embeddings: None,
    cached_hidden: Tensor,
    cached_counts: Tensor,
    last_rows: Tensor,
    state: Tensor,
    count: int,
    steps: int,
    use_input_embeds: bool,
) -> None:
    """Each state looks for its request, since a graph's padding requests have state -1 and must write nothing."""
    matches = torch.arange(len(cached_counts), device=state.device)[:, None] == state[:count]
    is_active, request = matches.any(dim=1), matches.float().argmax(dim=1)
    rows = last_rows[request, None] + torch.arange(2 - steps, 1, device=state.device)
    is_cached = is_active[:, None] & (rows >= buffers.query_start_loc[request, None])
    _write(cached_counts, is_active, is_cached.sum(dim=1))
    _write(cached_ids, is_cached, buffers.input_ids[rows.clamp(min=0)])
    _write(cached_hidden, is_cached, hidden[rows.clamp(min=0)])


def update_draft_inputs(
    drafts: Tensor, embedded: None, buffers: Any, embeddings: None, last_rows: Tensor, state: Tensor, count: int
) -> None:
    rows, request, _ = _rows(len(buffers.input_ids), buffers.query_start_loc, count)
    shifted = torch.where(rows == last_rows[request], drafts[request], buffers.input_ids.roll(-1))
    _write(buffers.input_ids, (rows <= last_rows[request]) & (state[request] >= 0), shifted)


def _rows(size: int, starts: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's number, request, and place in that request. Rows past the end count as the last request's."""
    rows = torch.arange(size, device=starts.device)
    request = (rows[:, None] >= starts[1:count]).sum(dim=1)
    return rows, request, rows - starts[request]


def _redone_and_last(starts: Tensor, rejected: Tensor, cached_counts: Tensor) -> tuple[Tensor, Tensor]:
    """For each request, how many tokens it redoes, and its last row in use."""
    redone = torch.minimum((rejected - 1).clamp(min=0), cached_counts)
    return redone, starts[1 : len(rejected) + 1] - rejected + redone - 1


def _redone_then_kept(cached: Tensor, kept: Tensor, redone: Tensor, starts: Tensor) -> Tensor:
    """For each request, the last `redone` of its `cached` values, then its rows of `kept`."""
    rows, request, offset = _rows(len(kept), starts, len(redone))
    in_cache = len(kept) + (request + 1) * cached.shape[1] - redone[request] + offset
    places = torch.where(offset < redone[request], in_cache, rows - redone[request])
    return torch.cat([kept, cached.flatten(0, 1).to(kept.dtype)])[places]


def _write(target: Tensor, where: Tensor, values: Tensor) -> None:
    """Over the first rows of `target`."""
    first = target[: len(values)]
    first.copy_(torch.where(where[..., None] if where.dim() < first.dim() else where, values.to(first.dtype), first))
