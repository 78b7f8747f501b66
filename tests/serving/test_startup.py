"""What vLLM makes of a checkpoint and its flags, before any worker starts."""

import importlib.metadata
import json
import os
import shutil

import pytest
import torch

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.checkpoint.synthetic import write_sparse


def configure(checkpoint, **options):
    from vllm import EngineArgs

    return EngineArgs(model=str(checkpoint), skip_tokenizer_init=True, **options).create_engine_config()


def mtp(**options):
    return {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3} | options}


@pytest.fixture
def copy(small, tmp_path):
    return shutil.copytree(small, tmp_path / "copy")


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def test_the_published_checkpoint_needs_no_flag(tmp_path):
    config = configure(write_sparse(tmp_path, PUBLISHED), tensor_parallel_size=4)
    assert config.model_config.dtype == torch.bfloat16
    assert (config.model_config.max_model_len, config.model_config.original_max_model_len) == (983_040, -1)
    assert config.compilation_config.mode == 0
    assert config.compilation_config.cudagraph_mode.name == "FULL_AND_PIECEWISE"


def test_optimisation_level_zero_means_no_graphs(small):
    assert configure(small, optimization_level=0).compilation_config.cudagraph_mode.name == "NONE"


@pytest.mark.parametrize(
    ("chosen", "decodes", "prefills"),
    [
        ({}, [1, 2, 4, 8, 12], [64, 128, 256]),
        ({"decode_cudagraph_capture_request_sizes": [1, 3]}, [1, 3], [64, 128, 256]),
        ({"prefill_cudagraph_capture_token_sizes": [100]}, [1, 2, 4, 8, 12], [100]),
    ],
)
def test_choosing_one_kind_of_graph_sizes_keeps_the_other_kinds_defaults(small, chosen, decodes, prefills):
    graphs = configure(small, max_num_seqs=12, max_num_batched_tokens=300, compilation_config=chosen).compilation_config
    assert graphs.decode_cudagraph_capture_request_sizes == decodes
    assert graphs.prefill_cudagraph_capture_token_sizes == prefills


def test_mtp_with_data_parallel_captures_only_decode_steps(small):
    assert configure(small, data_parallel_size=2, **mtp()).compilation_config.cudagraph_mode.name == "FULL_DECODE_ONLY"


def test_w8a8_takes_an_int8_index_cache_on_a3(tmp_path):
    """There, vllm-ascend would parse our layer names."""
    from longcat_ascend.serving.startup import int8_caches

    config = configure(write_sparse(tmp_path, PUBLISHED, True), attention_config={"indexer_kv_dtype": "int8"})
    assert (int8_caches(config), config.attention_config.indexer_kv_dtype) == ((False, True), "auto")


def test_a_chosen_context_length_is_kept(small):
    assert configure(small, max_model_len=300).model_config.original_max_model_len == 300


def test_a_hub_name_is_served_from_the_hub_cache(small, tmp_path, monkeypatch):
    import huggingface_hub.constants

    repository, commit = tmp_path / "models--owner--toy", "0" * 40
    shutil.copytree(small, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model_config = configure("owner/toy").model_config
    assert model_config.architecture == "LongcatCausalLM"

    from longcat_ascend.serving.startup import open_checkpoint

    model_config.model = "owner/toy"  # as it stays when vLLM is online
    download_dir = tmp_path / "elsewhere"
    shutil.copytree(repository, download_dir / repository.name)
    assert open_checkpoint(model_config, str(download_dir)).folder.is_relative_to(download_dir)


@pytest.mark.parametrize("saved_by", ["utf-8-sig", "utf-16", "transformers", "vllm"])
def test_a_resaved_config_loads_as_the_clean_one(small, copy, saved_by):
    from transformers import LongcatFlashConfig

    raw = json.loads((small / "config.json").read_text())
    if saved_by == "transformers":
        LongcatFlashConfig.from_dict(raw).save_pretrained(copy)
    elif saved_by == "vllm":
        configure(small).model_config.hf_config.save_pretrained(copy)
    else:
        (copy / "config.json").write_text(json.dumps(raw, indent=4) + "\n\n", encoding=saved_by, newline="\r\n")
    model_config = configure(copy, **mtp()).model_config
    assert LongcatConfig.from_dict(model_config.hf_config.to_dict()) == LongcatConfig.read(small)
    assert (model_config.dtype, model_config.max_model_len) == (torch.bfloat16, 983_040)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "pro_v"}, "LongCat-2.5"),
        ({"hidden_size": 8192, "num_layers": 38}, "LongCat-2.0"),
        ({"zero_expert_type": "zero"}, "zero_expert_type"),
        ({"kv_lora_rank": 256}, "kv_lora_rank"),
        ({"n_routed_experts": 32}, "model.layers.0.mlp.router"),
    ],
)
def test_a_config_that_we_cannot_serve_is_named(copy, changes, named):
    edit_config(copy, **changes)
    with pytest.raises(ValueError, match=named):
        configure(copy)


