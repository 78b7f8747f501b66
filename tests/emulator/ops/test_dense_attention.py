import pytest
import torch

from tests.emulator.ops.calls import Paged, bf16, close, limits, randn, refuses, run

NAME, SCALE = "npu_fused_infer_attention_score", 0.06


def arguments(paged, dtype=torch.float32):
    rows, (pages, page_size, _) = int(paged.ends[-1]), paged.shape
    latent = randn(pages, 1, page_size, 512, dtype=dtype)
    return {
        "query": randn(rows, 4, 512, dtype=dtype),
        "query_rope": randn(rows, 4, 64, dtype=dtype),
        "key": latent,
        "value": latent,
        "key_rope": randn(pages, 1, page_size, 64, dtype=dtype),
        "atten_mask": torch.ones(2048, 2048, dtype=torch.int8).triu(1),
        "block_table": paged.table,
        "block_size": page_size,
        "actual_seq_lengths": paged.ends.tolist(),
        "actual_seq_lengths_kv": paged.lengths.tolist(),
        "num_heads": 4,
        "num_key_value_heads": 1,
        "scale": SCALE,
        "input_layout": "TND",
        "sparse_mode": 3,
    }


@pytest.mark.parametrize("window", [None, 1, 9])
def test_each_query_attends_to_the_keys_up_to_its_own_or_to_a_band_of_them(window):
    paged = Paged([(40, 40), (1, 70), (0, 9), (4, 33)])
    call = arguments(paged) | ({"sparse_mode": 4, "pre_tokens": window - 1, "next_tokens": 0} if window else {})
    out, lse = run(NAME, **call, softmax_lse_flag=True)
    cache = paged.unpaged(torch.cat([call["key"], call["key_rope"]], -1).transpose(1, 2))
    for row, request, seen in paged.queries():
        keys = cache[request, max(seen - (window or seen), 0) : seen]
        scores = SCALE * torch.cat([call["query"][row], call["query_rope"][row]], -1).double() @ keys.T
        close(out[row], scores.softmax(-1) @ keys[:, :512])
        close(lse[row, :, 0], scores.logsumexp(-1))


@limits(
    ({"sparse_mode": 2}, "sparse_mode must be"),
    ({"atten_mask": None}, "atten_mask is required"),
    ({"atten_mask": lambda mask: 1 - mask}, "must fit the causal rule"),
    ({"actual_seq_lengths": [1]}, "must run up to the query's rows"),
    ({"actual_seq_lengths_kv": [2000]}, "block_table must have shape"),
    ({"key": lambda key: key.to(torch.int8)}, "key must be torch.bfloat16"),
    ({"antiquant_scale": torch.ones(1)}, "antiquant_scale must be None"),
)
def test_limits(changes, message):
    refuses(NAME, arguments(Paged([(2, 20)]), bf16), changes, message)
