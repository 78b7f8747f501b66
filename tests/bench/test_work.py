import random

import pytest
import torch

from longcat_ascend.bench.work import ops_of
from longcat_ascend.emulator.trace import Event, Operand
from longcat_ascend.errors import UserError
from longcat_ascend.spec.chips import CHIPS
from longcat_ascend.spec.routing import Routing

ROUTING = Routing(picks=12, choices=384, experts=256)


def tensor(name, *shape, dtype=torch.bfloat16, contiguous=True):
    return Operand(name, shape, dtype, contiguous, 2)


def lengths(name, *values):
    return Operand(name, (len(values),), torch.int32, True, 2, values)


def kernel(name, inputs, outputs, **scalars):
    return Event("kernel", name, 0, inputs=tuple(inputs), outputs=tuple(outputs), scalars=scalars)


def works(*events):
    return [op.work for op in ops_of(events, ROUTING, CHIPS["A3"])]


def ops(*arguments, **scalars):
    return works(kernel(*arguments, **scalars))


@pytest.mark.parametrize("name", ["npu::npu_new_op", "aten::linalg_svd", "_C_ascend::unheard_of"])
def test_an_unknown_op_is_an_error_and_never_free(name):
    with pytest.raises(UserError, match=f"no price for {name}"):
        ops(name, [tensor("x", 4, 4)], [tensor("", 4, 4)])


def test_a_matmul_reads_a_transposed_weight_in_place_but_copies_strided_rows():
    weight, result = tensor("mat2", 8, 4, contiguous=False), tensor("out", 2, 4)
    (matmul,) = ops("aten::mm", [tensor("self", 2, 8), weight], [result])
    assert (matmul.kind, matmul.matmul_flops, matmul.memory_bytes) == ("matmul", 128, 2 * (16 + 32 + 8))
    copy, _ = ops("aten::mm", [tensor("self", 2, 8, contiguous=False), weight], [result])
    assert (copy.kind, copy.memory_bytes) == ("elementwise", 64)


def test_mixed_dtypes_cost_a_cast():
    inputs = [tensor("self", 10, dtype=torch.int32), tensor("other", 10, dtype=torch.int64)]
    cast, _ = ops("aten::add", inputs, [tensor("out", 10, dtype=torch.int64)])
    assert cast.memory_bytes == 40 + 80


def test_gathers_and_scatters_touch_only_their_rows():
    table, index, rows = tensor("self", 10**7, 128), tensor("index", 3, dtype=torch.int64), tensor("rows", 3, 128)
    assert ops("aten::index_select", [table, index], [rows])[0].memory_bytes == 24 + 2 * 768
    assert ops("npu::npu_scatter_nd_update_", [table, index, rows], [table])[0].memory_bytes == 2 * (24 + 768)


def test_rows_in_host_memory_cross_pcie():
    inputs = [tensor("ids", 3, dtype=torch.int64), tensor("output", 3, 128)]
    assert ops("triton::_gather_host_uva_kernel", inputs, [])[0].host_bytes == 768


def test_the_prolog_writes_one_row_of_each_cache():
    caches = [tensor("kv_cache", 999, 128, 1, 512), tensor("kr_cache", 999, 128, 1, 64)]
    inputs = [tensor("token_x", 2, 8), tensor("weight_dq", 8, 4, dtype=torch.int8), *caches]
    (prolog,) = ops("npu::npu_mla_prolog_v3", inputs, caches)
    assert (prolog.matmul_flops, prolog.dtype, prolog.memory_bytes) == (128, "int8", 32 + 32 + 2 * 1152)


@pytest.mark.parametrize(("context", "pairs"), [(10, 9 + 10), (2048, 2047 + 2048), (983040, 2 * 2048)])
def test_sparse_attention_reads_at_most_top_k_rows_for_each_query(context, pairs):
    requests = [lengths("actual_seq_lengths_query", 2, 4), lengths("actual_seq_lengths_kv", context, 0)]  # and padding
    small = [tensor("query", 4, 4, 512), tensor("query_rope", 4, 4, 64), *requests]
    caches = [tensor(name, 9999, 128, 1, width) for name, width in (("key", 512), ("value", 512), ("key_rope", 64))]
    selection = tensor("sparse_indices", 4, 1, 2048, dtype=torch.int32)
    (op,) = ops("npu::npu_sparse_flash_attention", [*small, *caches, selection], [tensor("", 4, 4, 512)])
    assert op.matmul_flops == 2 * pairs * 4 * (576 + 512)
    assert op.memory_bytes == pairs * 1152 + 16 * (576 + 512) * 2 + 4 * 2048 * 4 + 16


