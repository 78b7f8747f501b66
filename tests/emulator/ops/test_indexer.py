import pytest
import torch

from longcat_ascend.emulator.ops import paging
from tests.emulator.ops.calls import GARBAGE, Paged, bf16, fp16, int8, int32, limits, randn, refuses, run, strided

# A whole prompt, a decode, an idle request, a chunk, more queries than keys, and no keys.
REQUESTS = [(40, 40), (1, 70), (0, 9), (4, 33), (6, 2), (1, 0)]


def arguments(paged, dtype=torch.float32):
    return {
        "query": randn(paged.rows, 16, 128, dtype=dtype),
        "key": randn(*paged.shape, 128, dtype=dtype),
        "weights": randn(paged.rows, 16),
        "actual_seq_lengths_query": paged.ends,
        "actual_seq_lengths_key": paged.lengths,
        "block_table": paged.table,
        "layout_query": "TND",
        "layout_key": "PA_BSND",
        "sparse_count": 24,
    }


def int8_arguments(paged):
    return arguments(paged) | {
        "query": int8(paged.rows, 16, 128),
        "key": int8(*paged.shape, 128),
        "weights": randn(paged.rows, 16, dtype=fp16),
        "query_dequant_scale": 2 ** torch.randint(0, 4, (paged.rows, 16)).half(),  # so the product is exact
        "key_dequant_scale": torch.rand(paged.shape).half(),
        "query_quant_mode": 0,
        "key_quant_mode": 0,
    }


def assert_best_first(chosen, paged, query, key, weights, causal=True):
    keys = paged.unpaged(key)
    for row, request, seen in paged.queries(causal):
        scores = (weights[row, :, None] * (query[row].double() @ keys[request, :seen].T).clamp(min=0)).sum(0)
        best = sorted(range(seen), key=scores.tolist().__getitem__, reverse=True)
        assert chosen[row, 0].tolist() == (best + [-1] * 24)[:24]
    assert (chosen[-2:] == GARBAGE).all()


@pytest.mark.parametrize("scores_at_once", [1 << 21, 2000])
@pytest.mark.parametrize("sparse_mode", [0, 3])
def test_rows_hold_the_best_positions_and_then_padding(monkeypatch, sparse_mode, scores_at_once):
    monkeypatch.setattr(paging, "_SCORES_AT_ONCE", scores_at_once)
    paged = Paged(REQUESTS)
    call = arguments(paged, bf16)
    chosen, _ = run("npu_lightning_indexer", **call, sparse_mode=sparse_mode)
    assert_best_first(chosen, paged, call["query"], call["key"], call["weights"], causal=sparse_mode == 3)


@pytest.mark.parametrize("gaps_between_pages", [False, True])
def test_int8_ranks_the_restored_values(gaps_between_pages):
    paged = Paged(REQUESTS, page_size=32)
    call = int8_arguments(paged)
    if gaps_between_pages:
        call |= {name: call[name].repeat_interleave(2, 0)[::2] for name in ("key", "key_dequant_scale")}
    query, key = (call[name].double() * call[f"{name}_dequant_scale"][..., None] for name in ("query", "key"))
    assert_best_first(run("npu_quant_lightning_indexer", **call), paged, query, key, call["weights"])


@limits(
    ({"layout_query": "BSND"}, "not emulated"),
    ({"layout_key": "PA"}, "the key layout must be"),
    ({"sparse_mode": 2}, "sparse_mode must be"),
    ({"pre_tokens": 1024}, "pre_tokens must be"),
    ({"next_tokens": 0}, "next_tokens must be"),
    ({"sparse_count": 2049}, "sparse_count must be"),
    ({"return_value": True}, "return_value"),
    ({"query": strided}, "query must be contiguous"),
    ({"query": lambda query: query.repeat(1, 5, 1)}, "query must have shape"),
    ({"key": lambda key: key[::2]}, "key must be contiguous"),
    ({"key": lambda key: key.view(-1, 8, 1, 128)}, "key must have shape"),
    ({"key": torch.Tensor.half}, "key must be torch.bfloat16"),
    ({"weights": torch.Tensor.half}, "weights must be"),
    ({"actual_seq_lengths_query": torch.Tensor.long}, "the query lengths must be torch.int32"),
    ({"actual_seq_lengths_query": int32(0, 2, 3)}, "the key lengths must have shape"),
    ({"actual_seq_lengths_query": int32(2, 1)}, "cumulative"),
    ({"actual_seq_lengths_query": int32(2, 6)}, "the query lengths must lie in [0, 5]"),
    ({"actual_seq_lengths_key": int32(-1, 5)}, "the key lengths must lie in [0, 32]"),
    ({"block_table": None}, "block_table is required"),
    ({"block_table": lambda table: table[:1]}, "block_table must have shape"),
    ({"block_table": lambda table: table[:, :1]}, "the key lengths must lie in [0, 16]"),
    ({"block_table": lambda table: table + 4}, "block_table must lie in [0, 3]"),
)
def test_limits(changes, message):
    refuses("npu_lightning_indexer", arguments(Paged([(2, 20), (1, 5)]), bf16), changes, message)


@limits(
    ({"query": lambda query: query.to(torch.float8_e4m3fn)}, "query must be torch.int8"),
    ({"weights": torch.Tensor.float}, "weights must be torch.float16"),
    ({"query_dequant_scale": torch.Tensor.float}, "query_dequant_scale must be"),
    ({"key_dequant_scale": lambda scale: scale[..., None]}, "key_dequant_scale must have shape"),
    ({"key": strided}, "contiguous within a page"),
    ({"key_quant_mode": 1}, "key_quant_mode must be"),
    ({"sparse_count": 3072}, "sparse_count must be"),
    ({"weights": lambda weights: torch.full_like(weights, 6e4)}, "must fit float16"),
)
def test_int8_limits(changes, message):
    refuses("npu_quant_lightning_indexer", int8_arguments(Paged([(2, 20)])), changes, message)
