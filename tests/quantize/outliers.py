"""Plants outliers in a random checkpoint."""

import shutil

import torch
from safetensors.torch import load_file, save_file

from longcat_ascend.checkpoint.config import LongcatConfig

LANES = [5, 40, 77]
RARE_TOKENS = list(range(7, 512, 32))


def plant(source, folder, *kinds):
    shutil.copytree(source, folder)
    shards = {shard: load_file(shard) for shard in source.glob("*.safetensors")}
    tensors = {name: tensor.clone() for shard in shards.values() for name, tensor in shard.items()}
    for kind in kinds:
        kind(tensors, LongcatConfig.read(source))
    for shard, names in shards.items():
        save_file({name: tensors[name] for name in names}, folder / shard.name)
    return folder


def having(tensors, *parts):
    return [tensor for name, tensor in tensors.items() if any(part in name for part in parts)]


def move(tensors, makers, readers, factor=64, lanes=LANES):
    for tensor in having(tensors, *makers):
        tensor[lanes] *= factor
    for tensor in having(tensors, *readers):
        tensor[:, LANES] /= factor


def attention_norms(tensors, config):
    move(tensors, ["input_layernorm"], ["q_a_proj", "kv_a_proj", ".wk.", "weights_proj"])
    move(tensors, ["q_a_layernorm"], ["q_b_proj", "wq_b"])


def mlp_norms(tensors, config):
    """The identity experts return the large lanes, so this one changes the model's function."""
    move(tensors, ["post_attention_layernorm"], ["gate_proj", "up_proj", "classifier"])


def up_rows(tensors, config):
    move(tensors, ["up_proj"], ["down_proj"])


def value_rows(tensors, config):
    move(tensors, ["kv_b_proj"], ["o_proj"], lanes=[config.qk_nope_head_dim + lane for lane in LANES])


def weight_columns(tensors, config):
    move(tensors, ["up_proj"], ["down_proj"], factor=1 / 64)


def odd_expert_rows(tensors, config, step=2):
    """A quiet lane whose column is large, but only in rows that a regular sample would skip."""
    for name, tensor in tensors.items():
        if ".experts." in name and "gate_proj" in name:
            tensor[1::step, 9] = 100 * tensor.abs().max()
    for gain in having(tensors, "post_attention_layernorm"):
        gain[9] /= 400


def few_expert_rows(tensors, config):
    odd_expert_rows(tensors, config, step=64)


def gate_rows(tensors, config):
    """Lanes that are huge for some tokens and shut for the others."""
    move(tensors, ["gate_proj"], ["down_proj"], factor=256)


def rare_tokens(tensors, config):
    """A few tokens have a lane thousands of times as large as the rest, which no matrix reads."""
    tensors["model.embed_tokens.weight"][RARE_TOKENS, 9] = 20_000
    for tensor in having(tensors, "q_a_proj", "kv_a_proj", "gate_proj", "up_proj"):
        tensor[:, 9] = 0


def cancelling_lanes(tensors, config):
    """In a few tokens, two huge lanes cancel. No scale can help: their columns matter to every other token."""
    tensors["model.embed_tokens.weight"][RARE_TOKENS, 9:11] = torch.tensor([3000, -3000]).bfloat16()
    for tensor in having(tensors, "q_a_proj", "kv_a_proj", "gate_proj", "up_proj"):
        tensor[:, 10] = tensor[:, 9]
    for gain in having(tensors, "input_layernorm", "post_attention_layernorm"):
        gain[10] = gain[9]


def sharp_attention(tensors, config):
    for tensor in having(tensors, "q_b_proj"):
        tensor *= 8


KINDS = [
    attention_norms, mlp_norms, up_rows, value_rows, weight_columns, odd_expert_rows, few_expert_rows, gate_rows,
    rare_tokens, cancelling_lanes,
]  # fmt: skip
