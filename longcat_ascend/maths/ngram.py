"""Which row of each n-gram table a token reads."""

from collections.abc import Sequence

import torch
from torch import nn

from longcat_ascend.checkpoint.config import LongcatConfig

_NO_TOKEN = -1


class NgramHash(nn.Module):
    """Table i reads the newest 2 + i // oe_split_num tokens as a number in base vocab_size, modulo its rows.

    An earlier EOS or token of oe_ignore_tokens, and all before it, counts as 0. This also runs in an NPU graph: six
    kernels and no host sync.
    """

    stops: torch.Tensor
    ignored: torch.Tensor
    zero: torch.Tensor
    powers: torch.Tensor
    rows: torch.Tensor

    def __init__(self, config: LongcatConfig, tables: Sequence[int] | None = None) -> None:
        super().__init__()
        tables = range(config.ngram_tables) if tables is None else tables
        sizes = [config.ngram_rows[table] for table in tables]
        distances = range(config.oe_neighbor_num)
        stops = [config.eos_token_id, *config.oe_ignore_tokens]
        constants = {
            # stops[d][e]: the tokens that, at distance e, hide the token at distance d
            "stops": [[stops if 1 <= e <= d else [_NO_TOKEN] * len(stops) for e in distances] for d in distances],
            "ignored": config.oe_ignore_tokens,
            "zero": [0],
            "powers": [
                [pow(config.vocab_size, d, rows) if d < 2 + table // config.oe_split_num else 0 for d in distances]
                for table, rows in zip(tables, sizes, strict=True)
            ],
            "rows": sizes,
        }
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values, dtype=torch.int64), persistent=False)

    def forward(self, windows: torch.Tensor) -> torch.Tensor:
        """Integers [T, oe_neighbor_num], newest token first and 0 before the start -> int64 rows [T, tables]."""
        hidden = (windows[:, None, :, None] == self.stops).flatten(2).any(dim=-1)
        tokens = torch.where(hidden, self.zero, windows)
        return (tokens[:, None, :] * self.powers).sum(dim=-1) % self.rows  # NPUs have no int64 matmul

    def is_ignored(self, token_ids: torch.Tensor) -> torch.Tensor:
        """[T] -> bool [T, 1]: which tokens are in oe_ignore_tokens, and so take their word embedding alone."""
        return (token_ids[:, None] == self.ignored).any(dim=-1, keepdim=True)
