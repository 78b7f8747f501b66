"""How the checked engine is started."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.limits import PAGE

_MAX_REQUESTS = 4


def engine_options(engine: EngineSpec, folder: Path, config: LongcatConfig, longest: int) -> dict[str, Any]:
    """No more memory than the prompts need, and steps so short that the long prompt crosses several edges."""
    block = PAGE * engine.decode_context_parallel_size
    blocks = (longest + 2 * config.mtp_steps) // block + 1
    chunk = min(max(config.index_topk * 3 // 4, 64), 512)
    small = replace(engine, max_model_len=blocks * block, max_num_seqs=_MAX_REQUESTS, max_num_batched_tokens=chunk)
    return small.vllm_options() | {
        "model": str(folder),
        "skip_tokenizer_init": True,
        "disable_log_stats": False,
        "num_gpu_blocks_override": _MAX_REQUESTS * (blocks + 1),
        "worker_cls": "longcat_ascend.accuracy.recorder.RecordingWorker",
    }
