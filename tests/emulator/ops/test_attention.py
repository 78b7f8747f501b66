import pytest
import torch

from longcat_ascend.emulator.ops import attention, paging
from tests.emulator.ops.calls import Paged, bf16, close, int8, int32, limits, randn, refuses, run, strided

NAME = "npu_sparse_flash_attention"
REQUESTS = [(40, 40), (1, 70), (0, 9), (4, 33), (6, 2), (1, 0)]
COUNT, SCALE = 12, 0.06


def arguments(paged, dtype=torch.float32):
    indices = torch.full((paged.rows, 1, COUNT), -1, dtype=torch.int32)
    for row, _, seen in paged.queries():
        indices[row, 0, :seen] = torch.randperm(seen)[:COUNT]
    latent = randn(*paged.shape, 512, dtype=dtype)
    return {
        "query": randn(paged.rows, 4, 512, dtype=dtype),
        "query_rope": randn(paged.rows, 4, 64, dtype=dtype),
        "key": latent,
        "value": latent,
        "key_rope": randn(*paged.shape, 64, dtype=dtype),
        "sparse_indices": indices,
        "scale_value": SCALE,
        "block_table": paged.table,
        "actual_seq_lengths_query": paged.ends,
        "actual_seq_lengths_kv": paged.lengths,
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "attention_mode": 2,
    }


def attend(paged, call, row, request, positions):
    keys = paged.unpaged(torch.cat([call["key"], call["key_rope"]], -1))[request, positions]
    query = torch.cat([call["query"][row], call["query_rope"][row]], -1).double()
    return (SCALE * query @ keys.T).softmax(-1) @ keys[:, :512]


def assert_attends_to_its_indices(out, paged, call):
    for row, request, seen in paged.queries():
        close(out[row], attend(paged, call, row, request, call["sparse_indices"][row, 0, :seen]))
    assert out[-2:].isnan().all()


@pytest.mark.parametrize("name", [NAME, f"_C_ascend::{NAME}"])
@pytest.mark.parametrize(("scores_at_once", "gather_cost"), [(1 << 21, 1000), (1000, 1000), (1 << 21, 0)])
def test_each_query_attends_to_its_indices(monkeypatch, name, scores_at_once, gather_cost):
    monkeypatch.setattr(paging, "_SCORES_AT_ONCE", scores_at_once)
    monkeypatch.setattr(attention, "_GATHER_COST", gather_cost)
    paged = Paged(REQUESTS)
    call = arguments(paged)
    assert_attends_to_its_indices(run(name, **call)[0], paged, call)


@pytest.mark.parametrize(
    ("indices", "read"),
    [
        ([3, -1, 1, 2, 0], [3]),  # a hole
        ([1, 1, 2, -1, -1], [1, 1, 2]),  # a duplicate
        ([0, 4, 2, 99, -1], [0, 2]),  # the future
        ([0, 0, 0, 1, 2], [0, 0, 0, 1]),  # more entries than the 4 keys that the query sees
    ],
)
def test_malformed_indices_go_wrong_as_on_a_card(indices, read):
    paged = Paged([(2, 5)])
    call = arguments(paged)
    call["sparse_indices"][0, 0, :5] = int32(*indices)
    close(run(NAME, **call)[0][0], attend(paged, call, 0, 0, read))


def test_only_queries_that_name_an_unwritten_key_or_none_are_poison():
    paged = Paged([(3, 8)])
    call = arguments(paged)
    call["key"][0, 1] = torch.nan
    call["sparse_indices"] = int32([0, 1], [0, 2], [-1, -1], [0, 0], [0, 0])[:, None]
    out = run(NAME, **call)[0]
    assert out[[0, 2]].isnan().all()
    close(out[1], attend(paged, call, 1, 0, [0, 2]))


def int8_arguments(paged):
    """The int8 call, and the float one that it stands for."""
    plain = arguments(paged)
    codes, scales, rope = int8(*paged.shape, 4, 128), torch.rand(*paged.shape, 4) / 60, plain["key_rope"].to(bf16)
    plain |= {"key": (codes * scales[..., None]).flatten(-2), "key_rope": rope.float()}
    cache = torch.cat([codes.flatten(-2), rope.view(torch.int8), scales.view(torch.int8)], -1)
    call = {name: value for name, value in plain.items() if "rope" not in name}
    call |= {"query": torch.cat([plain["query"], plain["query_rope"]], -1), "key": cache, "value": cache}
    return call | {"key_quant_mode": 2, "value_quant_mode": 2}, plain


