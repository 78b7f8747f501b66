import contextlib
import json
import pickle
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.layout import linear_modules
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random, write_sparse
from longcat_ascend.checkpoint.weight_format import BFLOAT16, W8A8, W8A8_FLOAT_ATTENTION, WeightFormat, group_of
from longcat_ascend.errors import UserError
from longcat_ascend.reference import load
from tests.checkpoint.edits import edit_json
from tests.checkpoint.writers import preset_scheme, write_compressed_tensors, write_modelslim, written_by

ALL_BUT_MLPS = ["*self_attn*", "*router*", "*oe_embed*", "*eh_proj", "lm_head"]
WRITERS = [write_modelslim, write_compressed_tensors]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("float"), "tiny", n_routed_experts=3)


def served_in_int8(weight_format, config):
    return set(filter(weight_format.is_int8, linear_modules(config)))


@pytest.mark.parametrize("write", WRITERS)
def test_int8_mlps_with_float_attention(source, tmp_path, write):
    checkpoint = Checkpoint.open(written_by(write, source, tmp_path / "w8a8", ALL_BUT_MLPS))
    found, config = checkpoint.weight_format, checkpoint.config
    assert served_in_int8(found, config) == served_in_int8(W8A8_FLOAT_ATTENTION, config)
    assert {WeightFormat.of_folder(checkpoint.folder), pickle.loads(pickle.dumps(found))} == {found}
    prompt = list(range(3, 30))
    assert 0 < (load(checkpoint.folder).logits(prompt) - load(source).logits(prompt)).abs().median() < 0.03


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("write", WRITERS)
def test_any_mix_is_read_in_groups_that_agree(source, tmp_path, write, seed):
    original = Checkpoint.open(source)
    modules = linear_modules(original.config)
    floats = random.Random(seed).sample(modules, 12)
    checkpoint = Checkpoint.open(written_by(write, source, tmp_path / "w8a8", floats))
    for module in modules:
        weight = checkpoint.tensor(f"{module}.weight")
        is_int8 = W8A8.is_int8(module) and group_of(module) not in map(group_of, floats)
        assert (weight.dtype == torch.int8) == checkpoint.weight_format.is_int8(module) == is_int8
        if is_int8:
            weight = weight * checkpoint.tensor(f"{module}.weight_scale")
            assert weight.dtype == torch.float32
        exact = original.tensor(f"{module}.weight").float()
        assert (weight - exact).abs().max() <= (0 if module in floats else exact.abs().max() / 100)


def test_modelslims_single_file(source, tmp_path):
    folder = written_by(write_modelslim, source, tmp_path / "w8a8", [], part_file_size=0)
    assert Checkpoint.open(folder).weight_format == W8A8


def test_an_ignore_list_that_leaves_float_modules_out_as_huaweis_does(source, tmp_path):
    folder = written_by(write_compressed_tensors, source, tmp_path / "w8a8", ALL_BUT_MLPS)
    before = Checkpoint.open(folder).weight_format
    edit_json(folder / "config.json", lambda config: config["quantization_config"].update(ignore=["lm_head"]))
    assert Checkpoint.open(folder).weight_format == before
    edit_json(folder / "config.json", lambda c: c.update(compression_config=c.pop("quantization_config")))
    assert Checkpoint.open(folder).weight_format == before


def settings_for(scheme, **changes):
    group = written_by(preset_scheme, scheme)
    return {"quant_method": "compressed-tensors", "format": "int-quantized", "config_groups": {"g": group}} | changes


def test_a_config_alone_gives_the_format(tmp_path):
    assert WeightFormat.of_folder(tmp_path) == BFLOAT16
    raw = PUBLISHED | {"quantization_config": settings_for("W8A8", ignore=["re:.*self_attn"])}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    config = LongcatConfig.from_dict(raw)
    assert served_in_int8(WeightFormat.of_folder(tmp_path), config) == served_in_int8(W8A8_FLOAT_ATTENTION, config)
    assert WeightFormat.of_folder(write_sparse(tmp_path / "ours", PUBLISHED, quantized=True)) == W8A8


@pytest.mark.parametrize("key", ["quantization_config", "compression_config"])
@pytest.mark.parametrize(
    ("preset", "changes", "name"),
    [
        ("W4A16", {}, "W4A16"),
        ("W8A16", {}, "W8A16"),
        ("W4A8", {}, "W4A8"),
        ("FP8_DYNAMIC", {}, "FP8"),
        ("W8A8", {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ("W8A8", {"format": "dense"}, "dense"),
        ("W8A8", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("W8A8", {"ignore": ["re:("]}, "cannot be read"),
        ("W8A8", {"quant_method": "gptq"}, "gptq"),
    ],
)
def test_another_scheme_is_refused_by_name(key, preset, changes, name):
    with pytest.raises(UserError, match=f"{key} describes .*{name}.*longcat-ascend quantize"):
        LongcatConfig.from_dict(PUBLISHED | {key: settings_for(preset, **changes)})


def test_sparse_weights_that_are_stored_densely_are_read(tmp_path):
    sparsity = {"format": "dense", "sparsity_structure": "unstructured", "targets": ["Linear"]}
    raw = PUBLISHED | {"quantization_config": settings_for("W8A8", sparsity_config=sparsity)}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    assert WeightFormat.of_folder(tmp_path) == W8A8


def test_static_activations_are_refused_by_name():
    static = settings_for("W8A8")
    static["config_groups"]["g"]["input_activations"] |= {"dynamic": False, "strategy": "tensor"}
    with pytest.raises(UserError, match="static W8A8"):
        LongcatConfig.from_dict(PUBLISHED | {"quantization_config": static})


KEYS = st.sampled_from(["config_groups", "weights", "input_activations", "targets", "num_bits", "quant_method"])
JSON = st.recursive(st.none() | st.integers() | st.text(max_size=2), lambda v: st.lists(v) | st.dictionaries(KEYS, v))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(JSON)
def test_any_settings_are_empty_or_a_user_error(value):
    with contextlib.suppress(UserError):
        LongcatConfig.from_dict(PUBLISHED | {"quantization_config": value})
        assert not value
