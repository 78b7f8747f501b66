"""Run with -s for the figures in docs/checkpoints.md."""

import functools
import json
from pathlib import Path

import numpy
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import REPORT_FILE
from longcat_ascend.checkpoint.layout import linear_modules, tensor_specs
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.checkpoint.reader import BrokenCheckpoint, Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.checkpoint.weight_format import BFLOAT16, W8A8, group_of
from longcat_ascend.cli import main
from longcat_ascend.errors import UserError
from longcat_ascend.quantize import quantize
from longcat_ascend.quantize.damage import Int8Activations
from longcat_ascend.quantize.recipe import Int8Recipe, choose_format
from longcat_ascend.quantize.samples import MOST_TOKENS, calibration_sample, held_out_sample
from longcat_ascend.quantize.smoothing import sites, stages
from longcat_ascend.reference import Reference, load
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.memory import MemoryBudget
from tests.checkpoint.edits import put_tensor
from tests.engine import random_prompt
from tests.quantize import outliers
from tests.quantize.outliers import plant

PROMPTS = [random_prompt(250, seed) for seed in range(2)]
# Wide enough for an outlier to cost what it does in `small`, and quicker.
QUICK = {"hidden_size": 256, "q_lora_rank": 128, "kv_lora_rank": 128, "expert_ffn_hidden_size": 128, "v_head_dim": 96}
QUICK |= {"index_topk": 512}  # with a top-K of 32, flipped keys would hide all other error
SMALL = pytest.param("small", marks=pytest.mark.full)


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    @functools.cache
    def checkpoint_and_error(size):
        folder = tmp_path_factory.mktemp(size)
        source = write_random(folder, "tiny", **QUICK) if size == "quick" else write_random(folder, size)
        return source, error(source, quantize(source, tmp_path_factory.mktemp("w8a8")))

    return checkpoint_and_error


def error(source, quantized):
    """The mean logprob error, with weights and activations in int8."""
    models = load(source), Reference(Int8Activations(quantized, torch.float32))
    exact, found = (torch.cat(model.batch_logits(PROMPTS)).log_softmax(dim=1) for model in models)
    return float((found - exact).abs().mean())


def only_rounded(source, folder):
    """As release 0.1.0 did it."""
    try:
        return quantize(source, folder, calibrate=False, attention="int8")
    except BrokenCheckpoint:
        (folder / REPORT_FILE).unlink()
        return Checkpoint.open(folder)


@pytest.mark.parametrize("size", ["quick", SMALL])
def test_without_outliers_all_is_int8_and_no_worse_than_rounding(clean, tmp_path, size):
    source, calibrated = clean(size)
    rounded = error(source, only_rounded(source, tmp_path / "rounded"))
    print(f"\n{size}, no outliers: {rounded:.4f} -> {calibrated:.4f}")
    assert calibrated <= 1.02 * rounded
    assert quantize(source, tmp_path / "w8a8").weight_format == W8A8


@pytest.mark.parametrize("size", ["quick", SMALL])
@pytest.mark.parametrize("kind", outliers.KINDS)
def test_outliers_cost_at_most_half_as_much_again(clean, tmp_path, kind, size):
    source, without = clean(size)
    source = plant(source, tmp_path / "outliers", kind)
    quantized = quantize(source, tmp_path / "w8a8")
    rounded, calibrated = error(source, only_rounded(source, tmp_path / "rounded")), error(source, quantized)
    print(
        f"\n{size}, {kind.__name__}: {rounded:.4f} -> {calibrated:.4f}, {calibrated / without:.2f} times no outliers'"
    )
    assert calibrated <= 1.5 * without
    assert calibrated < 0.7 * rounded
    assert (quantized.weight_format == W8A8) == (kind != outliers.cancelling_lanes)


@pytest.mark.parametrize(("choice", "floats"), [("auto", ["qkv"]), ("int8", []), ("bfloat16", ["o", "qkv"])])
def test_sharp_attention_is_int8_only_on_request(clean, tmp_path, choice, floats):
    source = plant(clean("quick")[0], tmp_path / "sharp", outliers.sharp_attention)
    main(["quantize", str(source), str(tmp_path / "w8a8"), "--attention", choice])
    kept = json.loads((tmp_path / "w8a8" / REPORT_FILE).read_text())["bfloat16"]
    assert sorted(group.rpartition(".")[2] for group in kept) == sorted(f"{name}_proj" for name in floats * 5)


