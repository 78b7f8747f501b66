"""The one fused op of vllm-ascend's sampler; the rest of it is Triton."""

import torch
from torch import Tensor

from .contract import FLOATS, expect, op, poison, require, within


@op("torch_npu-npu_top_k_top_p.md")
def npu_top_k_top_p(logits: Tensor, p: Tensor | None = None, k: Tensor | None = None) -> Tensor:
    rows, vocabulary = expect("logits", logits, FLOATS, (None, None), strided=True).shape
    require(p is not None or k is not None, "p or k is required")
    if p is not None:
        expect("p", p, logits.dtype, (rows,), strided=True)
    if k is not None:
        expect("k", k, torch.int32, (rows,), strided=True)
    out = poison(logits, logits.shape)
    if logits.is_meta:
        return out
    ascending, order = logits.float().sort(stable=True)
    if k is not None:
        within("k", k, 1, vocabulary)  # the page stops at 1024; vLLM passes the vocabulary's size for "no limit"
        ascending.masked_fill_(ascending < ascending.gather(1, vocabulary - k.long()[:, None]), -torch.inf)
    if p is not None:
        within("p", p, 0, 1)
        tail = ascending.softmax(1).cumsum(1) <= 1 - p.float()[:, None]
        ascending[:, :-1].masked_fill_(tail[:, :-1], -torch.inf)
    return out.scatter_(1, order, ascending.to(logits.dtype))
