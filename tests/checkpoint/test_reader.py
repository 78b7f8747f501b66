import os
import re
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import DESCRIPTION_FILE, INDEX_FILE, UNFINISHED_FILE
from longcat_ascend.checkpoint.presets import PUBLISHED, preset_config
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random, write_sparse
from longcat_ascend.checkpoint.weight_format import W8A8, WeightFormat
from longcat_ascend.errors import UserError
from tests.checkpoint.edits import edit_json, put_tensor

EXPERT = "model.layers.1.mlp.experts.7.up_proj.weight"
SHARD = "model-00002-of-00003.safetensors"


@pytest.fixture
def folder(tmp_path):
    return write_random(tmp_path / "float", "tiny")


@pytest.fixture
def quantized(tmp_path):
    return write_sparse(tmp_path / "w8a8", preset_config("tiny"), quantized=True)


def refused(folder, *words):
    with pytest.raises(UserError) as caught:
        Checkpoint.open(folder)
    assert all(word in str(caught.value) for word in words), caught.value


def all_tensors(folder):
    return {name: tensor for shard in folder.glob("*.safetensors") for name, tensor in load_file(shard).items()}


def test_tensors_equal_the_safetensors_librarys(folder):
    checkpoint = Checkpoint.open(folder)
    torch.testing.assert_close(
        {n: checkpoint.tensor(n) for n in checkpoint.stored}, all_tensors(folder), rtol=0, atol=0
    )
    assert checkpoint.weight_format.name == "bfloat16"


def test_a_write_to_a_view_does_not_reach_the_file(folder):
    Checkpoint.open(folder).tensor(EXPERT).zero_()
    assert all_tensors(folder)[EXPERT].any()


def test_a_single_file_needs_no_index(folder, tmp_path):
    save_file(all_tensors(folder), tmp_path / "model.safetensors")
    (folder / "config.json").rename(tmp_path / "config.json")
    assert torch.equal(Checkpoint.open(tmp_path).tensor(EXPERT), all_tensors(folder)[EXPERT])


@pytest.mark.parametrize("ratio", [78, 7800], ids=["published", "tables of 500 GiB"])
def test_checkpoints_larger_than_memory_map(tmp_path, ratio):
    checkpoint = Checkpoint.open(write_sparse(tmp_path, PUBLISHED | {"oe_vocab_size_ratio": ratio}))
    tables = [checkpoint.tensor(f"model.oe_embed_tokens{i}.weight") for i in range(12)]
    last_row = checkpoint.stored["model.oe_embed_tokens11.weight"]
    with last_row.shard.open("r+b") as file:
        file.seek(last_row.offset + last_row.spec.nbytes - 2)
        file.write(b"\x80\x3f")  # 1.0, beyond element 2^31
    assert [table[-1].sum() for table in tables] == [0] * 11 + [1]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda shard: shard.unlink(), "missing"),
        (lambda shard: os.truncate(shard, shard.stat().st_size - 1), "truncated"),
        (lambda shard: os.truncate(shard, 100), "truncated"),
        (lambda shard: os.truncate(shard, 0), "truncated"),
        (lambda shard: os.truncate(shard, shard.stat().st_size + 1), "too long"),
        (lambda shard: shard.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda shard: shard.write_text("<html>Sign in</html>"), "not a safetensors file"),
        (lambda shard: shard.write_bytes(shard.read_bytes().replace(b"[96]", b"[97]", 1)), "damaged header"),
        (lambda shard: shard.write_bytes(bytes(1000)), "damaged header"),
    ],
)
def test_a_bad_shard_is_named(folder, damage, cause):
    damage(folder / SHARD)
    refused(folder, SHARD, cause)


@pytest.mark.parametrize("update_index", [True, False])
@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        (EXPERT, None, "missing"),
        (EXPERT, torch.zeros(96, 32, dtype=torch.bfloat16), "[32, 96]"),
        (EXPERT, torch.zeros(32, 96, dtype=torch.float16), "is F16"),
        (EXPERT, torch.zeros(32, 96, dtype=torch.int8), DESCRIPTION_FILE),
        ("model.layers.0.mlp.experts.16.up_proj.weight", torch.zeros(32, 96), "holds"),
    ],
)
def test_a_bad_tensor_is_named(folder, name, tensor, cause, update_index):
    put_tensor(folder, name, tensor, update_index)
    refused(folder, name, cause, "again")


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index.pop("weight_map"),
        lambda index: index["weight_map"].update({EXPERT: "../elsewhere.safetensors"}),
        lambda index: index["weight_map"].update({"model.embed_tokens.weight": SHARD}),
    ],
)
def test_a_bad_index_is_named(folder, change):
    edit_json(folder / INDEX_FILE, change)
    refused(folder, INDEX_FILE)


def test_tensors_that_longcat_2_never_uses_are_skipped_and_their_shards_may_be_absent(folder):
    used = set(Checkpoint.open(folder).stored)
    for name in ("visual_model.blocks.0.bias", "visual_bridge_model.mlp.0.weight", "mtp.oe_embed_proj15.weight"):
        put_tensor(folder, f"model.{name}", torch.zeros(3, dtype=torch.float16))
    absent = {"model.mtp.oe_embed_tokens0.weight": "absent.safetensors"}
    edit_json(folder / INDEX_FILE, lambda index: index["weight_map"].update(absent))
    assert set(Checkpoint.open(folder).stored) == used


