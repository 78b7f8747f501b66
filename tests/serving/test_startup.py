"""What vLLM makes of a checkpoint and its flags, before any worker starts."""

import importlib.metadata
import json
import os
import shutil
import sys
from dataclasses import replace
from unittest.mock import Mock, patch

import pytest
import torch
from httpx import ASGITransport, AsyncClient

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.checkpoint.synthetic import write_sparse
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.toy import toy_checkpoint

SHARDED = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
YARN = PUBLISHED["rope_scaling"]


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


@pytest.mark.parametrize(("ranks", "given", "chunk"), [(1, None, 2048), (4, None, 4096), (4, 2048, 2048)])
def test_the_default_chunk_grows_with_the_ranks(small, ranks, given, chunk):
    config = configure(small, tensor_parallel_size=ranks, max_num_batched_tokens=given)
    assert (
        config.scheduler_config.max_num_batched_tokens == EngineSpec(ranks, max_num_batched_tokens=given).chunk == chunk
    )


def test_optimisation_level_zero_means_no_graphs(small):
    assert configure(small, optimization_level=0).compilation_config.cudagraph_mode.name == "NONE"


@pytest.mark.parametrize(
    ("chosen", "decodes", "prefills"),
    [
        ({}, [1, 2, 4, 6, 12], [64, 128, 256]),
        ({"decode_cudagraph_capture_request_sizes": [1, 3]}, [1, 3], [64, 128, 256]),
        ({"prefill_cudagraph_capture_token_sizes": [100]}, [1, 2, 4, 6, 12], [100]),
    ],
)
def test_choosing_one_kind_of_graph_sizes_keeps_the_other_kinds_defaults(small, chosen, decodes, prefills):
    graphs = configure(small, max_num_seqs=12, max_num_batched_tokens=300, compilation_config=chosen).compilation_config
    assert graphs.decode_cudagraph_capture_request_sizes == decodes
    assert graphs.prefill_cudagraph_capture_token_sizes == prefills


@pytest.mark.parametrize(("tokens", "is_known"), [(512, False), (513, True)])
def test_a_step_past_the_prefill_graphs_knows_its_sizes_however_large_the_decode_graphs(small, tokens, is_known):
    from longcat_ascend.model.attention.paged_cache import BatchBuilder

    builder = BatchBuilder(None, [], configure(small, max_num_seqs=256, **mtp()), "cpu")
    ends = torch.tensor([0, tokens])
    step = Mock(num_actual_tokens=tokens, num_reqs=1, query_start_loc=ends, query_start_loc_cpu=ends)
    step.seq_lens_cpu_upper_bound = ends[1:]
    assert bool(builder.build(0, step).sizes) == is_known


def test_mtp_with_data_parallel_captures_only_decode_steps(small):
    assert configure(small, data_parallel_size=2, **mtp()).compilation_config.cudagraph_mode.name == "FULL_DECODE_ONLY"


def test_an_int8_indexer_cache_is_hidden_from_vllm_ascend(tmp_path):
    config = configure(write_sparse(tmp_path, PUBLISHED, True), attention_config={"indexer_kv_dtype": "int8"})
    assert (EngineSpec.from_vllm_config(config).int8_indexer_cache, config.attention_config.indexer_kv_dtype) == (
        True,
        "auto",
    )


@pytest.mark.parametrize(
    "engine",
    [
        EngineSpec(),
        EngineSpec(2, 2, enable_expert_parallel=True, int8_kv_cache=True, draft_tokens=2, max_model_len=300),
        EngineSpec(int8_indexer_cache=True, ngram_tables="host", max_num_seqs=3, max_num_batched_tokens=64),
        EngineSpec(dtype="float32", gpu_memory_utilization=0.5, enforce_eager=True),
    ],
)
def test_an_engine_spec_comes_back_from_vllms_own_command_line(small, monkeypatch, engine):
    from vllm import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import make_arg_parser
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    for name, value in engine.environment().items():
        monkeypatch.setenv(name, value)
    words = ["--model", str(small), "--skip-tokenizer-init", *engine.vllm_flags()]
    arguments = AsyncEngineArgs.from_cli_args(make_arg_parser(FlexibleArgumentParser()).parse_args(words))
    assert EngineSpec.from_vllm_config(arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)) == engine


