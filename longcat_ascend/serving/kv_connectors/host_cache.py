"""The prefix cache in host memory, with or without a disk behind it: vLLM's offloading connector, checked and set."""

import hashlib
import math
import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.config import KVTransferConfig, VllmConfig

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.errors import UserError
from longcat_ascend.files import file_version
from longcat_ascend.host.memory import available_bytes, needed_for
from longcat_ascend.serving.kv_connectors.page_settings import page_settings
from longcat_ascend.spec.chips import GIB
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.memory import MemoryBudget

CONNECTOR = "OffloadingConnector"
OPTIONS = ("cpu_bytes_to_use", "secondary_tiers", "pin_shared_mmap", "spec_name")
OWN_OPTIONS = ("spec_module_path", "indexer_block_bytes")  # set here, and met again if vLLM rebuilds its config
_SPEC = {"spec_name": "HostCacheSpec", "spec_module_path": "longcat_ascend.patches.host_cache_memory"}
_STOCK_SPECS = ("CPUOffloadingSpec", "TieringOffloadingSpec")  # ours does the job of both
_DISK_OPTIONS = {"type", "root_dir", "n_read_threads", "n_write_threads"}
_DISK_FORM = '"secondary_tiers": [{"type": "fs", "root_dir": FOLDER}]'


def set_up(vllm_config: VllmConfig, checkpoint: Checkpoint, engine: EngineSpec) -> None:
    transfer = vllm_config.kv_transfer_config = vllm_config.kv_transfer_config or KVTransferConfig()
    options = transfer.kv_connector_extra_config
    _refuse_other_backends(vllm_config, options.get("spec_name"))
    size = options.get("cpu_bytes_to_use") if engine.kv_offloading_size is None else engine.kv_offloading_size * GIB
    _check_size(size, caches=vllm_config.parallel_config.data_parallel_size_local)
    transfer.kv_connector, transfer.kv_role = CONNECTOR, "kv_both"
    options.update(_SPEC, indexer_block_bytes=MemoryBudget(checkpoint.config, engine, 0).indexer_block_bytes())
    options.setdefault("pin_shared_mmap", True)  # vllm-ascend falls back to pageable memory by itself
    if tiers := options.get("secondary_tiers"):
        disk = _the_disk(tiers)
        options["secondary_tiers"] = [disk | {"root_dir": _own_folder(disk["root_dir"], checkpoint, engine)}]


def _refuse_other_backends(vllm_config: VllmConfig, spec_name: str | None) -> None:
    parallel = vllm_config.parallel_config
    unserved = {
        "by another backend: drop --kv-offloading-backend": vllm_config.cache_config.kv_offloading_backend != "native",
        "by the simple connector: unset VLLM_USE_SIMPLE_KV_OFFLOAD": envs.VLLM_USE_SIMPLE_KV_OFFLOAD,
        f"by {spec_name}: drop spec_name": spec_name not in (None, _SPEC["spec_name"], *_STOCK_SPECS),
        "with tensor parallel across hosts: use data parallel across them": parallel.nnodes_within_dp > 1,
        "on Ray: drop --distributed-executor-backend": parallel.use_ray,
    }
    for feature, is_on in unserved.items():
        if is_on:
            raise UserError(f"longcat-ascend does not serve KV offloading {feature}.")


def _check_size(size: Any, caches: int) -> None:
    """Before the weights load. The cache's own allocation checks again, once the n-gram tables have their place."""
    if not isinstance(size, int | float) or not 0 < size < math.inf:
        raise UserError("The host cache needs a size: give --kv-offloading-size a number of GiB above 0.")
    if needed_for(int(size * caches)) > (available := available_bytes()):
        each = f" ({size / GIB:g} GiB for each of {caches} data-parallel ranks)" if caches > 1 else ""
        raise UserError(
            f"The host cache takes {size * caches / GIB:.1f} GiB{each} and a margin, but only "
            f"{available / GIB:.1f} GiB of host memory is free. Lower --kv-offloading-size, or raise the container's "
            "memory limit."
        )


def _the_disk(tiers: Any) -> dict[str, Any]:
    """vLLM's other tiers reach the network, one of them at an address that a request names."""
    match tiers:
        case [{"type": "fs", "root_dir": str(folder)} as disk] if folder and disk.keys() <= _DISK_OPTIONS:
            return disk
    raise UserError(f"longcat-ascend serves one tier behind the host cache, a disk. Give {_DISK_FORM}.")


def _own_folder(root: str, checkpoint: Checkpoint, engine: EngineSpec) -> str:
    """vLLM names its files by the checkpoint's path, so new weights at the same path would read the old ones' pages."""
    shards = sorted({tensor.shard for tensor in checkpoint.stored.values()})
    identity = version("longcat-ascend"), page_settings(checkpoint, engine), [*map(file_version, shards)]
    name = f"longcat-{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}"
    folder = Path(root).expanduser().absolute()
    folder = folder if folder.name == name else folder / name  # vLLM may build its config again from ours
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # pages give away the prompts that made them
    except OSError as error:
        raise UserError(f"The disk cache cannot use {root}: {error.strerror}. Give another root_dir.") from error
    if not os.access(folder, os.W_OK):
        raise UserError(f"The disk cache cannot write to {folder}. Give another root_dir.")
    return str(folder)