def test_the_int8_cache_stands_for_its_restored_values():
    paged = Paged(REQUESTS)
    call, plain = int8_arguments(paged)
    assert_attends_to_its_indices(run("npu_kv_quant_sparse_flash_attention", **call), paged, plain)


def test_restored_values_are_rounded_to_the_querys_dtype():
    paged = Paged(REQUESTS)
    call, plain = int8_arguments(paged)
    rounded = {name: plain[name].to(bf16) for name in ("query", "query_rope", "key", "key_rope", "value")}
    out = run("npu_kv_quant_sparse_flash_attention", **call | {"query": call["query"].to(bf16)})
    assert out[:-2].equal(run(NAME, **plain | rounded)[0][:-2])


@pytest.mark.parametrize("is_int8", [False, True])
def test_statistics_merge_parts_of_the_keys_and_an_empty_part_weighs_nothing(is_int8):
    paged = Paged([(3, 40), (2, 20), (1, 0)])
    call, plain = int8_arguments(paged)
    name = "npu_kv_quant_sparse_flash_attention_vllm" if is_int8 else NAME
    call, indices = call if is_int8 else plain, plain["sparse_indices"]
    options = {"sparse_mode": 0, "return_softmax_lse": True}
    parts = [indices[..., :5], indices[..., 5:], torch.full_like(indices, -1)]
    found = [run(f"_C_ascend::{name}", **call | options | {"sparse_indices": part.contiguous()}) for part in parts]
    outputs, maxima, sums = (torch.stack(column) for column in zip(*found, strict=True))
    weights = (maxima + sums.log()).softmax(0)[:, 0, :, :, None]
    close((outputs * weights).sum(0)[:5], run(NAME, **plain)[0][:5])
    assert not outputs[:, 5].any() and not sums[:, 0, 5].any()  # the request with no keys


@limits(
    ({"attention_mode": 0}, "attention_mode must be"),
    ({"sparse_block_size": 2}, "not emulated"),
    ({"sparse_block_size": 3}, "sparse_block_size must be"),
    ({"return_softmax_lse": True}, "return_softmax_lse"),
    ({"sinks": torch.ones(4)}, "sinks must be None"),
    ({"query": strided}, "query must be contiguous"),
    ({"query": lambda query: query[:, :3].contiguous()}, "query must have shape"),
    ({"query_rope": strided}, "query_rope must be contiguous"),
    ({"key": lambda key: key.view(-1, 8, 1, 512)}, "key must have shape"),
    ({"key": torch.Tensor.half}, "key must be torch.bfloat16"),
    ({"value": lambda value: value[..., :128]}, "value must have shape"),
    ({"key_rope": None}, "key_rope is required"),
    ({"key_rope": strided}, "key_rope must be contiguous"),
    ({"sparse_indices": torch.Tensor.long}, "sparse_indices must be torch.int32"),
    ({"sparse_indices": strided}, "sparse_indices must be contiguous"),
    ({"sparse_indices": lambda indices: indices[:, 0]}, "sparse_indices must have shape"),
    ({"block_table": lambda table: table - 2}, "block_table must lie in [0, 1]"),
)
def test_limits(changes, message):
    refuses(NAME, arguments(Paged([(2, 20)]), bf16), changes, message)


@limits(
    ({"key_quant_mode": 0}, "key_quant_mode must be"),
    ({"attention_mode": 0}, "attention_mode must be"),
    ({"quant_scale_repo_mode": 0}, "quant_scale_repo_mode must be"),
    ({"tile_size": 64}, "tile_size must be"),
    ({"key_dequant_scale": torch.ones(1)}, "key_dequant_scale must be None"),
    ({"query": lambda query: query[..., :512]}, "query must have shape"),
    ({"key": lambda key: key.view(torch.float8_e4m3fn)}, "key must be torch.int8"),
    ({"key": lambda key: key[..., :576]}, "key must have shape"),
)
def test_int8_limits(changes, message):
    refuses("npu_kv_quant_sparse_flash_attention", int8_arguments(Paged([(2, 20)]))[0], changes, message)
