"""Bookkeeping for the reference: each sequence's cache, and rows of several sequences packed into one batch."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch

BATCH_ROWS = 4096  # bounds the activations, however long or many the prompts are


@dataclass
class Cache:
    """What one sequence remembers: for each block that asks, one row per token."""

    capacity: int
    length: int = 0
    buffers: dict[str, torch.Tensor] = field(default_factory=dict)


@dataclass
class Segment:
    """Positions start..stop of one sequence, which are `rows` of their batch."""

    cache: Cache
    start: int
    stop: int
    rows: slice

    def write_cache(self, name: str, packed: torch.Tensor) -> torch.Tensor:
        """Store this segment's rows of `packed`, and return all that the sequence has stored under `name`."""
        if name not in self.cache.buffers:
            self.cache.buffers[name] = packed.new_empty(self.cache.capacity, *packed.shape[1:])
        self.cache.buffers[name][self.start : self.stop] = packed[self.rows]
        return self.cache.buffers[name][: self.stop]

    def chunks(self, size: int) -> Iterator["Segment"]:
        shift = self.rows.start - self.start
        for start in range(self.start, self.stop, size):
            stop = min(start + size, self.stop)
            yield Segment(self.cache, start, stop, slice(start + shift, stop + shift))

    @property
    def positions(self) -> torch.Tensor:
        return torch.arange(self.start, self.stop)


@dataclass
class PackedBatch:
    segments: list[Segment]

    @classmethod
    def whole(cls, *lengths: int) -> "PackedBatch":
        """Sequences from position 0, end to end."""
        ends = zip(lengths, itertools.accumulate(lengths), strict=True)
        return cls([Segment(Cache(length, length), 0, length, slice(end - length, end)) for length, end in ends])

    @property
    def size(self) -> int:
        return self.segments[-1].rows.stop

    @property
    def positions(self) -> torch.Tensor:
        return torch.cat([segment.positions for segment in self.segments])


def pack(caches: list[Cache], counts: list[int]) -> list[PackedBatch]:
    """Advance each cache by its count of new tokens, and lay those out, in order, in batches of BATCH_ROWS."""
    batches: list[PackedBatch] = []
    row = 0
    for cache, count in zip(caches, counts, strict=True):
        end = cache.length + count
        while cache.length < end:
            if row == 0:
                batches.append(PackedBatch([]))
            taken = min(end - cache.length, BATCH_ROWS - row)
            batches[-1].segments.append(Segment(cache, cache.length, cache.length + taken, slice(row, row + taken)))
            cache.length += taken
            row = (row + taken) % BATCH_ROWS
    return batches
