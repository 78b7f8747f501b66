"""A 32 GB device survives its worst step: every request sampled with drafts, beside a prompt's logprobs."""

from dataclasses import replace

import pytest

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.checkpoint.synthetic import write_sparse
from longcat_ascend.emulator.settings import Settings
from longcat_ascend.spec.chips import CHIPS, GIB
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.memory import MemoryBudget
from tests.engine import Engine

CANN_CONTEXT = int(0.41 * GIB)  # from a user's log; the emulator has none
ONE_LAYER = PUBLISHED | {"num_layers": 1}
DEVICE = CHIPS["A2-32GB"].usable_bytes


def _worst_steps(llm):
    from vllm import SamplingParams

    sampled = SamplingParams(max_tokens=2, top_p=0.9, top_k=50, logprobs=1, detokenize=False)
    prompts = [{"prompt_token_ids": [5, 6]}] * 255 + [{"prompt_token_ids": [5] * 1100}]
    return len(
        llm.generate(prompts, [sampled] * 255 + [SamplingParams(max_tokens=1, prompt_logprobs=1, detokenize=False)])
    )


@pytest.mark.full
@pytest.mark.emulator
def test_a_small_device_keeps_room_for_a_full_batch_with_drafts(tmp_path):
    graphs = {"decode_cudagraph_capture_request_sizes": [256], "prefill_cudagraph_capture_token_sizes": [1024]}
    options = EngineSpec(draft_tokens=3).vllm_options() | {"skip_tokenizer_init": True, "compilation_config": graphs}
    options["worker_extension_cls"] = "tests.memory_probe.MemoryProbe"
    device = Settings(memory_bytes=DEVICE, shapes_only=True).variables()
    with Engine(write_sparse(tmp_path, ONE_LAYER), device, defaults=options) as engine:
        assert engine.call(_worst_steps) == 256
        [found] = engine.workers("memory")
    print({name: f"{(DEVICE - found[name]) / GIB:.2f} GiB free" for name in ("allocated", "peak")})
    assert found["peak"] + CANN_CONTEXT < DEVICE


def test_only_a_small_device_gives_up_cache_for_it():
    small = MemoryBudget(LongcatConfig.from_dict(PUBLISHED), EngineSpec(4, draft_tokens=3), DEVICE)
    logits = 256 * 4 * PUBLISHED["vocab_size"] * 10
    free_when_idle = DEVICE - small.room_for_cache() - sum(small.weights().values()) - small.request_state()
    assert small.reserve() > 0
    assert free_when_idle > logits + small.activations() + CANN_CONTEXT
    assert replace(small, device_bytes=CHIPS["A2"].usable_bytes).reserve() == 0
