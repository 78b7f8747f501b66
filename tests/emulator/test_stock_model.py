"""The outside check: vllm-ascend's own DeepSeek-V3.2 works on real cards, so it must be right on the emulator."""

import pytest
import torch
from transformers import AutoModelForCausalLM, DeepseekV32Config

from tests.engine import Engine, Request, random_prompt

pytestmark = pytest.mark.emulator

SIZES = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "max_position_embeddings": 512,
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 96,
    "index_topk": 32,
    "moe_intermediate_size": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",  # transformers assumes these; vLLM reads them
}
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}  # its default needs Huawei's compiler


def random_model(folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(DeepseekV32Config(**SIZES), attn_implementation="eager").eval()
    for name, weight in model.state_dict().items():
        spread = 0.1 if weight.dim() == 1 else weight.shape[-1] ** -0.5
        weight.normal_(1 if name.endswith("norm.weight") else 0, spread)
    model.save_pretrained(folder)
    return model.requires_grad_(False)


def replays_while_generating(llm):
    from vllm import SamplingParams

    from longcat_ascend.emulator import trace

    with trace.record() as events:
        llm.generate({"prompt_token_ids": [3, 4]}, SamplingParams(max_tokens=3, ignore_eos=True), use_tqdm=False)
    return sum(event.kind == "replay" for event in events)


@pytest.mark.parametrize(
    "chip, cards",
    [("A2", 1), pytest.param("A3", 1, marks=pytest.mark.full), pytest.param("A2", 2, marks=pytest.mark.full)],
)
def test_stock_deepseek_gives_transformers_logprobs(chip, cards, tmp_path, monkeypatch):
    model = random_model(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    # Shorter than top-k, longer than it, and longer than both a cache page and a prefill chunk.
    requests = [Request(random_prompt(length, 0), 6) for length in (5, 50, 150)]
    options = {"compilation_config": GRAPHS, "tensor_parallel_size": cards, "worker_extension_cls": ""}
    with Engine(tmp_path / "model", chip=chip, **options) as engine:
        answers = engine.answer(requests)
        assert cards > 1 or engine.call(replays_while_generating) == 2
    assert [len(answer.logprobs) for answer in answers] == [6] * 3
    for answer in answers:
        expected = model(torch.tensor([answer.prompt + answer.tokens])).logits[0].log_softmax(-1)
        for position, row in answer.logprobs.items():
            assert list(row.values()) == pytest.approx(expected[position, list(row)].tolist(), abs=1e-4)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