@pytest.mark.parametrize(
    ("overrides", "theta", "factor"),
    [
        ({"rope_theta": 5e6}, 5e6, 120),
        ({"rope_scaling": YARN | {"factor": 10}}, 1e6, 10),
        ({"rope_parameters": YARN | {"factor": 10, "rope_theta": 2e6}}, 2e6, 10),
        ({"rope_theta": 5e6, "rope_scaling": YARN | {"factor": 10}}, 5e6, 10),
    ],
)
def test_an_override_takes_effect(small, overrides, theta, factor):
    from longcat_ascend.serving.startup import open_checkpoint

    stored = LongcatConfig.read(small)
    expected = replace(
        stored, rope_theta=theta, rope_scaling=replace(stored.rope_scaling, factor=factor), index_topk=96
    )
    model_config = configure(small, hf_overrides=overrides | {"index_topk": 96}, **mtp()).model_config
    assert open_checkpoint(model_config, None).config == expected


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_saved_on_windows_give_the_same_tokenizer_and_defaults(copy, encoding, monkeypatch):
    """transformers reads config.json again for a vocabulary of over 100,000."""
    import tokenizers
    from transformers import tokenization_utils_tokenizers
    from vllm.tokenizers import get_tokenizer

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(100_001)}, unk_token="w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(copy / "tokenizer.json"))
    files = {
        "config.json": (copy / "config.json").read_text(),
        "tokenizer_config.json": json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "w2"}),
        "generation_config.json": json.dumps({"do_sample": True, "temperature": 0.25}),
        "chat_template.jinja": "{{- messages[0].content }}\n",
    }
    for name, text in files.items():
        (copy / name).write_text(text, encoding=encoding, newline="\r\n")
    warnings = []
    monkeypatch.setattr(tokenization_utils_tokenizers.logger, "warning", warnings.append)
    assert configure(copy).model_config.get_diff_sampling_param() == {"temperature": 0.25}
    tokenizer = get_tokenizer(str(copy))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "w7"}], tokenize=False) == "w7"
    assert (tokenizer.eos_token_id, warnings) == (2, [])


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
        ({"tensor_parallel_size": 3}, "3 ranks do not divide num_attention_heads"),
        ({"data_parallel_size": 3, "enable_expert_parallel": True}, "3 ranks do not divide"),
        ({"enable_prompt_embeds": True}, "prompt embeddings"),
        ({"enable_lora": True}, "LoRA"),
        ({"runner": "pooling"}, "pooling"),
        ({"pipeline_parallel_size": 2}, "(?i)pipeline parallel"),
        ({"prefill_context_parallel_size": 2}, "prefill context parallel"),
        ({"tensor_parallel_size": 4, "decode_context_parallel_size": 2}, "equal --tensor-parallel-size"),
        (SHARDED | {"cp_kv_cache_interleave_size": 16}, "another interleave"),
        (SHARDED | mtp(draft_decode_context_parallel_size=1), "draft_decode_context_parallel_size"),
        ({"tensor_parallel_size": 2, "enable_expert_parallel": True, "enable_eplb": True}, "expert load balancing"),
        ({"attention_config": {"backend": "FLASH_ATTN"}}, "another attention backend"),
        ({"expert_placement_strategy": "round_robin"}, "round-robin experts"),
        ({"weight_transfer_config": {"backend": "ipc"}}, "weight transfer"),
        (mtp(num_speculative_tokens_per_batch_size=[(1, 4, 2)]), "num_speculative_tokens_per_batch_size"),
        ({"enable_dbo": True}, "micro-batching"),
        ({"enable_sleep_mode": True}, "sleep mode"),
        ({"kv_cache_dtype": "fp8"}, "KV cache in fp8"),
        ({"attention_config": {"indexer_kv_dtype": "fp8"}}, "indexer cache in fp8"),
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
        ({"additional_config": {"enable_mlapo": False}}, "enable_mlapo: --additional-config takes only"),
        ({"additional_config": {"added_next_year": 1}}, "added_next_year"),
        ({"hf_overrides": {"num_hidden_layers": 1}}, "num_hidden_layers, which this model does not read"),
        ({"hf_overrides": {"rope_scaling": YARN | {"low_freq_factor": 2}}}, "rope_scaling.low_freq_factor"),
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
    [
        ("LONGCAT_ASCEND_PROLOG", "maybe"),
        ("VLLM_BATCH_INVARIANT", "1"),
        ("VLLM_ASCEND_ENABLE_FLASHCOMM1", "1"),
        ("VLLM_USE_RUST_FRONTEND", "1"),
    ],
)
def test_a_bad_variable_is_refused_by_name(small, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=name):
        configure(small)


