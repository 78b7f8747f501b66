import pytest
import torch
from safetensors.torch import load_file

from longcat_ascend.reference import load, matmul
from longcat_ascend.reference import model as blocks
from tests.reference.cases import CASES, GOLDENS, NEW_TOKENS, prompt_of, write_case

GOLDEN = load_file(GOLDENS)
PROMPT = prompt_of("default")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_case(tmp_path_factory.mktemp("default"), "default")


@pytest.mark.parametrize("expand", [True, False], ids=["expanded", "absorbed"])
@pytest.mark.parametrize("case", CASES)
def test_agrees_with_the_modeling_file(tmp_path, monkeypatch, case, expand):
    monkeypatch.setattr(blocks.Attention, "_expanding_is_cheaper", lambda self, segment: expand)
    model, prompt = load(write_case(tmp_path, case)), prompt_of(case)
    torch.testing.assert_close(model.logits(prompt), GOLDEN[f"{case}.logits"], rtol=0, atol=1e-4)
    torch.testing.assert_close(model.draft_logits(prompt), GOLDEN[f"{case}.draft_logits"], rtol=0, atol=1e-4)
    assert model.generate(prompt, NEW_TOKENS) == GOLDEN[f"{case}.greedy"].tolist()


@pytest.mark.parametrize(
    "mistake",
    [{"index_init_tokens": 3}, {"index_local_tokens": 11}, {"index_local_tokens": 13}, {"eos_token_id": None}],
    ids=["a dropped sink", "window too short", "window too long", "hash ignores EOS"],
)
def test_the_goldens_catch(tmp_path, mistake):
    ignores_eos = "eos_token_id" in mistake
    model = load(write_case(tmp_path, "default", **({} if ignores_eos else mistake)))
    if ignores_eos:
        model.embedding.hash.stops.fill_(-1)
    assert (model.logits(PROMPT) - GOLDEN["default.logits"]).abs().max() > 0.1
    assert (model.draft_logits(PROMPT) - GOLDEN["default.draft_logits"]).abs().max() > 0.1


def test_bfloat16_is_near_float32_and_keeps_its_choices_in_float32(folder):
    model = load(folder, torch.bfloat16)
    logits = model.logits(PROMPT)
    assert logits.dtype == model.draft_logits(PROMPT).dtype == torch.bfloat16
    assert 0.005 < (logits - GOLDEN["default.logits"]).abs().amax(dim=1).median() < 0.2
    x, attention = model.embedding(torch.tensor(PROMPT)), model.layers[0].self_attn[0]
    assert model.layers[0].mlp.router(x).weights.dtype == torch.float32
    assert attention.indexer.scores(x, attention.query_latent(x), slice(None)).dtype == torch.float32


@pytest.mark.parametrize(
    ("path", "inputs"),
    [
        ("embedding", 1),
        ("layers.1", 1),
        ("layers.1.self_attn.0", 1),
        ("layers.1.self_attn.0.indexer", 2),
        ("layers.1.self_attn.1", 2),
        ("layers.0.mlps.1", 1),
        ("layers.0.mlp", 1),
        ("layers.0.mlp.router", 1),
        ("mtp", 3),
        ("mtp.layers.0.self_attn.indexer", 2),
        ("mtp.layers.0.transformer_layer.mlp", 1),
    ],
)
def test_a_block_alone_gives_what_it_gave_inside_the_model(folder, path, inputs):
    model, calls = load(folder), []
    block = model.get_submodule(path)
    block.register_forward_hook(lambda _, arguments, output: calls.append((arguments, output)))
    model.draft_logits(PROMPT)
    arguments, output = calls[-1]
    torch.testing.assert_close(block(*arguments[:inputs]), output, rtol=0, atol=0)


def test_the_selection_is_sinks_window_and_best_scores(folder):
    model = load(folder)
    x, attention = model.embedding(torch.tensor(PROMPT)), model.layers[0].self_attn[0]
    scores = attention.indexer.scores(x, attention.query_latent(x), slice(None))
    for t, row in enumerate(attention(x)[1].tolist()):
        if t < 32:
            expected = [-1] * (31 - t) + list(range(t + 1))
        else:
            best = (scores[t, 4 : t - 11].topk(16).indices + 4).tolist()
            expected = [*range(4), *sorted(best), *range(t - 11, t + 1)]
        assert sorted(row) == expected


def test_the_moe_follows_a_given_routing(folder):
    moe, x = load(folder).layers[0].mlp, torch.randn(2, 96, generator=torch.Generator().manual_seed(0))
    routing = torch.tensor([[3, 16], [23, 17]]), torch.tensor([[0.5, 2.0], [1.0, 3.0]])
    torch.testing.assert_close(moe(x, routing), torch.stack([0.5 * moe.experts[3](x[0]) + 2 * x[0], 4 * x[1]]))


def test_an_ignored_token_takes_its_word_alone_and_ends_the_ngrams_after_it(tmp_path):
    model = load(write_case(tmp_path, "longcat_2", oe_ignore_tokens="10:20"))
    config, tensor = model.config, model.weights.get
    expected, run = [], []  # `run` holds the tokens since the last stop, newest first
    for token in PROMPT:
        run.insert(0, token)
        parts = [tensor("model.embed_tokens.weight")[token]]
        for i in range(0 if 10 <= token < 20 else 16):
            row = sum(t * 48**d for d, t in enumerate(run[: 2 + i // 4])) % (int(3.567 * 48) + 2 * i + 1)
            parts.append(tensor(f"model.oe_embed_proj{i}.weight") @ tensor(f"model.oe_embed_tokens{i}.weight")[row])
        expected.append(sum(parts) / len(parts))
        run = [] if token == config.eos_token_id or 10 <= token < 20 else run
    assert {*PROMPT} & {*config.oe_ignore_tokens}
    torch.testing.assert_close(model.embedding(torch.tensor(PROMPT)), torch.stack(expected))


def test_large_products_equal_torchs_own():
    generator = torch.Generator().manual_seed(0)
    x, weight = torch.randn(1024, 2048, generator=generator)[:, ::2], torch.randn(2048, 1024, generator=generator)
    torch.testing.assert_close(matmul.linear(x, weight), x @ weight.T, rtol=0, atol=1e-3)
