"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warning", "unknown", "failed"]
GIB = 1 << 30


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Status
    detail: str
    cure: str = ""
