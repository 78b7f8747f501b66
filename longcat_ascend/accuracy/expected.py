"""The reference's logprobs for the prompts, with its twin's beside them; and the file that keeps them."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from longcat_ascend.accuracy.prompts import Prompt
from longcat_ascend.accuracy.scores import Scores
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.weight_format import BFLOAT16
from longcat_ascend.comparison import Judge, Precision
from longcat_ascend.errors import UserError
from longcat_ascend.files import write_whole
from longcat_ascend.reference.batch import Cache, pack

_FORMAT_KEY, _FORMAT = "longcat_ascend_reference", "1"
_AGAIN = "Make it again with `longcat-ascend check CHECKPOINT --save-reference FILE`"
_HASHED_WHOLE = 2 << 30
_SAMPLES, _SAMPLE_BYTES = 4, 16 << 10
# Saved files hold a hash of these keys, in this order, so the lists must never change.
_HASHED_KEYS = """vocab_size hidden_size num_layers ffn_hidden_size rms_norm_eps eos_token_id max_position_embeddings
    num_attention_heads q_lora_rank kv_lora_rank qk_nope_head_dim qk_rope_head_dim v_head_dim mla_scale_q_lora
    mla_scale_kv_lora rope_theta rope_scaling index_n_heads index_head_dim index_topk index_init_tokens
    index_local_tokens n_routed_experts zero_expert_num moe_topk expert_ffn_hidden_size routed_scaling_factor
    oe_vocab_size_ratio oe_neighbor_num oe_split_num"""
_HASHED_ROPE_KEYS = "factor original_max_position_embeddings beta_fast beta_slow mscale mscale_all_dim"


class Expected(NamedTuple):
    """A row for each token of each prompt but its last."""

    exact: Scores
    twin: Scores


class ReferencePass:
    """Goes a layer at a time, so that the comparison of blocks can use each layer's weights while they are cached."""

    result: Expected

    def __init__(self, judge: Judge, prompts: list[Prompt]) -> None:
        self._models = judge.exact, judge.twin
        self._prompts = [prompt.tokens for prompt in prompts if len(prompt.tokens) > 1]

    def layers(self) -> Iterator[None]:
        """Yields after each layer, and once more when `result` is there."""
        lengths = [len(tokens) - 1 for tokens in self._prompts]
        inputs = torch.tensor([token for tokens in self._prompts for token in tokens[:-1]])
        following = torch.tensor([token for tokens in self._prompts for token in tokens[1:]])

        def through(modules: list[torch.nn.Module], rows: list[torch.Tensor]) -> list[torch.Tensor]:
            results = []
            for module, x in zip(modules, rows, strict=True):
                batches = pack([Cache(length) for length in lengths], lengths)
                results.append(torch.cat(list(map(module, x.split([batch.size for batch in batches]), batches))))
            return results

        hidden = through([model.embedding for model in self._models], [inputs, inputs])
        for layers in zip(*(model.layers for model in self._models), strict=True):
            hidden = through(list(layers), hidden)
            yield
        pairs = zip(self._models, hidden, strict=True)
        self.result = Expected(*(Scores.computed(model.lm_head, model.norm(x), following) for model, x in pairs))
        if not self.result.exact.logprobs.isfinite().all():
            raise UserError("The CPU reference gives NaN, so the checkpoint's weights are damaged. Download it again.")
        yield


def subject(checkpoint: Checkpoint, prompts: list[Prompt], precision: Precision) -> dict[str, str]:
    """What a saved reference belongs to."""
    tokens = json.dumps([prompt.tokens for prompt in prompts]).encode()
    return {"weights": _fingerprint(checkpoint), "prompts": _digest(tokens), "precision": _precision_text(precision)}


def write(path: Path, expected: Expected, belongs_to: dict[str, str]) -> None:
    tensors = {f"{side}.{key}": t for side, scores in expected._asdict().items() for key, t in vars(scores).items()}
    with write_whole(path) as file:
        file.write(save(tensors, {_FORMAT_KEY: _FORMAT, "content": _checksum(tensors), **belongs_to}))