@pytest.mark.parametrize(("dtype", "row"), [(torch.bfloat16, 256), (torch.int8, 130)])
def test_the_indexer_reads_every_key_once_for_a_request(dtype, row):
    def indexer(context):
        inputs = [tensor("query", 4, 16, 128, dtype=dtype), tensor("key", 9999, 16, 1, 128, dtype=dtype)]
        inputs += [lengths("actual_seq_lengths_query", 4), lengths("actual_seq_lengths_key", context)]
        inputs += [tensor("key_dequant_scale", 9999, 16, 1, dtype=torch.float16)] * (dtype == torch.int8)
        return ops("npu::npu_lightning_indexer", inputs, [tensor("", 4, 1, 1008, dtype=torch.int32)])[0]

    assert indexer(5000).memory_bytes - indexer(4000).memory_bytes == 1000 * row
    assert indexer(5000).matmul_flops == 2 * (4997 + 4998 + 4999 + 5000) * 16 * 128


@pytest.mark.parametrize(("queries", "width", "slots"), [(1, 2048, 2048), (24, 512, 512), (25, 2048, 4096)])
def test_sparse_attention_takes_as_long_as_its_busiest_core(queries, width, slots):
    inputs = [tensor("query", queries, 4, 512), tensor("sparse_indices", queries, 1, width, dtype=torch.int32)]
    inputs += [lengths("actual_seq_lengths_query", queries), lengths("actual_seq_lengths_kv", 9000)]
    assert ops("_C_ascend::npu_sparse_flash_attention", inputs, [tensor("", queries, 4, 512)])[0].slots == slots


@pytest.mark.parametrize(
    ("mode", "pairs", "rows"), [(0, 256 * 8192, 8192), (3, 128 * 16256, 8192), (4, 256 * 1152, 1407)]
)
def test_dense_attention_computes_the_pages_that_its_mask_touches(mode, pairs, rows):
    inputs = [tensor("query", 256, 4, 512), tensor("query_rope", 256, 4, 64), tensor("key", 99, 128, 512)]
    options = {"actual_seq_lengths": [256], "actual_seq_lengths_kv": [8192], "num_key_value_heads": 1}
    inputs, outputs = [*inputs, tensor("block_table", 1, 64)], [tensor("", 256, 4, 512)]
    (op,) = ops("npu::npu_fused_infer_attention_score", inputs, outputs, sparse_mode=mode, pre_tokens=1023, **options)
    assert op.matmul_flops == 2 * pairs * 4 * (576 + 512)
    assert op.memory_bytes == rows * 1152 + 1024 * (576 + 512) * 2


def test_one_token_reads_eight_experts():
    (op,) = ops("npu::npu_grouped_matmul", [tensor("x", 12, 64), tensor("weight", 256, 64, 32)], [tensor("", 12, 32)])
    assert (op.matmul_flops, op.groups) == (pytest.approx(2 * 8 * 64 * 32), 256)
    assert op.memory_bytes == pytest.approx(2 * 8 * (64 * 32 + 64 + 32))


def test_only_ops_that_are_told_the_routed_rows_skip_the_others():
    rows, picks = tensor("x", 12000, 1024), tensor("expert_idx", 1000, 12, dtype=torch.int32)
    _, told, untold = works(
        kernel("npu::npu_moe_init_routing_v2", [tensor("x", 1000, 1024), picks], [rows], active_expert_range=[32, 64]),
        kernel("npu::npu_clipped_swiglu", [rows, lengths("group_index", 0)], [rows]),
        kernel("npu::npu_swiglu", [rows], [rows]),
    )
    assert told.memory_bytes / untold.memory_bytes == pytest.approx(ROUTING.rows(1000, 32) / 12000, rel=0.01)


@pytest.mark.parametrize(("tokens", "held"), [(1, 32), (4, 256), (16, 32), (256, 128), (256, 32)])
def test_the_busiest_ranks_experts_and_rows_agree_with_drawing_them(tokens, held):
    draw, trials = random.Random(0), 2000 // tokens + 10

    def busiest(count):
        picked = [expert for _ in range(tokens) for expert in draw.sample(range(384), 12)]
        return max(count([expert for expert in picked if expert // held == rank]) for rank in range(256 // held))

    for modelled, count in ((ROUTING.experts_read, lambda own: len(set(own))), (ROUTING.rows, len)):
        assert modelled(tokens, held) == pytest.approx(sum(busiest(count) for _ in range(trials)) / trials, rel=0.05)
