"""Mixes of int8 and float modules, from each of the three writers, on a real engine."""

import pytest
import torch

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.quantize import quantize
from longcat_ascend.quantize.damage import Int8Activations
from longcat_ascend.reference import Reference, load
from tests.checkpoint.writers import write_compressed_tensors, write_modelslim, written_by
from tests.engine import Engine, Request, errors, random_prompt
from tests.quantize import outliers

# Each splits a group that one op takes. All else is int8, even lm_head and kv_b_proj, which the reader dequantises.
FLOAT_MODULES = [
    "*layers.0.self_attn.0.kv_a_proj_with_mqa",
    "*layers.0.self_attn.1.o_proj",
    "*layers.0.mlp.experts.3.up_proj",
    "*layers.0.mlps.0.gate_proj",
    "*layers.1.mlp.experts.*.down_proj",
    "*layers.1.mlps.1.down_proj",
    "*router*",
]


def assert_served_within_int8s_noise(original, folder, **options):
    drafts = {"method": "mtp", "num_speculative_tokens": 1}
    with Engine(folder, dtype="bfloat16", speculative_config=drafts, **options) as engine:
        answers = engine.answer([Request(random_prompt(n, 0), sampling={"prompt_logprobs": 0}) for n in (20, 200)])
    exact, twin = load(original), Reference(Int8Activations(Checkpoint.open(folder), torch.bfloat16))
    prompt = torch.tensor(answers[1].prompt)
    expected, rounded = (model.logits(prompt[:-1]).float().log_softmax(dim=1) for model in (exact, twin))
    noise = (rounded - expected).gather(1, prompt[1:, None]).abs()
    found = errors(exact, answers)
    print(f"\nmean error {found.mean():.4f}, and on the CPU {noise.mean():.4f}")
    assert found.mean() <= 1.5 * noise.mean() < 0.1


@pytest.mark.parametrize("write", [write_modelslim, write_compressed_tensors])
def test_any_mix_from_another_writer(tmp_path, write):
    original = write_random(tmp_path / "float")
    assert_served_within_int8s_noise(original, written_by(write, original, tmp_path / "w8a8", FLOAT_MODULES))


@pytest.mark.full
def test_our_own_with_outliers_on_two_ranks(tmp_path):
    kinds = outliers.attention_norms, outliers.mlp_norms, outliers.up_rows, outliers.value_rows
    original = outliers.plant(write_random(tmp_path / "clean"), tmp_path / "float", *kinds)
    quantized = quantize(original, tmp_path / "w8a8")
    assert "model.layers.0.mlp.identity_scale" in quantized.stored
    assert_served_within_int8s_noise(original, quantized.folder, tensor_parallel_size=2, enable_expert_parallel=True)
