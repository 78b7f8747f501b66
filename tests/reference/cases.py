"""The checkpoints and prompts behind goldens.safetensors, which holds only outputs of the Hugging Face port."""

import random
from pathlib import Path

from longcat_ascend.checkpoint.synthetic import write_random

GOLDENS = Path(__file__).with_name("goldens.safetensors")
NEW_TOKENS = 12
VOCABULARY = 48  # keeps the goldens small
LONGCAT_2_FEATURES = {
    "oe_neighbor_num": 5,
    "oe_vocab_size_ratio": 3.567,
    "index_n_heads": 32,
    "routed_scaling_factor": 9.0,
}
CASES = {
    "default": {"seed": 0},
    "other_eos": {"seed": 1, "eos_token_id": 7, "oe_neighbor_num": 3, "index_topk": 24, "index_init_tokens": 2},
    "five_grams": {"seed": 2, "oe_neighbor_num": 5, "oe_split_num": 2, "index_topk": 16, "index_local_tokens": 5},
    "no_sinks": {"seed": 3, "eos_token_id": 0, "index_topk": 48, "index_init_tokens": 0, "index_local_tokens": 31},
    "longcat_2": {"seed": 4, **LONGCAT_2_FEATURES},
}


def write_case(folder, case, **changes):
    return write_random(folder, "tiny", vocab_size=VOCABULARY, **CASES[case] | changes)


def prompt_of(case):
    """72 tokens, with EOS first, alone and twice in a row."""
    generator = random.Random(CASES[case]["seed"])
    eos = CASES[case].get("eos_token_id", 2)
    return [eos if at in (0, 20, 50, 51) else int(generator.random() * VOCABULARY) for at in range(72)]
