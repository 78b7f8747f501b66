"""Faults to plant in a running worker. A changed tensor reaches graphs too; changed Python reaches eager steps only."""

import contextlib
import dataclasses
from unittest.mock import patch

import torch

FAULTS = {}  # name -> (context manager over a worker, the block to be named, a word of the cause)


def fault(block, cause=""):
    def register(function):
        FAULTS[function.__name__] = contextlib.contextmanager(function), block, cause

    return register


def plant(driver, name):
    driver.llm.collective_rpc(_plant, args=(name,))


def remove(driver):
    driver.llm.collective_rpc(_remove)


def load_weights(driver, folder):
    """Builds the blocks anew from another checkpoint, and copies their tensors over the running ones."""
    driver.llm.collective_rpc(_load_weights, args=(str(folder),))


def _plant(worker, name):
    worker.planted = contextlib.ExitStack()
    with torch.inference_mode():
        worker.planted.enter_context(FAULTS[name][0](worker))


def _remove(worker):
    with torch.inference_mode():
        worker.planted.close()


def _load_weights(worker, folder):
    from vllm.config import set_current_vllm_config

    from longcat_ascend.checkpoint.reader import Checkpoint
    from longcat_ascend.model.decoder import Decoder
    from longcat_ascend.model.mtp import MtpHead
    from longcat_ascend.serving.loading import load_context

    config, runner = worker.vllm_config, worker.model_runner
    with set_current_vllm_config(config), patch.dict(config.compilation_config.static_forward_context):
        source = dataclasses.replace(load_context(config), checkpoint=Checkpoint.open(folder))
        fresh = {_main(worker): Decoder(source), _draft(worker): MtpHead(source, 3)}
    with torch.inference_mode():
        for running, model in fresh.items():
            for path, module in model.named_modules():
                for name, value in vars(module).items():
                    if isinstance(value, torch.Tensor):
                        getattr(running.get_submodule(path), name).copy_(value)
        head = runner.model.lm_head
        head.weight_loader(head.weight, source.checkpoint.tensor("lm_head.weight"))


def _main(worker, path=""):
    return worker.model_runner.model.model.get_submodule(path)


def _draft(worker, path=""):
    return worker.model_runner.speculator.model.model.get_submodule(path)


@contextlib.contextmanager
def _changed(tensor, change):
    before = tensor.cpu()
    tensor.copy_(change(before.clone()))
    yield
    tensor.copy_(before)


@fault("layers.1.self_attn.1", "rope")
def wrong_rope_pairing(worker):
    """Lane j turns with lane j + 32, in the queries and in the keys."""
    attention, halves = _main(worker, "layers.1.self_attn.1"), torch.arange(64).view(2, 32).T.flatten()

    def paired_by_halves(weight, heads):
        lanes = weight.view(len(weight), heads, -1)[..., -64:]
        lanes.copy_(lanes[..., halves])
        return weight

    with (
        _changed(
            attention.own_heads.q_b_proj.weight,
            lambda weight: paired_by_halves(weight, len(attention.own_heads.key_up)),
        ),
        _changed(attention.kv_a_proj.weight, lambda weight: paired_by_halves(weight, 1)),
    ):
        yield


def _selecting_as_if(worker, **sizes):
    from longcat_ascend.checkpoint.config import LongcatConfig
    from longcat_ascend.model.attention.selection import SelectionPlanner

    planner, config = _main(worker, "planner"), LongcatConfig.read(worker.model_config.model)
    other = SelectionPlanner(dataclasses.replace(config, **sizes), True, worker.device)
    return patch.object(planner.selection, "forward", other.forward)


@fault("layers.0.self_attn.0.indexer", "misses a sink")
def dropped_sinks(worker):
    with _selecting_as_if(worker, index_init_tokens=0):
        yield


@fault("layers.0.self_attn.0.indexer", "local window")
def window_one_short(worker):
    with _selecting_as_if(worker, index_local_tokens=63):
        yield


@fault("layers.0.self_attn.0.indexer", "passes over keys")
def window_one_long(worker):
    with _selecting_as_if(worker, index_local_tokens=65):
        yield