@pytest.mark.full
def test_sharp_attention_costs_less_than_half_of_what_rounding_does(clean, tmp_path):
    source = plant(clean("small")[0], tmp_path / "sharp", outliers.sharp_attention)
    rounded = error(source, only_rounded(source, tmp_path / "rounded"))
    calibrated = error(source, quantize(source, tmp_path / "w8a8"))
    print(f"\nsmall, sharp_attention: {rounded:.4f} -> {calibrated:.4f}")
    assert calibrated < rounded / 2


def test_an_expert_that_no_token_chooses_is_smoothed_too(clean, tmp_path):
    source = plant(clean("quick")[0], tmp_path / "outliers", outliers.up_rows)
    put_tensor(source, "model.layers.0.mlp.router.e_score_correction_bias", -9.0 * (torch.arange(24) == 3))
    scales = quantize(source, tmp_path / "w8a8").tensor("model.layers.0.mlp.experts.3.up_proj.weight_scale")
    assert scales.max() < 5 * scales.median()


@pytest.mark.parametrize("seed", range(3))
def test_any_smoothing_leaves_the_function_unchanged(tmp_path, seed):
    """Drafts, the indexer's choice and the identity experts included."""
    model, prompt = load(write_random(tmp_path, "tiny", seed)), random_prompt(60, seed)
    config, checkpoint, draw = model.config, model.weights.checkpoint, numpy.random.default_rng(seed)
    expected = model.logits(prompt), model.draft_logits(prompt)
    specs, every = tensor_specs(config), [site for stage in stages(config) for site in sites(config, stage)]
    assert set(filter(W8A8.is_int8, linear_modules(config))) < {reader for site in every for reader in site.readers}
    lanes = {site.source: specs[f"{site.readers[0]}.weight"].shape[1] for site in every}
    scales = {source: torch.tensor(2.0 ** draw.integers(-6, 7, count)).float() for source, count in lanes.items()}
    recipe, tensors = Int8Recipe(config, BFLOAT16, scales), {}
    for name in checkpoint.stored:
        tensors |= recipe.convert(name, checkpoint.tensor(name), slice(None))
    checkpoint.stored, checkpoint.tensor = dict.fromkeys(tensors, checkpoint.stored["lm_head.weight"]), tensors.get
    smoothed = Reference(type(model.weights)(checkpoint, torch.float32))
    torch.testing.assert_close((smoothed.logits(prompt), smoothed.draft_logits(prompt)), expected)


def test_the_published_model_fits_one_device_with_256k_even_if_every_module_suffers():
    config = LongcatConfig.from_dict(PUBLISHED)
    errors = dict.fromkeys(map(group_of, filter(W8A8.is_int8, linear_modules(config))), 1.0)
    worst = choose_format(config, errors, "auto")
    assert 0 < sum(".experts." in group for group in worst.float_groups) < 2 * config.num_layers
    engine = EngineSpec(weight_format=worst, ngram_tables="host", draft_tokens=3)
    assert MemoryBudget(config, engine, int(60.96 * 2**30)).longest_context() >= 262_144


