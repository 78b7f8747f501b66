import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import LONGCAT_2_0, LONGCAT_2_5, PUBLISHED
from longcat_ascend.errors import UserError

CLEAN = LongcatConfig.from_dict(PUBLISHED)
ROPE = PUBLISHED["rope_scaling"]


def test_derived_values():
    assert CLEAN.ngram_rows == tuple(10_223_617 + 2 * i for i in range(12))
    assert (CLEAN.ngram_width, CLEAN.mtp_steps) == (256, 3)
    assert (CLEAN.softmax_scale, CLEAN.q_scale**2, CLEAN.kv_scale**2) == pytest.approx((0.157811, 2, 6), rel=1e-5)


def test_longcat_2s_fractional_ratio_gives_the_released_rows():
    config = LongcatConfig.from_dict(LONGCAT_2_5)
    assert (config.ngram_rows, config.ngram_width) == (tuple(range(16_476_898, 16_476_929, 2)), 512)
    assert config.oe_ignore_tokens == tuple(range(199, 224))


@pytest.mark.parametrize(
    ("file", "preset"),
    [("lite-sparse", PUBLISHED), ("longcat-2.0.reconstructed", LONGCAT_2_0), ("longcat-2.5", LONGCAT_2_5)],
)
def test_the_presets_equal_the_transcribed_configs(file, preset):
    path = Path(__file__).parents[3] / "shared" / "configs" / f"{file}.json"
    if not path.exists():
        pytest.skip("needs ../shared")
    assert LongcatConfig.read(path) == LongcatConfig.from_dict(preset)


def test_three_mtp_layers_are_the_same_model():
    three = {"mtp_num_layers": 3, "mtp_replicate_modules": True, "dsa_mtp_cli": True}
    assert LongcatConfig.from_dict(PUBLISHED | three) == CLEAN


@pytest.mark.parametrize("given", ["3:5,8,4", "8, 3:5", [8, 4, 3]])
def test_ignored_tokens_are_ids_and_ranges_without_their_end(given):
    assert LongcatConfig.from_dict(PUBLISHED | {"oe_ignore_tokens": given}).oe_ignore_tokens == (3, 4, 8)


def test_resaved_by_transformers(tmp_path):
    from transformers import LongcatFlashConfig

    resaved = LongcatFlashConfig(**json.loads(json.dumps(PUBLISHED)), dtype="bfloat16")
    resaved.save_pretrained(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    assert LongcatConfig.read(tmp_path) == LongcatConfig.from_dict(resaved.to_dict()) == CLEAN


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_resaved_on_windows(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(PUBLISHED, indent=2) + "\n\n", encoding=encoding, newline="\r\n")
    assert LongcatConfig.read(path) == LongcatConfig.read(str(tmp_path)) == CLEAN


@pytest.mark.parametrize(
    "change",
    [
        {"architectures": ["LlamaForCausalLM"]},
        {"attention_bias": True},
        {"cli_factor": 1},
        {"dtype": "float16"},
        {"eos_token_id": [2, 3]},
        {"eos_token_id": 131072},
        {"hidden_act": "gelu"},
        {"hidden_size": "3072"},
        {"index_k_norm_type": "layer"},
        {"index_topk": None},
        {"index_topk": 1000},
        {"moe_topk": 385},
        {"mtp_num_layers": 2},
        {"mtp_replicate_modules": False, "mtp_num_layers": 3},
        {"num_layers": 10**9},
        {"oe_ignore_tokens": "224:199"},
        {"oe_ignore_tokens": "0:99999"},
        {"oe_ignore_tokens": [131072]},
        {"oe_ignore_tokens": [1.5]},
        {"oe_neighbor_num": 1},
        {"compression_config": {"quant_method": "compressed-tensors"}},
        {"quantization_config": {"quant_method": "fp8"}},
        {"rms_norm_eps": float("nan")},
        {"rope_scaling": None},
        {"rope_scaling": ROPE | {"rope_type": "linear"}},
        {"rope_scaling": ROPE | {"mscale": 0.7}},
        {"tie_word_embeddings": True},
        {"zero_expert_type": "zero"},
    ],
    ids=str,
)
def test_what_is_not_implemented_is_refused_by_key(change):
    with pytest.raises(UserError, match=next(iter(change))):
        LongcatConfig.from_dict(PUBLISHED | change)


@pytest.mark.parametrize(
    ("raw", "name"),
    [
        ({k: v for k, v in PUBLISHED.items() if not k.startswith(("index_", "oe_"))}, "Flash-Thinking-2601"),
        ({"architectures": ["LongcatFlashNgramForCausalLM"], "ngram_vocab_size_ratio": 78}, "dense LongCat-Flash-Lite"),
    ],
)
def test_dense_models_are_refused_by_name(raw, name):
    with pytest.raises(UserError, match=name):
        LongcatConfig.from_dict(raw)


@pytest.mark.parametrize(
    ("content", "cause"),
    [("", "not valid JSON"), ('{"a": 1,}', "line 1"), ("[]", "JSON object"), ("version https://git-lfs", "lfs pull")],
)
def test_a_broken_file_is_named(tmp_path, content, cause):
    (tmp_path / "config.json").write_text(content)
    with pytest.raises(UserError, match=f"config.json.*{cause}"):
        LongcatConfig.read(tmp_path)


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.sampled_from(sorted(PUBLISHED)), SCALARS | st.lists(SCALARS) | st.dictionaries(st.just("type"), SCALARS))
def test_any_value_gives_a_usable_config_or_a_user_error(key, value):
    with contextlib.suppress(UserError):
        config = LongcatConfig.from_dict(PUBLISHED | {key: value})
        assert min(*config.ngram_rows, config.ngram_width, config.softmax_scale) > 0


def test_config_and_layout_do_not_import_torch():
    code = (
        "import sys, longcat_ascend.checkpoint.layout, longcat_ascend.checkpoint.presets; print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
