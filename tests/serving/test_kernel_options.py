"""Other kernel options, dtypes and sizes, each on an engine of its own."""

from dataclasses import fields

import pytest
import torch

from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.reference import load
from longcat_ascend.spec.kernel_options import KernelOptions, variable
from tests.engine import DTYPE, Engine, Request, assert_exact, assert_within_noise, random_prompt

FALLBACKS = {variable(field.name): "off" for field in fields(KernelOptions)}
full = pytest.mark.full


def mixed(lengths, new_tokens=4):
    return [Request(random_prompt(length, "paths"), new_tokens) for length in lengths]


@pytest.mark.parametrize(
    ("environment", "eager"),
    [(FALLBACKS, False), pytest.param(FALLBACKS, True, marks=full), pytest.param({}, True, marks=full)],
    ids=["fallbacks-graph", "fallbacks-eager", "default-eager"],
)
def test_kernel_options_are_exact(small, small_reference, environment, eager):
    with Engine(small, environment, enforce_eager=eager) as engine:
        assert_exact(small_reference, engine.answer(mixed([1, 15, 62, 79, 126, 129, 254, 300])))


def test_real_selection_sizes_in_eager_mode(tmp_path):
    write_random(tmp_path, index_topk=2048, index_local_tokens=1024, num_layers=1)
    sizes = {"max_model_len": 2560, "max_num_batched_tokens": 1100, "num_gpu_blocks_override": 48}
    with Engine(tmp_path, enforce_eager=True, **sizes) as engine:
        assert_exact(load(tmp_path), engine.answer(mixed([2046, 2300, 1039])))


@full
@pytest.mark.parametrize(
    "sizes",
    [
        {"index_topk": 40, "index_init_tokens": 4, "index_local_tokens": 7, "eos_token_id": 9, "oe_neighbor_num": 3},
        {"index_topk": 48, "index_init_tokens": 32, "index_local_tokens": 16, "num_attention_heads": 1},
        {"index_topk": 33, "index_init_tokens": 0, "index_local_tokens": 0, "hidden_size": 384, "q_lora_rank": 192},
        {"index_topk": 2048, "index_local_tokens": 1024, "num_layers": 1},
    ],
    ids=["odd-sinks", "nothing-scored", "nothing-forced", "real-selection"],
)
def test_other_checkpoints_need_no_option(tmp_path, sizes):
    write_random(tmp_path, seed=3, **sizes)
    with Engine(tmp_path, defaults={"dtype": DTYPE, "skip_tokenizer_init": True}) as engine:
        topk = sizes["index_topk"]
        assert_exact(load(tmp_path), engine.answer(mixed([2, topk - 2, topk + 100])))


@pytest.mark.parametrize("environment", [{}, pytest.param(FALLBACKS, marks=full)], ids=["default", "fallbacks"])
def test_bfloat16_is_the_default_and_as_close_as_the_reference_in_it(small, small_reference, environment):
    requests = [Request(random_prompt(n, "bf16"), 8, sampling={"prompt_logprobs": 4}) for n in (100, 300)]
    with Engine(small, environment, dtype="auto", max_model_len=None) as engine:
        answers = engine.answer(requests)
        assert engine.call(dtype_and_context) == (torch.bfloat16, 31 * 128)  # all pages but vLLM's null one
    ours, noise = assert_within_noise(small_reference, answers)
    print(f"mean and median error: {ours.mean()}, {ours.median()}; reference: {noise.mean()}, {noise.median()}")
    assert ours.mean() <= 2 * noise.mean()


def dtype_and_context(llm):
    return llm.model_config.dtype, llm.model_config.max_model_len
