"""What a check found, as plain data."""

from dataclasses import dataclass, field

from torch import Tensor

OPS, BLOCKS, END_TO_END = LEVELS = ("ops", "blocks", "end-to-end")


@dataclass(frozen=True)
class Finding:
    level: str
    block: str  # a module path; "logits" from end to end
    aspect: str
    excess: float  # the share of the tolerance that is used up
    error: float  # the mean over the tokens
    noise: float
    cause: str = ""  # only if it failed
    in_use: bool = True  # False for a kernel option or a precision that these settings do not choose
    figures: dict[str, float] = field(default_factory=dict)
    by_token: tuple[Tensor, Tensor] | None = None  # errors and noise, of the sequences end to end
    lengths: list[int] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        return self.excess <= 1
