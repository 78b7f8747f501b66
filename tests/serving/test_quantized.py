"""W8A8, the int8 caches and host tables together, in graphs and with MTP. With -s, it prints the docs' figures."""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch
from tokenizers import Tokenizer

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.quantize import quantize
from longcat_ascend.reference import load
from longcat_ascend.toy import CONVERSATIONS, toy_checkpoint
from longcat_ascend.toy.tokenizer import EOS, render_prompt
from tests.engine import Engine, Request, errors, random_prompt
from tests.model.contexts import context_of_checkpoint

full = pytest.mark.full


class Combination(NamedTuple):
    weights: str
    tables: str
    kv_cache: str
    indexer_cache: str
    prolog: str
    ranks: int


PLAIN = Combination("bf16", "device", "auto", "auto", "on", 1)
SMALLEST = Combination("w8a8", "host", "int8", "int8", "on", 1)
COMBINATIONS = [  # every pair of settings meets in one of these
    PLAIN,
    SMALLEST,
    SMALLEST._replace(tables="device"),
    Combination("w8a8", "device", "auto", "auto", "on", 2),
    Combination("w8a8", "host", "auto", "int8", "off", 2),
    Combination("w8a8", "device", "int8", "auto", "off", 1),
    Combination("bf16", "host", "int8", "auto", "on", 2),
    Combination("bf16", "device", "int8", "int8", "off", 2),
]


def name(combination):
    return "-".join(map(str, combination))


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """What one engine of a combination does with the toy: started once, however many tests ask."""
    toy = toy_checkpoint()
    folders = {"bf16": toy, "w8a8": quantize(toy, tmp_path_factory.mktemp("w8a8"), attention="int8").folder}
    tokenizer = Tokenizer.from_file(str(toy / "tokenizer.json"))
    prompts = [tokenizer.encode(render_prompt(conversation)).ids for conversation in CONVERSATIONS]
    wanted = [tokenizer.encode(conversation.answer + EOS).ids for conversation in CONVERSATIONS]

    @functools.cache
    def serve(combination):
        with Engine(
            folders[combination.weights],
            {"LONGCAT_ASCEND_NGRAM_TABLES": combination.tables, "LONGCAT_ASCEND_PROLOG": combination.prolog},
            dtype="bfloat16",
            tensor_parallel_size=combination.ranks,
            kv_cache_dtype=combination.kv_cache,
            attention_config={"indexer_kv_dtype": combination.indexer_cache},
            speculative_config={"method": "mtp", "num_speculative_tokens": 3},
        ) as engine:
            engine.workers("count_replays")
            recited = engine.answer([Request(p, len(answer)) for p, answer in zip(prompts, wanted, strict=True)])
            accepted = engine.count("spec_decode_num_accepted_tokens") / engine.count("spec_decode_num_draft_tokens")
            scoring = [Request(random_prompt(250, seed), sampling={"prompt_logprobs": 8}) for seed in range(2)]
            scored, replays = engine.answer(scoring), engine.workers("counted_replays")
        return SimpleNamespace(
            recites=[answer.tokens for answer in recited] == wanted,
            accepted=accepted,
            replays=replays,
            logprobs=[answer.logprobs for answer in recited + scored],
            error=errors(load(toy), scored).mean().item(),
        )

    return serve


@pytest.mark.parametrize(
    "combination", [c if c == SMALLEST else pytest.param(c, marks=full) for c in COMBINATIONS], ids=name
)
def test_the_toys_answers_are_unchanged(served, combination):
    result = served(combination)
    assert result.recites
    assert result.accepted > 0.9  # a broken MTP head would only be slow
    assert [sorted(rank) for rank in result.replays] == [["draft", "main", "prefill"]] * combination.ranks


@full
@pytest.mark.parametrize("combination", COMBINATIONS[1:], ids=name)
def test_the_error_is_at_most_three_times_bfloat16s(served, combination):
    error, plain = served(combination).error, served(PLAIN).error
    print(f"\n{name(combination)}: {error:.4f}, {error / plain:.2f} times bfloat16's {plain:.4f}")
    assert error <= 3 * plain


@full
def test_host_tables_change_no_bit(served):
    assert served(SMALLEST).logprobs == served(SMALLEST._replace(tables="device")).logprobs


def scored_keys(folder, dtype, int8, hidden, latents):
    """What the first indexer picks, beside sinks and window, for as many last positions as there are `latents`."""
    context, length = context_of_checkpoint(Checkpoint.open(folder), dtype, int8_indexer_cache=int8), len(hidden)
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm_ascend.ascend_config import init_ascend_config

    from longcat_ascend.model.attention.indexer import Indexer
    from longcat_ascend.model.attention.paged_cache import PAGE, PagedBatch, PagedCache
    from longcat_ascend.model.attention.step import StepPlanner
    from longcat_ascend.model.parallel import TokenLayout

    vllm_config = VllmConfig()
    init_ascend_config(vllm_config)
    with set_current_vllm_config(vllm_config):
        indexer, planner = Indexer(context, "model.layers.0.self_attn.0.indexer"), StepPlanner(context)
    for cache in (module for module in indexer.modules() if isinstance(module, PagedCache)):
        cache.kv_cache = (torch.zeros(length // PAGE, PAGE, 1, cache.width, dtype=cache.dtype, device="npu"),)
    for positions in torch.arange(length).split(length - len(latents)):
        new, known = torch.tensor([[len(positions)], [positions[-1] + 1]], dtype=torch.int32).npu()
        pages = torch.arange(length // PAGE, dtype=torch.int32)[None].npu()
        step = planner(
            PagedBatch(new, known, pages, positions.int().npu(), length), positions.npu(), TokenLayout(len(positions))
        )
        gates = indexer.write_cache(hidden[positions].to("npu", dtype), step)
    return indexer(latents.to("npu", dtype), gates, step)[:, 0, : planner.selection.scored].tolist()


@pytest.mark.emulator
@pytest.mark.parametrize("length", [8192, pytest.param(131_072, marks=full)])
def test_the_int8_indexer_keeps_95_percent_of_the_scored_keys(tmp_path, length):
    """At the published head sizes and top-K, against float32, with W8A8's error in the queries too."""
    original = write_random(tmp_path / "float", "narrow", num_layers=1)
    config, generator = Checkpoint.open(original).config, torch.Generator().manual_seed(0)
    hidden = torch.randn(length, config.hidden_size, generator=generator)
    latents = torch.randn(32, config.q_lora_rank, generator=generator)
    exact = scored_keys(original, torch.float32, False, hidden, latents)
    rounded = scored_keys(
        quantize(original, tmp_path / "w8a8", attention="int8").folder, torch.bfloat16, True, hidden, latents
    )
    kept = torch.tensor([len({*a} & {*b}) / len(a) for a, b in zip(exact, rounded, strict=True)])
    print(f"\n{length} tokens: kept {kept.mean():.2%} on average, {kept.min():.2%} at least")
    assert kept.min() >= 0.95
    assert kept.mean() < 1
