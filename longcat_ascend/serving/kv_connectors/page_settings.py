"""What decides the bytes of a prompt's pages. Engines may exchange pages only if they agree on all of it."""

import hashlib
from itertools import groupby

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.spec.engine import EngineSpec

_SAMPLE_BYTES = 256


def page_settings(checkpoint: Checkpoint, engine: EngineSpec) -> dict[str, str | int]:
    """Under the names by which users know them."""
    return {
        "checkpoint": _fingerprint(checkpoint),
        "--dtype": engine.dtype,
        "--kv-cache-dtype": "int8" if engine.int8_kv_cache else "auto",
        "indexer_kv_dtype": "int8" if engine.int8_indexer_cache else "auto",
        "num_speculative_tokens": engine.draft_tokens,
    }


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Of the config and the start of every tensor: the same for any copy, and quick where a full hash takes minutes."""
    digest = hashlib.sha256(repr(checkpoint.config).encode())
    in_file_order = sorted(checkpoint.stored.values(), key=lambda tensor: (tensor.shard, tensor.offset))
    for shard, tensors in groupby(in_file_order, key=lambda tensor: tensor.shard):
        with shard.open("rb", buffering=0) as file:
            for tensor in tensors:
                file.seek(tensor.offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