def vllm_command(monkeypatch, *words):
    """Up to the start of an engine, which fails the test."""
    from vllm.entrypoints.cli.main import main
    from vllm.v1.engine.async_llm import AsyncLLM

    monkeypatch.setattr(AsyncLLM, "from_vllm_config", lambda *_, **__: pytest.fail("an engine started"))
    monkeypatch.setattr(sys, "argv", ["vllm", *map(str, words), "--host", "127.0.0.1", "--port", "0"])
    with patch.dict(os.environ), patch("signal.signal"):
        main()


def test_the_grpc_server_is_refused(small, monkeypatch):
    extra = "grpc grpc_health.v1 grpc_reflection.v1alpha smg_grpc_proto smg_grpc_servicer.vllm.health_servicer"
    for name in (*extra.split(), "smg_grpc_servicer.vllm.servicer"):  # what `pip install vllm[grpc]` adds
        monkeypatch.setitem(sys.modules, name, Mock(aio=Mock(ServerInterceptor=object)))
    with pytest.raises(ValueError, match="no API key.*drop --grpc"):
        vllm_command(monkeypatch, "serve", small, "--grpc", "--skip-tokenizer-init")


def test_the_render_server_has_our_key_check_and_prepares_requests(monkeypatch):
    from vllm.entrypoints.launchers.render import entry

    async def serve_http(app, **_):
        critic = {"messages": [{"role": "critic", "content": "No."}]}
        async with AsyncClient(transport=ASGITransport(app), base_url="http://127.0.0.1") as client:
            assert (await client.post("/tokenize", json={"prompt": "Hi"})).status_code == 401
            response = await client.post("/v1/chat/completions/render", json=critic, headers={"x-api-key": "key"})
        assert "no role 'critic'" in response.text
        sys.exit()

    monkeypatch.setattr(entry, "serve_http", serve_http)
    with pytest.raises(SystemExit, check=lambda stop: stop.code is None):
        vllm_command(monkeypatch, "launch", "render", toy_checkpoint(), "--api-key", "key")


def test_an_untested_upstream_is_named(small, monkeypatch):
    from longcat_ascend.serving import startup

    warnings, version = [], importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "9.9" if name == "vllm-ascend" else version(name))
    monkeypatch.setattr(startup.logger, "warning", lambda text, *values: warnings.append(text % values))
    configure(small)
    assert any("vllm-ascend 9.9" in warning for warning in warnings)


@pytest.mark.parametrize(
    ("package", "old"), [("vllm-ascend", "0.30.0.post2"), ("transformers", "4.57.1"), (None, None)]
)
def test_on_an_unknown_upstream_only_our_model_is_refused(small, tmp_path, monkeypatch, package, old):
    from transformers import AutoConfig, PretrainedConfig

    from longcat_ascend import versions
    from longcat_ascend.serving import registration

    configure(small)
    monkeypatch.setattr(PretrainedConfig, "_dict_from_json_file", vars(PretrainedConfig)["_dict_from_json_file"])
    monkeypatch.setattr(versions, "installed", lambda name: old if name == package else None)
    monkeypatch.setitem(sys.modules, "longcat_ascend.serving.hf_config", None)  # as if its imports had failed
    registration.register_model()
    with pytest.raises(ValueError, match=old or "Install vllm 0.35.0"):
        AutoConfig.from_pretrained(small)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert AutoConfig.from_pretrained(tmp_path).model_type == "gpt2"


def test_other_models_configs_are_read_as_before(small, tmp_path):
    from transformers import PreTrainedConfig

    configure(small)  # loads the plugin
    other = {"architectures": ["LongcatFlashForCausalLM"], "note": "LongcatCausalLM"}
    (tmp_path / "config.json").write_text(json.dumps(other))
    read = PreTrainedConfig.get_config_dict(tmp_path)[0]
    assert other.items() <= read.items()
    assert not {"model_type", "dtype"} & read.keys()
