"""YaRN rotary angles. Lanes 2j and 2j + 1 turn together, by angle j; cos and sin are not scaled."""

import math

import torch

from longcat_ascend.checkpoint.config import LongcatConfig


def angles(config: LongcatConfig, positions: torch.Tensor) -> torch.Tensor:
    """float32 [T, qk_rope_head_dim // 2], on the device of `positions`."""
    return positions.float()[:, None] * _frequencies(config).to(positions.device)


def _frequencies(config: LongcatConfig) -> torch.Tensor:
    """Fast pairs keep their frequency, slow pairs are slowed by YaRN's factor, and a ramp joins the two."""
    yarn, lanes = config.rope_scaling, config.qk_rope_head_dim

    def pair_making(turns: float) -> float:
        """Which pair makes this many turns over the original context."""
        return lanes / 2 * math.log(yarn.original_max_position_embeddings / (turns * math.tau), config.rope_theta)

    first = max(math.floor(pair_making(yarn.beta_fast)), 0)
    last = min(math.ceil(pair_making(yarn.beta_slow)), lanes - 1)
    # Always on the CPU: a last bit that differs between devices is multiplied by the position.
    pairs = torch.arange(lanes // 2, dtype=torch.float32, device="cpu")
    ramp = ((pairs - first) / max(last - first, 1e-3)).clamp(0, 1)
    return (1 - ramp + ramp / yarn.factor) / config.rope_theta ** (2 * pairs / lanes)