def test_a_truncated_shard_is_named(copy):
    shard = sorted(copy.glob("*.safetensors"))[-1]
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(ValueError, match=shard.name):
        configure(copy)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"dtype": "float16"}, "float16"),
        ({"tensor_parallel_size": 3}, "3 cards do not divide num_attention_heads"),
        ({"data_parallel_size": 3, "enable_expert_parallel": True}, "3 cards do not divide"),
        ({"enable_prompt_embeds": True}, "prompt embeddings"),
        ({"enable_lora": True}, "LoRA"),
        ({"runner": "pooling"}, "pooling"),
        ({"pipeline_parallel_size": 2}, "(?i)pipeline parallel"),
        ({"prefill_context_parallel_size": 2}, "prefill context parallel"),
        ({"tensor_parallel_size": 2, "decode_context_parallel_size": 2}, "decode context parallel"),
        ({"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}, "expert load balancing"),
        ({"kv_transfer_config": {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}}, "KV transfer"),
        ({"attention_config": {"backend": "FLASH_ATTN"}}, "another attention backend"),
        ({"expert_placement_strategy": "round_robin"}, "round-robin experts"),
        ({"weight_transfer_config": {"backend": "ipc"}}, "weight transfer"),
        (mtp(num_speculative_tokens_per_batch_size=[(1, 4, 2)]), "num_speculative_tokens_per_batch_size"),
        ({"enable_dbo": True}, "micro-batching"),
        ({"enable_sleep_mode": True}, "sleep mode"),
        ({"kv_cache_dtype": "fp8"}, "latent cache in fp8"),
        ({"attention_config": {"indexer_kv_dtype": "fp8"}}, "index cache in fp8"),
        ({"kv_offloading_size": 1}, "KV offloading"),
        ({"block_size": 64}, "--block-size 64"),
        ({"cpu_offload_gb": 1}, "weight offloading"),
        ({"load_format": "dummy"}, "--load-format dummy"),
        ({"quantization": "fp8"}, "--quantization fp8"),
        ({"compilation_config": {"mode": 3}}, "torch.compile"),
        ({"compilation_config": {"cudagraph_mode": "PIECEWISE"}}, "PIECEWISE"),
        (
            mtp() | {"data_parallel_size": 2, "compilation_config": {"cudagraph_mode": "FULL_AND_PIECEWISE"}},
            "prefill graphs with both MTP and data parallel",
        ),
        ({"additional_config": {"enable_kv_nz": True}}, "enable_kv_nz"),
        ({"hf_overrides": {"norm_topk_prob": True}}, "norm_topk_prob"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative method ngram"),
        (mtp(num_speculative_tokens=6), "Use 1 to 3"),
        (mtp(index_share_for_mtp_iteration=True), "index_share_for_mtp_iteration"),
    ],
    ids=str,
)
def test_an_unserved_setting_is_refused_by_name(small, options, named):
    with pytest.raises(ValueError, match=named):
        configure(small, **options)


@pytest.mark.parametrize(
    ("name", "value"),
    [("LONGCAT_ASCEND_PROLOG", "maybe"), ("VLLM_BATCH_INVARIANT", "1"), ("VLLM_ASCEND_ENABLE_FLASHCOMM1", "1")],
)
def test_a_bad_variable_is_refused_by_name(small, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        configure(small)


def test_an_untested_upstream_is_named(small, monkeypatch):
    from longcat_ascend.serving import startup

    warnings, version = [], importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.9" if name == "vllm-ascend" else version(name))
    monkeypatch.setattr(startup.logger, "warning", lambda text, *values: warnings.append(text % values))
    configure(small)
    assert any("vllm-ascend 9.9" in warning for warning in warnings)


def test_on_an_unknown_upstream_only_our_model_is_refused(small, monkeypatch):
    from longcat_ascend.serving import registration

    configure(small)
    monkeypatch.setattr(registration.HfConfig, "from_dict", registration.HfConfig.from_dict)  # to be restored
    monkeypatch.delattr("vllm.v1.worker.gpu.spec_decode.speculator_config._CONFIG_BY_TARGET_MODEL_TYPE")
    monkeypatch.setattr("vllm.transformers_utils.repo_utils.time.sleep", lambda _: None)
    registration.register_model()
    with pytest.raises(ValueError, match="Install vllm 0.35.0"):
        configure(small)


def test_other_models_configs_are_read_as_before(small, tmp_path):
    from transformers import PreTrainedConfig

    configure(small)  # loads the plugin
    other = {"architectures": ["LongcatFlashForCausalLM"], "note": "LongcatCausalLM"}
    (tmp_path / "config.json").write_text(json.dumps(other))
    read = PreTrainedConfig.get_config_dict(tmp_path)[0]
    assert other.items() <= read.items()
    assert not {"model_type", "dtype"} & read.keys()
