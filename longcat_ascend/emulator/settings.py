"""What is emulated. The launcher hands this to its command through the environment."""

import os
from dataclasses import dataclass

CHIPS = ("A2", "A3")
_PREFIX = "LONGCAT_ASCEND_EMULATED_"


@dataclass(frozen=True)
class Settings:
    chip: str = "A2"
    devices: int = 1
    memory_bytes: int = 4 << 30
    shapes_only: bool = False

    def visible_devices(self) -> int:
        chosen = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        return min(self.devices, len(chosen.split(","))) if chosen else self.devices

    def variables(self) -> dict[str, str]:
        return {
            f"{_PREFIX}CHIP": self.chip,
            f"{_PREFIX}DEVICES": str(self.devices),
            f"{_PREFIX}MEMORY_BYTES": str(self.memory_bytes),
            f"{_PREFIX}SHAPES_ONLY": str(int(self.shapes_only)),
        }


def active() -> bool:
    """Whether this process was started on the emulator."""
    return f"{_PREFIX}CHIP" in os.environ


def current() -> Settings:
    return Settings(
        chip=os.environ.get(f"{_PREFIX}CHIP", Settings.chip),
        devices=int(os.environ.get(f"{_PREFIX}DEVICES", Settings.devices)),
        memory_bytes=int(os.environ.get(f"{_PREFIX}MEMORY_BYTES", Settings.memory_bytes)),
        shapes_only=os.environ.get(f"{_PREFIX}SHAPES_ONLY") == "1",
    )