@fault("layers.0.post_attention_layernorm.1", "1.1 times")
def norm_gain_off(worker):
    with _changed(_main(worker, "layers.0.post_attention_layernorm.1.norm").gain, lambda gain: gain * 1.1):
        yield


@fault("layers.0.self_attn.1")
def latent_norm_gain_off(worker):
    with _changed(_main(worker, "layers.0.self_attn.1.kv_a_layernorm").gain, lambda gain: gain * 1.1):
        yield


@fault("layers.0.self_attn.0", "0.9 times")
def query_norm_gain_off(worker):
    with _changed(_main(worker, "layers.0.self_attn.0.q_a_layernorm").gain, lambda gain: gain * 0.9):
        yield


@fault("layers.0.mlp", "bias")
def lost_router_bias(worker):
    with _changed(_main(worker, "layers.0.mlp.router").bias, torch.zeros_like):
        yield


@fault("layers.1.mlp")
def two_experts_swapped(worker):
    with _changed(
        _main(worker, "layers.1.mlp.experts.down_proj").weight, lambda down: down[[1, 0, *range(2, len(down))]]
    ):
        yield


@fault("layers.1.self_attn.0.indexer", "passes over keys")
def shuffled_indexer_head_weights(worker):
    with _changed(_main(worker, "layers.1.self_attn.0.indexer").gate_weight, lambda weight: weight.roll(1, 1)):
        yield


@fault("embedding", "stale graph input")
def stale_graph_input(worker):
    """Which request a token belongs to is refreshed only in steps with a prefill."""
    history = worker.model_runner.model_state.history
    follow = history.follow
    with patch.object(history, "follow", lambda batch: None if batch.decode_graph_eligible else follow(batch)):
        yield


@fault("embedding", "across chunks")
def history_lost_at_a_chunk_edge(worker):
    history = worker.model_runner.model_state.history

    def only_this_step(module, inputs, windows):
        earlier, requests = module.lookback[0, inputs[1]], module.row_starts[: len(windows)] // module.width
        return windows.masked_fill(earlier < module.computed[requests], 0)

    with history.register_forward_hook(only_this_step):
        yield


@fault("layers.1.self_attn.1", "from position 128 on")
def stale_topk_in_the_second_attention(worker):
    seen = []
    with (
        _main(worker, "layers.0.self_attn.0").register_forward_hook(lambda _, __, output: seen.append(output[1])),
        _main(worker, "layers.1.self_attn.1").register_forward_pre_hook(lambda _, inputs: (*inputs[:2], seen.pop())),
    ):
        yield


@fault("layers.0.mlps.1", "NaN")
def one_nan(worker):
    def poisoned(weight):
        weight[3, 5] = torch.nan
        return weight

    with _changed(_main(worker, "layers.0.mlps.1.down_proj").weight, poisoned):
        yield


@fault("mtp.layers.0.eh_proj")
def draft_inputs_swapped(worker):
    with _changed(_draft(worker, "eh_proj").weight, lambda weight: weight.roll(len(weight) // 2, 0)):
        yield


@fault("mtp.layers.0.self_attn")
def draft_steps_share_a_cache(worker):
    attention = _draft(worker, "self_attn")
    with attention.register_forward_pre_hook(lambda _, inputs, __: (inputs, {"cache": 0}), with_kwargs=True):
        yield


@fault("lm_head")
def head_scaled(worker):
    with _changed(worker.model_runner.model.lm_head.weight.data, lambda weight: weight * 1.05):
        yield


@fault("layers.1.mlp", "identity")
def identity_term_twice(worker):
    """As if both ranks had added it."""
    with _changed(_main(worker, "layers.1.mlp").kinds[1], lambda is_identity: 2 * is_identity):
        yield


@fault("layers.0.input_layernorm.1", "all-reduce")
def sum_over_ranks_doubled(worker):
    from longcat_ascend.model.parallel import TokenLayout

    reduce, mlp = TokenLayout.reduce, _main(worker, "layers.0.mlps.0")
    marked = []
    with (
        mlp.register_forward_hook(lambda _, __, output: marked.append(output)),
        patch.object(
            TokenLayout, "reduce", lambda tokens, x: reduce(tokens, x) * (2 if marked and x is marked[-1] else 1)
        ),
    ):
        yield
