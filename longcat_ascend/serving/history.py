"""The tokens before each position, for the n-gram hash.

They are read from the runner's own token table, so prefix hits, preemption and rejected drafts need no care here.
"""

from typing import Any

import numpy as np
import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.utils.torch_utils import async_tensor_h2d
from vllm_ascend.worker.v2.model_states.default import AscendModelState

from longcat_ascend.model.ngram.host_tables import StagedTables
from longcat_ascend.patches import prefill_lookahead, prompt_logprob_padding


class TokenHistory(nn.Module):
    """Called inside the graph, on buffers that keep their addresses."""

    def __init__(self, request_state: Any, length: int, has_drafts: bool) -> None:
        super().__init__()
        max_tokens, device = request_state.max_num_batched_tokens, request_state.device
        table = request_state.all_token_ids.gpu
        # Read flat: vllm-ascend found that two-dimensional indexing misreads this table when it is in host memory.
        self.tokens, self.width = table.view(-1), table.shape[1]
        self.computed = request_state.num_computed_tokens.gpu
        self.has_drafts = has_drafts
        self.row_starts = torch.zeros(max_tokens, 1, dtype=torch.int64, device=device)  # of each token's request
        self.sent = np.zeros(0, dtype=np.int64)
        # For every position: those of its window, and 1 where they are not before the start.
        earlier = torch.arange(max(self.width, max_tokens), device="cpu")[:, None] - torch.arange(length, device="cpu")
        self.lookback = torch.stack([earlier.clamp(min=0), (earlier >= 0).long()]).to(device)

    def follow(self, batch: Any) -> None:
        """Our one launch outside the graph, if the batch changed. Padding keeps an old row, harmless to read."""
        row_starts = np.repeat(batch.idx_mapping_np.astype(np.int64) * self.width, batch.num_scheduled_tokens)
        if not np.array_equal(row_starts, self.sent):
            async_tensor_h2d(row_starts[:, None], out=self.row_starts[: len(row_starts)])
            self.sent = row_starts

    def forward(self, token_ids: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """int64 [T, length]: newest token first, 0 before the start."""
        row_starts = self.row_starts[: len(positions)]
        earlier, exists = self.lookback.index_select(1, positions)
        windows = _take(self.tokens, row_starts + earlier)
        if self.has_drafts:  # a draft enters the table only once it is accepted
            in_this_step = earlier >= _take(self.computed, row_starts // self.width)
            windows = torch.where(in_this_step, _take(token_ids, self.lookback[0, : len(positions)]), windows)
        return windows.long() * exists


def _take(values: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    return values.index_select(0, places.view(-1)).view(places.shape)


class LongcatModelState(AscendModelState):
    supports_prompt_embeds = False

    def __init__(self, vllm_config: VllmConfig, *arguments: Any) -> None:
        super().__init__(vllm_config, *arguments)
        self.history: TokenHistory | None = None
        prompt_logprob_padding.apply()

    def can_skip_spec_cpu_length_sync(self) -> bool:
        """Our ops read lengths on the device; the host needs only an upper bound."""
        return True

    def prepare_inputs(self, input_batch: Any, req_states: Any) -> dict[str, Any]:
        if self.history is None:  # vLLM's memory measurement, the first call that shows us the request state
            config = self.vllm_config
            prefill_lookahead.apply(req_states, config.num_prefill_lookahead_tokens)
            length = config.model_config.hf_config.oe_neighbor_num
            self.history = TokenHistory(req_states, length, has_drafts=config.speculative_config is not None)
        self.history.follow(input_batch)
        embedding, count = self.model.model.embedding, input_batch.num_tokens
        if isinstance(embedding.tables, StagedTables):  # it waits for the device, which a graph cannot
            windows = self.history(input_batch.input_ids[:count], input_batch.positions[:count])
            embedding.tables.stage(embedding.hash(windows))
        return {"history": self.history}

    def prepare_dummy_inputs(self, num_reqs: int, num_tokens: int) -> dict[str, Any]:
        return {"history": self.history}
