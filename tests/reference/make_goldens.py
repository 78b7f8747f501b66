"""Remakes goldens.safetensors: python -m tests.reference.make_goldens FOLDER

FOLDER holds modeling_longcat_flash_sparse.py and its configuration file. See docs/reference.md.
"""

import argparse
import importlib
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.reference.cases import CASES, GOLDENS, NEW_TOKENS, prompt_of, write_case

STEPS = 3


class Port:
    """The modeling file with one checkpoint's weights. It uses none of the reference's code."""

    def __init__(self, code: Path, checkpoint: Path):
        sys.modules["torchvision"] = None  # transformers imports it if it can, and the port needs none of it
        sys.path.insert(0, str(code.parent))
        self.modeling = importlib.import_module(f"{code.name}.modeling_longcat_flash_sparse")
        raw = json.loads((checkpoint / "config.json").read_text())
        self.model = self.modeling.LongcatFlashSparseForCausalLM(self.modeling.LongcatFlashSparseConfig(**respelt(raw)))
        self.model.load_state_dict(renamed_weights(checkpoint, raw))
        self.model.eval()
        for name, module in self.model.named_modules():
            if name.endswith("_a_layernorm"):  # the port inherits 1e-6 here; Meituan's server does not
                module.variance_epsilon = raw["rms_norm_eps"]

    def logits(self, tokens):
        return self.model.lm_head(self._hidden(tokens)[0])

    def greedy(self, tokens):
        cache, unseen, answer = self.modeling.NgramCache(self.model.config), tokens, []
        while len(answer) < NEW_TOKENS:
            unseen = self.model.lm_head(self._hidden(unseen, cache)[:, -1:]).argmax(dim=-1)
            answer.append(unseen.item())
        return torch.tensor(answer)

    def draft_logits(self, tokens):
        steps = [{"hidden_states": self._hidden(tokens[:, :-STEPS]), "topk_indices": None}]
        for number, shifted in enumerate(tokens[:, 1:].unfold(1, tokens.shape[1] - STEPS, 1).unbind(1)):
            steps.append(
                self.model.mtp_forward_step(
                    input_ids=shifted,
                    previous_hidden_states=steps[-1]["hidden_states"],
                    topk_indices=steps[-1]["topk_indices"],
                    mtp_step_index=number,
                )
            )
        return torch.cat([step["logits"] for step in steps[1:]])

    def _hidden(self, tokens, cache=None):
        return self.model.model(tokens, past_key_values=cache, use_cache=cache is not None).last_hidden_state


def respelt(raw):
    """The config under the port's names."""
    names = {
        "head_dim": "qk_rope_head_dim",
        "ngram_vocab_size_ratio": "oe_vocab_size_ratio",
        "emb_neighbor_num": "oe_neighbor_num",
        "emb_split_num": "oe_split_num",
    }
    return {
        **{key: value for key, value in raw.items() if not key.startswith("rope_")},
        **{theirs: raw[ours] for theirs, ours in names.items()},
        "rope_parameters": raw["rope_scaling"] | {"rope_type": "yarn", "rope_theta": raw["rope_theta"]},
        "mtp_num_layers": STEPS,
        "mtp_replicate_modules": True,
        "dsa_mtp_cli": True,
        "attn_implementation": "sdpa",
    }


def renamed_weights(checkpoint, raw):
    """The port stacks a layer's experts, with unused rows for the identity experts."""
    stored = {name: tensor for shard in checkpoint.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    weights = {"model.ngram_embeddings.word_embeddings.weight": stored["model.embed_tokens.weight"]}
    for at in (f"model.layers.{layer}.mlp.experts" for layer in range(raw["num_layers"])):

        def stacked(part, at=at):
            return torch.stack([stored.pop(f"{at}.{e}.{part}_proj.weight") for e in range(raw["n_routed_experts"])])

        both = torch.cat([stacked("gate"), stacked("up")], dim=1)
        weights[f"{at}.gate_up_proj"] = torch.nn.functional.pad(both, (0, 0, 0, 0, 0, raw["zero_expert_num"]))
        weights[f"{at}.down_proj"] = stacked("down")
    for name, tensor in stored.items():
        name = name.replace("oe_embed_tokens", "ngram_embeddings.embedders.")
        weights[name.replace("oe_embed_proj", "ngram_embeddings.post_projs.")] = tensor
    return weights


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    code, goldens = parser.parse_args().folder.resolve(), {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            port, tokens = Port(code, write_case(folder, case)), torch.tensor([prompt_of(case)])
        goldens |= {f"{case}.{kind}": getattr(port, kind)(tokens) for kind in ("logits", "draft_logits", "greedy")}
    save_file(goldens, GOLDENS)


if __name__ == "__main__":
    main()