def test_a_broken_model_exits_with_1_and_is_not_served(clean, tmp_path, capsys):
    source = plant(clean("quick")[0], tmp_path / "outliers", outliers.up_rows, outliers.up_rows)
    assert main(["quantize", str(source), str(tmp_path / "rounded"), "--no-calibration"]) == 1
    assert "BROKEN" in capsys.readouterr().out
    with pytest.raises(UserError, match="broke this model"):
        Checkpoint.open(tmp_path / "rounded")
    assert main(["quantize", str(source), str(tmp_path / "w8a8"), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report == json.loads((tmp_path / "w8a8" / REPORT_FILE).read_text())
    damage = report["damage"]
    assert 0 < damage["kl"] < 0.01 and 0.8 < damage["top1_agreement"] < 1
    assert 0.9 < damage["indexer_agreement"] < 1
    assert damage["perplexity"] == pytest.approx(damage["original_perplexity"], rel=0.02)


@pytest.mark.parametrize("factor", [-1, 0])
def test_one_ruined_indexer_breaks_the_model_though_no_prompt_is_long(clean, tmp_path, monkeypatch, factor):
    def ruin(self, name, piece, rows):
        return convert(self, name, piece * factor if "layers.1.self_attn.0.indexer.wq_b" in name else piece, rows)

    convert = Int8Recipe.convert
    monkeypatch.setattr(Int8Recipe, "convert", ruin)
    assert main(["quantize", str(clean("quick")[0]), str(tmp_path / "w8a8")]) == 1
    damage = json.loads((tmp_path / "w8a8" / REPORT_FILE).read_text())["damage"]
    assert damage["kl"] < 0.01 and damage["indexer_agreement"] < 0.2


def test_tied_index_scores_are_no_damage(tmp_path):
    source = write_random(tmp_path / "source", "tiny", num_layers=1)
    put_tensor(source, "model.layers.0.self_attn.0.indexer.weights_proj.weight", torch.zeros(16, 96))
    report = json.loads((quantize(source, tmp_path / "w8a8").folder / REPORT_FILE).read_text())
    assert report["damage"]["indexer_agreement"] == 1


@pytest.fixture
def with_tokenizer(tmp_path):
    folder = write_random(tmp_path / "source", "tiny", num_layers=1)
    tokenizer = Tokenizer(
        models.BPE({byte: n for n, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return Checkpoint.open(folder)


def test_the_damage_is_measured_on_other_text(with_tokenizer):
    calibration, held_out = calibration_sample(with_tokenizer), held_out_sample(with_tokenizer)
    assert calibration.origin == held_out.origin == "built-in text"
    assert not any(prompt in calibration.prompts for prompt in held_out.prompts)


def test_the_users_text_is_used_however_it_was_saved(with_tokenizer, tmp_path):
    path, text, samples = tmp_path / "mine.txt", "Our own words.\n我们自己的话。\n" * 20, []
    for encoding, newline in [("utf-8", "\n"), ("utf-8-sig", "\r\n")]:
        path.write_text(text, encoding, newline=newline)
        samples.append(calibration_sample(with_tokenizer, path))
    assert samples[0] == samples[1] != calibration_sample(with_tokenizer)
    assert main(["quantize", str(with_tokenizer.folder), str(tmp_path / "w8a8"), "--calibration-text", str(path)]) == 0
    assert json.loads((tmp_path / "w8a8" / REPORT_FILE).read_text())["calibration"]["text"] == "mine.txt"


@pytest.mark.parametrize("times", [1.01, 2.1, 4.6])
def test_a_long_text_fills_the_sample_from_all_through_it(with_tokenizer, tmp_path, times):
    (tmp_path / "mine.txt").write_text("".join(letter * int(times * MOST_TOKENS / 8) for letter in "abcdefgh"))
    *prompts, _ = calibration_sample(with_tokenizer, tmp_path / "mine.txt").prompts
    assert sum(map(len, prompts)) == MOST_TOKENS
    assert len({prompt[-1] for prompt in prompts}) == 8


def test_truncation_and_padding_that_the_tokenizer_stores_are_ignored(with_tokenizer, tmp_path):
    text, path = tmp_path / "mine.txt", str(with_tokenizer.folder / "tokenizer.json")
    text.write_text("Our own words. " * 50)
    expected, tokenizer = calibration_sample(with_tokenizer, text), Tokenizer.from_file(path)
    tokenizer.enable_truncation(300)
    tokenizer.enable_padding(length=2000)
    tokenizer.save(path)
    assert calibration_sample(with_tokenizer, text) == expected


def test_a_texts_length_is_counted_in_tokens(with_tokenizer, tmp_path):
    text, path = tmp_path / "mine.txt", str(with_tokenizer.folder / "tokenizer.json")
    text.write_text("字" * 100, "utf-8")
    assert calibration_sample(with_tokenizer, text).size > 300
    tokenizer = Tokenizer.from_file(path)
    tokenizer.add_tokens(["word"])
    tokenizer.save(path)
    text.write_text("word" * 100)
    with pytest.raises(UserError, match="tokens, too few"):
        calibration_sample(with_tokenizer, text)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "too few"),
        ("字".encode("gbk") * 999, "not UTF-8"),
        ("a".encode("utf-16-le") * 999, "UTF-16"),
        (b"a" * (5 << 20), "over 4 MiB"),
    ],
    ids=["empty", "GBK", "UTF-16", "huge"],
)
def test_bad_text_is_refused_before_anything_is_written(with_tokenizer, tmp_path, content, cause):
    (tmp_path / "mine.txt").write_bytes(content)
    with pytest.raises(UserError, match=f"mine.txt.*{cause}"):
        quantize(with_tokenizer.folder, tmp_path / "w8a8", calibration_text=tmp_path / "mine.txt")
    assert not (tmp_path / "w8a8").exists()


def test_a_checkpoint_in_format_2_still_opens_and_means_the_same():
    """`quantize` wrote it once, with float modules and an identity_scale. The logits are its original's."""
    stored = Path(__file__).with_name("stored") / "format-2"
    model, saved = load(stored / "w8a8"), load_file(stored / "logits.safetensors")
    assert model.weights.checkpoint.weight_format.float_groups
    assert "model.layers.0.mlp.identity_scale" in model.weights.checkpoint.stored
    assert (model.logits(saved["tokens"]) - saved["logits"]).abs().amax(dim=1).median() < 0.01
