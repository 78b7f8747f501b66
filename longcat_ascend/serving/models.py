"""The two model classes that vLLM builds. Device code is imported only when one is built."""

from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from vllm.config import VllmConfig
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

if TYPE_CHECKING:
    from longcat_ascend.serving.history import TokenHistory


class SliceLoader(BaseModelLoader):
    """Has nothing to do: each block reads its own slices as it is built, where vLLM's would stream every tensor."""

    def download_model(self, model_config: Any) -> None:
        pass

    def load_weights(self, model: nn.Module, model_config: Any) -> None:
        pass


class _WithHead(nn.Module):
    model: Any
    lm_head: Any

    def __init__(self, vocab_size: int) -> None:
        from vllm.model_executor.layers.logits_processor import LogitsProcessor

        super().__init__()
        self.logits_processor = LogitsProcessor(vocab_size)

    def embed_input_ids(self, input_ids: torch.Tensor) -> torch.Tensor:
        return self.model.embed_tokens(input_ids)

    def compute_logits(self, hidden_states: torch.Tensor, spec_step_idx: int = 0) -> torch.Tensor:
        return self.logits_processor(self.lm_head, hidden_states)


class LongcatCausalLM(_WithHead):
    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

        from longcat_ascend.model.decoder import Decoder
        from longcat_ascend.serving.loading import load_context
        from longcat_ascend.serving.placement import with_table_placement

        context = with_table_placement(load_context(vllm_config), vllm_config)
        super().__init__(context.config.vocab_size)
        self.model, self.kernels = Decoder(context), context.kernels
        self.lm_head = ParallelLMHead(context.config.vocab_size, context.config.hidden_size, prefix="lm_head")
        own = self.lm_head.shard_indices
        stored = context.checkpoint.tensor("lm_head.weight")[own.org_vocab_start_index : own.org_vocab_end_index]
        context.copy(self.lm_head.weight.data.zero_()[: len(stored)], stored)  # vLLM pads the vocabulary

    @staticmethod
    def get_model_state_cls() -> type:
        from longcat_ascend.serving.history import LongcatModelState

        return LongcatModelState

    def forward(
        self, input_ids: torch.Tensor, positions: torch.Tensor, history: "TokenHistory", **_: Any
    ) -> torch.Tensor:
        return self.model(input_ids, positions, history(input_ids, positions))


class LongcatMtp(_WithHead):
    has_own_embed_tokens = False  # so vLLM hands over the main model's embedding, as it does the head

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        from longcat_ascend.model.mtp import MtpHead
        from longcat_ascend.patches import draft_positions
        from longcat_ascend.serving.loading import load_context

        draft_positions.apply(LongcatMtp)
        context = load_context(vllm_config)
        super().__init__(context.config.vocab_size)
        self.model = MtpHead(context, vllm_config.speculative_config.num_speculative_tokens)
        self.is_argmax_local = context.kernels.local_argmax

    def forward(
        self,
        input_ids: torch.Tensor,
        positions: torch.Tensor,
        hidden_states: torch.Tensor,
        spec_step_idx: int = 0,
        **_: Any,
    ) -> torch.Tensor:
        return self.model(input_ids, hidden_states, spec_step_idx)

    def get_top_tokens(self, hidden_states: torch.Tensor, spec_step_idx: int = 0) -> torch.Tensor:
        """Each rank sends its best token, and not its part of the logits."""
        if self.is_argmax_local:
            return self.logits_processor.get_top_tokens(self.lm_head, hidden_states)
        return self.compute_logits(hidden_states, spec_step_idx).argmax(-1)
