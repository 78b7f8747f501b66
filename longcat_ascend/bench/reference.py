"""Measures the reference on this machine's CPU. Each measurement runs in a fresh process, for an honest peak."""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random, write_sparse
from longcat_ascend.reference import load

_DISTINCT_TOKENS = 4096


@dataclass(frozen=True)
class Measurement:
    """One float32 `logits` call on a model just loaded, so reading the weights is included."""

    tokens: int
    threads: int
    streamed: bool
    ms_per_token: float
    cpu_ms_per_token: float  # summed over the threads; other work on the machine disturbs it less
    peak_memory_gib: float  # resident, mapped pages of the checkpoint included


def measure_speed(tokens: int = 4096, preset: str = "wide") -> Measurement:
    with tempfile.TemporaryDirectory() as folder:
        return measure(write_random(folder, preset), tokens)


def measure_full_size(tokens: int = 4096, config: dict[str, Any] = PUBLISHED) -> Measurement:
    """On sparse files, which cost no disk and no disk reads. It takes minutes."""
    with tempfile.TemporaryDirectory() as folder:
        _spread_routing(Checkpoint.open(write_sparse(folder, config)))
        return measure(Path(folder), tokens)


def measure(folder: Path, tokens: int) -> Measurement:
    # A spawned child would inherit this process's peak; one forked from a small server starts afresh.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measure_here, folder, tokens).result()


def _measure_here(folder: Path, tokens: int) -> Measurement:
    model = load(folder)
    distinct = min(_DISTINCT_TOKENS, model.config.vocab_size)
    token_ids = torch.randint(distinct, (tokens,), generator=torch.Generator().manual_seed(0)).tolist()
    wall, cpu = time.perf_counter(), time.process_time()
    model.logits(token_ids)
    return Measurement(
        tokens=tokens,
        threads=torch.get_num_threads(),
        streamed=model.weights.stream,
        ms_per_token=1000 * (time.perf_counter() - wall) / tokens,
        cpu_ms_per_token=1000 * (time.process_time() - cpu) / tokens,
        peak_memory_gib=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    )


def _spread_routing(checkpoint: Checkpoint) -> None:
    """With all weights zero every token would pick the same experts, and the others would never be read."""
    generator = torch.Generator().manual_seed(0)
    for name, (_, shard, offset) in checkpoint.stored.items():
        if name == "model.embed_tokens.weight" or "classifier" in name or "post_attention_layernorm.0" in name:
            values = checkpoint.tensor(name)[:_DISTINCT_TOKENS].normal_(std=0.1, generator=generator)
            with shard.open("r+b") as file:
                file.seek(offset)
                file.write(values.view(torch.uint8).numpy().data)
