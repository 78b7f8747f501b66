"""Reads what the recorder wrote, a step to a file, back as whole sequences. One tensor is in memory at a time."""

from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

MAIN, MTP = "main", "mtp"


class Recording:
    def __init__(self, folder: Path, part: str, lengths: list[int]) -> None:
        """Of the first `lengths` positions of each request."""
        self.lengths = lengths
        self._steps = [safe_open(path, "pt") for path in sorted(folder.glob(f"{part}-*.safetensors"))]
        places = zip(self._every_row("request").tolist(), self._every_row("position").tolist(), strict=True)
        last = {place: row for row, place in enumerate(places)}  # an earlier row there held a rejected draft
        self._rows = torch.tensor([last[request, t] for request, length in enumerate(lengths) for t in range(length)])

    def __getitem__(self, name: str) -> Tensor:
        rows = self._every_row(name)[self._rows]
        return rows.float() if rows.is_floating_point() else rows

    def _every_row(self, name: str) -> Tensor:
        return torch.cat([step.get_tensor(name) for step in self._steps])
