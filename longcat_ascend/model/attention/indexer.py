"""The indexer: scores every earlier token cheaply, to choose the keys that attention reads."""

import math

import torch
import torch_npu
from torch import nn

from longcat_ascend.model.attention.paged_cache import IndexerCache
from longcat_ascend.model.attention.rope import rotate_pairs, rotate_pairs_plainly
from longcat_ascend.model.attention.step import Step
from longcat_ascend.model.layers import Norm
from longcat_ascend.model.linear import Quantized, Rows, as_operand, linear, quantize
from longcat_ascend.model.load_context import LoadContext


class Indexer(nn.Module):
    """Every rank computes all heads, since the score is a sum over them."""

    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        config = context.config
        self.heads, self.width = config.index_n_heads, config.index_head_dim
        self.rotate = rotate_pairs if context.kernels.index_rope else rotate_pairs_plainly
        self.wq_b = linear(context, f"{at}.wq_b")
        self.wk = linear(context, f"{at}.wk")
        self.k_norm = Norm(context, f"{at}.k_norm", epsilon=config.index_norm_eps)
        gate_weight = context.read(f"{at}.weights_proj.weight", dtype=torch.float32)
        self.gate_weight = as_operand(gate_weight / math.sqrt(self.heads * self.width))

        self.is_int8 = context.engine.int8_indexer_cache
        self.gate_dtype = torch.float32 if context.kernels.float32_gates else context.dtype
        self.keys = IndexerCache(f"{at}.keys", self.width, torch.int8 if self.is_int8 else context.dtype)
        if self.is_int8:
            self.gate_dtype = torch.float16
            self.key_scales = IndexerCache(f"{at}.key_scales", 1, torch.float16)
            self.hadamard = _hadamard(self.width).to(context.device, context.dtype)

    def write_cache(self, x: torch.Tensor, step: Step) -> torch.Tensor | None:
        """Caches the keys, even while no query needs them. Returns the heads' weights if there is ranking to do."""
        keys = step.spread.gather(self.rotate(self.k_norm(self.wk(x))[:, None], step.indexer_rope))
        if self.is_int8:
            keys, scales = self._quantize(keys)
            self.key_scales.write(step.indexer_slots, scales)
        self.keys.write(step.indexer_slots, keys)
        return (x.float() @ self.gate_weight).to(self.gate_dtype) if step.selection.ranking else None

    def forward(self, query_latent: Rows, gates: torch.Tensor | None, step: Step) -> torch.Tensor:
        """int32 [queries, 1, index_topk]: the positions that each query attends to, then -1."""
        ranking = step.selection.ranking
        if ranking is None:
            return step.selection.fixed
        # The latent carries the attention's q scale. A positive factor on every score changes no ranking.
        queries = self.rotate(self.wq_b(query_latent).view(-1, self.heads, self.width), step.indexer_rope)
        keys = self.keys.pages.view(-1, ranking.page, 1, self.width)
        requests = {
            "actual_seq_lengths_query": step.spread.batch.query_ends,
            "actual_seq_lengths_key": ranking.key_lengths,
            "block_table": ranking.block_table,
            "layout_query": "TND",
            "layout_key": "PA_BSND",
            "sparse_count": ranking.count,
            "sparse_mode": 3,
        }
        if self.is_int8:
            codes, scales = self._quantize(queries)
            key_scales = self.key_scales.pages.view(-1, ranking.page, 1)
            best = torch_npu.npu_quant_lightning_indexer(codes, keys, gates, scales, key_scales, 0, 0, **requests)
        else:
            best, _ = torch_npu.npu_lightning_indexer(queries, keys, gates, **requests)
        return step.selection.complete(best)

    def _quantize(self, heads: torch.Tensor) -> Quantized:
        """The rotation keeps dot products and spreads an outlier over all lanes, which int8 then holds better."""
        codes, scales = quantize(heads @ self.hadamard)
        return Quantized(codes, scales.half())


def _hadamard(size: int) -> torch.Tensor:
    matrix = torch.ones(1, 1, dtype=torch.float32, device="cpu")
    while len(matrix) < size:
        matrix = torch.kron(matrix.new_tensor([[1, 1], [1, -1]]), matrix)
    return matrix / math.sqrt(size)
