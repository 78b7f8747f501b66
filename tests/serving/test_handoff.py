"""What a decoder makes of a hand-off, and what a prefiller or decoder needs in order to start."""

import json
import random
import shutil
import time
from types import SimpleNamespace

import pytest
from vllm.exceptions import VLLMValidationError

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.serving.kv_connectors.handoff import SECRET_VARIABLE, Handoffs, steer
from longcat_ascend.serving.kv_connectors.page_settings import page_settings
from longcat_ascend.spec.engine import PD_CONNECTOR, EngineSpec
from longcat_ascend.toy import toy_checkpoint
from tests.serving.chat.scripted import scripted_server
from tests.serving.handoff import SECRET
from tests.serving.test_startup import configure

PARAMS = {"do_remote_prefill": True, "remote_request_id": "r", "remote_block_ids": [[3, 4]]}
REQUEST = SimpleNamespace(request_id="r", prompt_token_ids=[1, 2, 3], cache_salt=None, abort_immediately=False)


def side(checkpoint, key=b"key", lease=120, **engine):
    return Handoffs(key, page_settings(Checkpoint.open(checkpoint), EngineSpec(**engine)), lease)


def test_a_copy_of_the_checkpoint_in_another_layout_is_a_partner(small, tmp_path):
    params = json.loads(json.dumps(side(small).signed(PARAMS, REQUEST)))
    assert side(shutil.copytree(small, tmp_path / "copy"), tensor_parallel_size=2).claim(params, REQUEST) == PARAMS


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ({"key": b"another"}, f"the same {SECRET_VARIABLE}"),
        ({"lease": 60}, "kv_lease_duration is 60 on the prefiller and 120 on the decoder"),
        ({"dtype": "float32"}, "--dtype is float32 on the prefiller and bfloat16 on the decoder"),
        ({"int8_kv_cache": True}, "--kv-cache-dtype is int8 on the prefiller and auto on the decoder"),
        ({"int8_indexer_cache": True}, "indexer_kv_dtype is int8 on the prefiller"),
        ({"draft_tokens": 3}, "num_speculative_tokens is 3 on the prefiller and 0 on the decoder"),
    ],
)
def test_other_settings_are_refused_by_name(small, difference, message):
    with pytest.raises(VLLMValidationError, match=message):
        side(small).claim(side(small, **difference).signed(PARAMS, REQUEST), REQUEST)


def test_other_weights_are_refused(small, tmp_path):
    with pytest.raises(VLLMValidationError, match="checkpoint is .* on the prefiller"):
        side(small).claim(side(write_random(tmp_path, seed=1)).signed(PARAMS, REQUEST), REQUEST)


def test_any_edit_is_refused(small):
    decoder, draw = side(small), random.Random(0)
    genuine = decoder.signed(PARAMS, REQUEST)
    for _ in range(200):
        field = draw.choice(["handoff", "signature"])
        text, at = genuine[field], draw.randrange(len(genuine[field]))
        edited = draw.choice([text[:at], text[:at] + draw.choice("#é\ud800") + text[at + 1 :], None, at, [text]])
        with pytest.raises(VLLMValidationError, match="does not come from a prefiller"):
            decoder.claim(genuine | {field: edited}, REQUEST)


@pytest.mark.parametrize("seconds", [61, -61])
def test_pages_whose_lease_may_be_over_are_not_pulled(small, monkeypatch, seconds):
    params, then = side(small).signed(PARAMS, REQUEST), time.time() + seconds
    monkeypatch.setattr(time, "time", lambda: then)
    assert side(small).claim(params, REQUEST) is None


