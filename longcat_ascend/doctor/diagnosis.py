"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "warning", "unknown", "failed"]


@dataclass(frozen=True)
class Diagnosis:
    subject: str
    status: Status
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.status:8}{self.subject:15}{self.detail}" + (f"\n{'':23}-> {self.fix}" if self.fix else "")