def refuse_as_destination(path: Path) -> None:
    """Before the work, not after it. Only an earlier saved reference is ever replaced."""
    if not os.access(path.parent, os.W_OK):
        raise UserError(f"Cannot write {path}: its folder is missing or read-only. Choose another place.")
    if path.exists():
        _header(path, "Choose another name, or remove it")


def read(path: Path, belongs_to: dict[str, str]) -> Expected:
    header = _header(path, _AGAIN)
    if header[_FORMAT_KEY] != _FORMAT:
        raise UserError(f"{path} is in format {header[_FORMAT_KEY]}, and this release reads {_FORMAT}. {_AGAIN}.")
    others = {
        "weights": "other weights or another config.json",
        "prompts": "other prompts",
        "precision": f"{header.get('precision')}, not {belongs_to['precision']}",
    }
    for key, other in others.items():
        if header.get(key) != belongs_to[key]:
            raise UserError(f"{path} was computed for {other}. {_AGAIN}, with the options that you give now.")
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    if header.get("content") != _checksum(tensors):
        raise UserError(f"{path} is damaged. Copy it again. Or: {_AGAIN}.")
    return Expected(*(Scores(tensors[f"{side}.tokens"], tensors[f"{side}.logprobs"]) for side in Expected._fields))


def _header(path: Path, fix: str) -> dict[str, str]:
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is not a saved reference, or not a whole one ({error}). {fix}.") from error
    if _FORMAT_KEY not in header:
        raise UserError(f"{path} is not a saved reference. {fix}.")
    return header


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _checksum(tensors: dict[str, torch.Tensor]) -> str:
    """Of the types, shapes and values, not of the way that a release of safetensors lays them out."""
    arrays = (tensors[name].numpy() for name in sorted(tensors))
    return _digest(b"".join(f"{array.dtype}{array.shape}".encode() + array.tobytes() for array in arrays))


def _precision_text(precision: Precision) -> str:
    """As saved files spell it, whatever messages call these."""
    parts = {
        str(precision.dtype).removeprefix("torch."): True,
        "W8A8": precision.weight_format != BFLOAT16,
        "int8 latents": precision.int8_kv_cache,
        "int8 index keys": precision.int8_indexer_cache,
    }
    return ", ".join(name for name, is_on in parts.items() if is_on)


def _config_text(config: LongcatConfig) -> str:
    """A field outside the fixed lists counts only when it is set, so adding one orphans no file."""
    rope = ", ".join(f"{key}={getattr(config.rope_scaling, key)}" for key in _HASHED_ROPE_KEYS.split())
    values = {key: getattr(config, key) for key in _HASHED_KEYS.split()} | {"rope_scaling": f"Yarn({rope})"}
    values |= {key: value for key, value in sorted(vars(config).items()) if key not in values and value}
    return f"LongcatConfig({', '.join(f'{key}={value}' for key, value in values.items())})"


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Of every byte of a small checkpoint; of a few runs from each tensor of a large one. Sharding does not count."""
    digest = hashlib.sha256(_config_text(checkpoint.config).encode())
    is_small = sum(tensor.spec.nbytes for tensor in checkpoint.stored.values()) <= _HASHED_WHOLE
    for name, (spec, shard, offset) in sorted(checkpoint.stored.items()):
        digest.update(name.encode())
        is_whole = is_small or spec.nbytes <= _SAMPLES * _SAMPLE_BYTES
        with shard.open("rb") as file:
            for run in range(1 if is_whole else _SAMPLES):
                file.seek(offset + run * (spec.nbytes - _SAMPLE_BYTES) // (_SAMPLES - 1))
                digest.update(file.read(spec.nbytes if is_whole else _SAMPLE_BYTES))
    return digest.hexdigest()
