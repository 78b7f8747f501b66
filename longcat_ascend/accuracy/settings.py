"""How the checked engine is set up."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.comparison import Precision

_PAGE = 128
_MOST_REQUESTS = 4


@dataclass(frozen=True)
class Settings:
    precision: Precision
    cards: int | None = None  # all that the model can use
    expert_parallel: bool = False
    mtp: bool = True
    graphs: bool = True

    def vllm_options(self, folder: Path, config: LongcatConfig, longest: int) -> dict[str, Any]:
        """No more memory than the prompts need, and steps so short that the long prompt crosses several edges."""
        pages = (longest + 2 * config.mtp_steps) // _PAGE + 1
        drafting = {"method": "mtp", "num_speculative_tokens": config.mtp_steps}
        return {
            "model": str(folder),
            "dtype": str(self.precision.dtype).removeprefix("torch."),
            "kv_cache_dtype": "int8" if self.precision.int8_kv_cache else "auto",
            "attention_config": {"indexer_kv_dtype": "int8" if self.precision.int8_indexer_cache else "auto"},
            "tensor_parallel_size": self.cards,
            "enable_expert_parallel": self.expert_parallel,
            "speculative_config": drafting if self.mtp else None,
            "enforce_eager": not self.graphs,
            "skip_tokenizer_init": True,
            "disable_log_stats": False,
            "max_model_len": pages * _PAGE,
            "max_num_seqs": _MOST_REQUESTS,
            "max_num_batched_tokens": min(max(config.index_topk * 3 // 4, 64), 512),
            "num_gpu_blocks_override": _MOST_REQUESTS * (pages + 1),
            "worker_cls": "longcat_ascend.accuracy.recorder.RecordingWorker",
        }
