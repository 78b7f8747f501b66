"""The nearest thing to real input: one layer at the published widths, with a sibling's real tokenizer and template."""

import gzip
import json
import shutil
from pathlib import Path

import openai
import pytest
import torch

from longcat_ascend.accuracy.scores import TOP, Scores, difference
from longcat_ascend.checkpoint.presets import PRESETS, PUBLISHED
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.comparison import Judge, Precision, quantiles
from longcat_ascend.emulator import settings
from longcat_ascend.host import local_server
from longcat_ascend.quantize import quantize
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.launch import SERVED_NAME, serve_command

REAL = Path(__file__).parents[3] / "shared/real/flash-lite"
SIZES = {key: PUBLISHED[key] for key in PRESETS["wide"]} | {"num_layers": 1, "oe_vocab_size_ratio": 0.25}
NEW_TOKENS = 12
pytestmark = [pytest.mark.full, pytest.mark.skipif(not REAL.exists(), reason="needs a real tokenizer and template")]


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = write_random(tmp_path_factory.mktemp("real") / "bfloat16", "wide", **SIZES)
    (folder / "tokenizer.json").write_bytes(gzip.decompress((REAL / "tokenizer.json.gz").read_bytes()))
    shutil.copy(REAL / "chat_template.jinja", folder)
    special = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<longcat_s>", "eos_token": "</longcat_s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(special))
    yield folder
    shutil.rmtree(folder.parent)


def ask(folder, log):
    """A long conversation with a tool that has no description, through the `openai` client."""
    sizes = {"max_model_len": 2560, "max_num_seqs": 1, "max_num_batched_tokens": 512}
    port, graphs = local_server.free_port(), {"prefill_cudagraph_capture_token_sizes": [512]}
    command = serve_command(str(folder), EngineSpec(draft_tokens=3, **sizes))
    command += ["--host", local_server.HOST, "--port", str(port), "--num-gpu-blocks-override", "24"]
    command += ["--compilation-config", json.dumps(graphs)]
    device = settings.Settings(memory_bytes=16 << 30).variables() if settings.active() else {}
    days = "".join(f"Day {day}: 北京 had {day * 7 % 31} degrees. " for day in range(170))
    turns = [("user", days), ("assistant", "Noted."), ("user", "Which day was the warmest?")]
    with local_server.started(command, port, log, device) as server:
        server.wait_until_healthy(1800)
        client = openai.OpenAI(
            base_url=f"{server.url}/v1", api_key="none", max_retries=0, timeout=1800,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )  # fmt: skip
        reply = client.chat.completions.create(
            model=SERVED_NAME,
            messages=[{"role": role, "content": content} for role, content in turns],
            tools=[{"type": "function", "function": {"name": "look_up"}}],
            max_tokens=NEW_TOKENS,
            temperature=0,
            logprobs=True,
            top_logprobs=TOP,
            extra_body={"return_token_ids": True, "return_tokens_as_token_ids": True, "ignore_eos": True},
        )
        metrics = local_server.session().get(f"{server.url}/metrics").text
    assert any(
        float(line.split()[-1]) for line in metrics.splitlines() if line.startswith("vllm:spec_decode_num_drafts_t")
    )
    return reply


def next_token_scores(model, tokens):
    """At the last `NEW_TOKENS` positions."""
    hidden = model.embedding(torch.tensor(tokens[:-1]))
    for layer in model.layers:
        hidden = layer(hidden)
    return Scores.computed(model.lm_head, model.norm(hidden[-NEW_TOKENS:]), torch.tensor(tokens[-NEW_TOKENS:]))


@pytest.mark.parametrize("weights", ["bfloat16", "w8a8"])
def test_it_answers_the_openai_client_and_agrees_with_the_reference_past_the_top_k(original, tmp_path, weights):
    checkpoint = quantize(original, original.with_name(weights)) if weights == "w8a8" else Checkpoint.open(original)
    reply = ask(checkpoint.folder, tmp_path / "log")
    [choice], log = reply.choices, (tmp_path / "log").read_text()
    assert len(reply.prompt_token_ids) > PUBLISHED["index_topk"] and choice.message.content
    assert "Graph capturing finished" in log and "incorrect tokenization" not in log

    steps = choice.logprobs.content
    rows = [{int(top.token.removeprefix("token_id:")): top.logprob for top in step.top_logprobs} for step in steps]
    judge = Judge(checkpoint, Precision(weight_format=checkpoint.weight_format), stream=True)
    exact, twin = (next_token_scores(m, reply.prompt_token_ids + choice.token_ids) for m in (judge.exact, judge.twin))
    errors, noise = difference(Scores.reported(rows, choice.token_ids), exact).errors, difference(twin, exact).errors
    print(f"{weights}: {len(reply.prompt_token_ids)} tokens, error {errors.mean():.4f}, noise {noise.mean():.4f}")
    assert quantiles.excess(errors, noise) <= 1