def test_lost_pages_have_their_cause_however_the_ranks_report_them(monkeypatch):
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core import EngineCore

    from longcat_ascend.patches import handoff_errors

    monkeypatch.setattr(EngineCore, "preprocess_add_request", None)
    monkeypatch.setattr(Scheduler, "_handle_failed_recving", lambda scheduler, requests: requests)
    monkeypatch.setattr(Scheduler, "_handle_invalid_blocks", lambda scheduler, blocks, scheduled: {"by one rank"})
    handoff_errors.apply.__wrapped__(SimpleNamespace)
    scheduler = Scheduler.__new__(Scheduler)
    scheduler.connector, scheduler.grammar_compile_error_reqs = SimpleNamespace(), {}
    scheduler._handle_failed_recving({"by all"})
    scheduler._handle_invalid_blocks({3}, {})
    errors = scheduler.grammar_compile_error_reqs
    assert {name for name, error in errors.items() if error.retryable} == {"by all", "by one rank"}


def steered(config, **params):
    request = SimpleNamespace(data_parallel_rank=None, sampling_params=SimpleNamespace())
    request.sampling_params.extra_args = {"kv_transfer_params": params}
    steer(request, config)
    return request


def test_a_hand_off_always_goes_to_the_same_data_parallel_rank(small, monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, SECRET)
    transfer = {"kv_connector": PD_CONNECTOR, "kv_role": "kv_consumer"}
    layout = {"data_parallel_size": 2, "enable_expert_parallel": True, "enforce_eager": True}
    config = configure(small, kv_transfer_config=transfer, **layout)
    first, again = ([steered(config, signature=str(n)).data_parallel_rank for n in range(20)] for _ in range(2))
    assert first == again
    assert set(first) == {0, 1}
    assert not config.parallel_config.enable_expert_parallel  # or the ranks could fall out of step


def test_a_client_cannot_set_its_own_count_of_cached_tokens(small):
    request = steered(configure(small), do_remote_prefill=True, remote_prefill_cached_tokens=99)
    assert request.sampling_params.extra_args == {"kv_transfer_params": {"do_remote_prefill": True}}


def test_during_an_upgrade_the_decoder_prefills_by_itself(small):
    prefiller = side(small)
    prefiller.release = "0.0.1"
    assert side(small).claim(prefiller.signed(PARAMS, REQUEST), REQUEST) is None


@pytest.mark.parametrize(
    ("variables", "transfer", "options", "message"),
    [
        ({SECRET_VARIABLE: ""}, {}, {}, f"need the same {SECRET_VARIABLE}"),
        ({"VLLM_API_KEY": SECRET}, {}, {}, "not the API key"),
        ({"VLLM_API_KEY": f"{SECRET}\n", SECRET_VARIABLE: f"{SECRET}\n"}, {}, {}, "not the API key"),
        ({}, {"kv_role": "kv_both"}, {}, "kv_role is kv_both"),
        ({}, {}, {"kv_offloading_size": 1}, "drop --kv-offloading-size"),
        ({}, {"kv_connector_extra_config": {"use_layerwise": True}}, {}, "does not serve use_layerwise"),
        ({}, {"kv_connector_module_path": "my.module"}, {}, "a module of your own"),
        ({}, {"kv_load_failure_policy": "recompute"}, {}, "drop kv_load_failure_policy"),
    ],
)
def test_refused_at_start_up(small, monkeypatch, variables, transfer, options, message):
    for name, value in ({SECRET_VARIABLE: SECRET} | variables).items():
        monkeypatch.setenv(name, value)
    transfer = {"kv_connector": PD_CONNECTOR, "kv_role": "kv_consumer"} | transfer
    with pytest.raises(ValueError, match=message):
        configure(small, kv_transfer_config=transfer, **options)


def test_the_secret_cannot_be_a_key_from_the_command_line(monkeypatch):
    monkeypatch.setenv(SECRET_VARIABLE, SECRET)
    transfer = json.dumps({"kv_connector": PD_CONNECTOR, "kv_role": "kv_consumer"})
    server = scripted_server(toy_checkpoint(), "--kv-transfer-config", transfer, "--api-key", "another", SECRET)
    with pytest.raises(ValueError, match="not the API key"), server:
        pass
