"""The devices, as Huawei's simulator TensorCast describes them (msmodeling, tensor_cast/device.py).

These are simulator inputs, not a data sheet, and none is ours to tune. An A3 card is two devices.
"""

from dataclasses import dataclass

GIB = 1 << 30
_TIB = 1 << 40


@dataclass(frozen=True)
class Link:
    reach: int  # the most devices that it joins
    bytes_per_second: float  # in one direction
    latency_seconds: float
    is_mesh: bool = False  # a smaller group then has only its share of the wires


@dataclass(frozen=True)
class Chip:
    """Peak rates of one device."""

    family: str  # A2 or A3: what software sees
    memory_bytes: int
    bytes_per_second: float
    bf16_flops: float
    float32_flops: float
    int8_ops: float
    vector_flops: float  # in bf16; float32 has half
    links: tuple[Link, ...]  # nearest first
    cube_cores: int = 24

    @property
    def usable_bytes(self) -> int:
        """The driver keeps the rest. These are the totals that torch_npu prints in users' out-of-memory reports."""
        return int({64: 60.96, 32: 29.5}[self.memory_bytes // GIB] * GIB)

    @property
    def devices_in_a_node(self) -> int:
        return {"A2": 8, "A3": 16}[self.family]

    def link(self, devices: int) -> Link:
        """The slowest link inside a group of this many neighbours."""
        return next((link for link in self.links if devices <= link.reach), self.links[-1])


PCIE = Link(8, 64e9, 0.2e-6)
_BETWEEN_A2_NODES = Link(1024, 25e9, 1.5e-6)
_A2_LINKS = (Link(8, 196e9, 0.5e-6, is_mesh=True), _BETWEEN_A2_NODES)
_A3_LINKS = (Link(2, 224e9, 0.2e-6), Link(16, 196e9, 0.5e-6), Link(1024, 196e9, 5.5e-6))
CHIPS = {
    "A2": Chip("A2", 64 * GIB, 1.6 * _TIB, 353.9e12, 99.5e12, 752e12, 22e12, _A2_LINKS),
    "A2-32GB": Chip("A2", 32 * GIB, 0.8 * _TIB, 245.8e12, 75e12, 560e12, 16e12, (PCIE, _BETWEEN_A2_NODES), 20),
    "A3": Chip("A3", 64 * GIB, 1.6 * _TIB, 353.9e12, 99.5e12, 752e12, 22e12, _A3_LINKS),
}