def test_w8a8(quantized):
    checkpoint = Checkpoint.open(quantized)
    assert checkpoint.weight_format.name == "w8a8"
    assert checkpoint.weight_format.is_int8("model.layers.0.self_attn.0.indexer.wq_b")
    assert not checkpoint.weight_format.is_int8("model.layers.0.self_attn.0.kv_b_proj")
    assert all_tensors(quantized)[f"{EXPERT}_scale"].shape == (32, 1)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({EXPERT: "FLOAT"}, "is I8"),
        ({EXPERT: "W4A8_DYNAMIC"}, "as W4A8_DYNAMIC"),
        ({EXPERT: "W8A8"}, "as W8A8,"),
        ({"lm_head.weight": "W8A8_DYNAMIC"}, "must be I8"),
        ({"model.layers.9.mlps.0.up_proj.weight": "W8A8_DYNAMIC"}, "no such matrix"),
        ({"kv_cache_type": "C8"}, "quantised KV cache"),
        ({"group_size": 128}, "groups"),
        ({"optional": {"quarot": {}}}, "QuaRot"),
        ({"longcat_ascend_format": "3"}, "Upgrade"),
    ],
    ids=str,
)
def test_another_description_is_refused_by_name(quantized, change, cause):
    edit_json(quantized / DESCRIPTION_FILE, lambda description: description.update(change))
    refused(quantized, DESCRIPTION_FILE, *change, cause)


def test_unfused_smoothing_is_refused_by_name(quantized):
    module = EXPERT.removesuffix(".weight")
    wrapped = {f"{module}.div.mul_scale": "FLOAT", f"{module}.linear.weight": "W8A8_DYNAMIC"}
    edit_json(quantized / DESCRIPTION_FILE, lambda description: description.update(wrapped))
    refused(quantized, "unfused smoothing", "longcat-ascend quantize")


def test_a_description_under_its_older_name_is_refused_with_the_new_one(quantized):
    older = (quantized / DESCRIPTION_FILE).rename(quantized / "quant_model_description_w8a8_dynamic.json")
    for read in (Checkpoint.open, WeightFormat.of_folder):
        with pytest.raises(UserError, match=f"{older.name}.*Rename it to {DESCRIPTION_FILE}"):
            read(quantized)
    shutil.copy(older, quantized / DESCRIPTION_FILE)
    assert Checkpoint.open(quantized).weight_format == W8A8
    (quantized / DESCRIPTION_FILE).unlink()
    edit_json(older, lambda description: description.update({EXPERT: "W8A16"}))
    refused(quantized, older.name, "as W8A16")


def test_an_unfinished_folder_is_refused_even_with_a_given_config(quantized):
    config = LongcatConfig.read(quantized)
    (quantized / UNFINISHED_FILE).touch()
    with pytest.raises(UserError, match="unfinished"):
        Checkpoint.open(quantized, config=config)


@pytest.mark.parametrize("modules", ["experts.*.up_proj", "layers.1.mlps.0.down_proj"])
@pytest.mark.parametrize("suffix", ["offset", "zero_point"])
def test_asymmetric_weights_are_refused_on_opening(quantized, modules, suffix):
    for name, tensor in all_tensors(quantized).items():
        if fnmatch(name, f"*.{modules}.weight_scale"):
            put_tensor(quantized, name.replace("scale", suffix), torch.ones_like(tensor))
    refused(quantized, "asymmetric", suffix)


def test_one_asymmetric_expert_is_refused_when_it_is_read(quantized):
    put_tensor(quantized, f"{EXPERT}_offset", torch.ones(32, 1))
    with pytest.raises(UserError, match="asymmetric"):
        Checkpoint.open(quantized).tensor(f"{EXPERT}_scale")


@pytest.mark.parametrize(("name", "tensor"), [(EXPERT, torch.zeros(32, 96).bfloat16()), (f"{EXPERT}_scale", None)])
def test_tensors_that_contradict_the_description_are_named(quantized, name, tensor):
    put_tensor(quantized, name, tensor)
    refused(quantized, name, "longcat-ascend quantize")


@pytest.fixture
def hub(monkeypatch, folder):
    """Stands in for the hub client, and records what it is asked."""
    calls = []

    def snapshot_download(name, revision, allow_patterns):
        calls.append((name, revision, allow_patterns))
        if name != "owner/model":
            raise OSError("404")
        return str(folder)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    monkeypatch.chdir(folder.parent)
    return calls


def test_hub_names(hub, folder):
    LongcatConfig.read("owner/model")
    assert hub == [("owner/model", None, ["config.json"])]
    assert Checkpoint.open("owner/model", revision="v1").folder == folder
    assert hub[-1] == ("owner/model", "v1", None)
    refused("owner/other", "owner/other", "404")


@pytest.mark.parametrize("path", ["flaot", "./flaot", "/no/such", "float/typo", "a/b/c", "a/config.json", "~/no-such"])
def test_a_mistyped_path_never_reaches_the_hub(hub, path):
    with pytest.raises(UserError, match=f"{re.escape(path)} does not exist"):
        Checkpoint.open(path)
    assert not hub
