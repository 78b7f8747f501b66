"""Whether the checkpoint is whole, and whether its engine fits this host, by the arithmetic that start-up uses."""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING
from unittest.mock import patch

from longcat_ascend.doctor.diagnosis import Diagnosis, Status
from longcat_ascend.errors import UserError
from longcat_ascend.host import shared_memory
from longcat_ascend.host.memory import available_bytes, needed_for
from longcat_ascend.spec.chips import GIB
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.flags import given_settings
from longcat_ascend.spec.kernel_options import table_choices, variable
from longcat_ascend.spec.launch import serving_engine
from longcat_ascend.spec.memory import TABLES, MemoryBudget

if TYPE_CHECKING:
    from longcat_ascend.checkpoint.reader import Checkpoint


def check_engine(root: Path, folder: str | None, flags: argparse.Namespace, sizes: list[int]) -> Iterator[Diagnosis]:
    """`sizes` has the bytes of each of this host's devices."""
    try:
        checkpoint = _open(folder) if folder else None
    except (UserError, OSError) as error:
        checkpoint = None
        yield Diagnosis("checkpoint", "failed", str(error), "Repair it as that says, then run this again.")
    if checkpoint:
        yield from _check_files(checkpoint)
    if not (checkpoint and sizes):
        yield Diagnosis("host memory", "ok", f"{available_bytes(root) / GIB:.1f} GiB available")
        return
    devices = max(len(sizes), EngineSpec(**given_settings(flags)).ranks)  # the flags may span several hosts
    try:
        config, stored = checkpoint.config, checkpoint.weight_format
        engine = serving_engine(flags, config, devices, stored, ngram_tables=table_choices()[0])
    except UserError as error:
        yield Diagnosis("engine", "failed", str(error), "Change the setting as that says, then run this again.")
        return
    budget = MemoryBudget(config, engine, min(sizes)).placed()
    yield check_fit(budget)
    yield check_host_memory(root, budget, share=min(len(sizes) / engine.ranks, 1))
    if budget.engine.has_host_tables and (obstacle := shared_memory.why_devices_cannot_map()):
        fix = "Each step will wait for the CPU to gather its n-gram rows. A newer kernel, or more devices, avoids that."
        yield Diagnosis("Linux kernel", "warning", obstacle, fix)


def _open(folder: str) -> "Checkpoint":
    if not Path(folder).is_dir():  # a hub name would start a 129 GiB download
        raise UserError(f"{folder} is not a folder. Give the one that holds config.json; in a container, mount it.")
    # Reading headers needs no device, and `import torch` would otherwise die of a broken torch_npu.
    with patch.dict(os.environ, TORCH_DEVICE_BACKEND_AUTOLOAD="0"):  # child processes do need it
        from longcat_ascend.checkpoint.reader import Checkpoint

    return Checkpoint.open(folder)


def _check_files(checkpoint: "Checkpoint") -> Iterator[Diagnosis]:
    size = sum(shard.stat().st_size for shard in {tensor.shard for tensor in checkpoint.stored.values()})
    yield Diagnosis("checkpoint", "ok", f"all {len(checkpoint.stored):,} tensors are there, {size / GIB:.1f} GiB")
    if not (checkpoint.folder / "tokenizer.json").is_file():
        fix = "Download it with the weights, or pass --tokenizer to vLLM."
        yield Diagnosis("tokenizer", "warning", f"{checkpoint.folder} has no tokenizer.json", fix)


def check_fit(budget: MemoryBudget) -> Diagnosis:
    engine, longest = budget.engine, budget.longest_context()
    detail = (
        f"tensor parallel {engine.tensor_parallel_size}, data parallel {engine.data_parallel_size}, n-gram tables on "
        f"the {engine.ngram_tables}: room for a context of {longest:,} tokens (modelled)"
    )
    if longest >= (engine.max_model_len or 1):
        return Diagnosis("engine", "ok", detail)
    fix = "Use more devices, W8A8 weights or a shorter --max-model-len. `longcat-ascend plan` compares them."
    return Diagnosis("engine", "warning" if longest else "failed", detail, fix)


def check_host_memory(root: Path, budget: MemoryBudget, share: float = 1) -> Diagnosis:
    """This host runs `share` of the engine's ranks. Tables that another engine holds here cost nothing more."""
    parts, available = budget.host_memory(), available_bytes(root)
    tables = parts.pop(TABLES)
    for_tables = 0 if shared_memory.is_held(tables) else needed_for(tables)
    needed = for_tables + needed_for(int(sum(parts.values()) * share))
    detail = f"{available / GIB:.1f} GiB available, {needed / GIB:.1f} GiB needed"
    if available >= needed:
        return Diagnosis("host memory", "ok", detail)
    status: Status = "failed" if available < for_tables else "warning"  # start-up refuses the first
    other = f"set {variable('ngram_tables')}=device" if for_tables else "lower --kv-offloading-size or --max-model-len"
    return Diagnosis("host memory", status, detail, f"Raise the container's memory limit, or {other}.")
