"""One engine, as `vllm serve` starts it. This is the only translation to vLLM's options and back."""

import json
from dataclasses import dataclass
from typing import Any

from longcat_ascend.checkpoint.weight_format import BFLOAT16, WeightFormat
from longcat_ascend.spec.kernel_options import table_choices, variable

PD_CONNECTOR = "MooncakeConnectorV2"  # carries pages from a prefiller to a decoder
# Fields that vLLM's `EngineArgs` has under the same name.
_VLLM_FIELDS = (
    "tensor_parallel_size",
    "data_parallel_size",
    "decode_context_parallel_size",
    "enable_expert_parallel",
    "dtype",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "gpu_memory_utilization",
    "kv_offloading_size",
    "enforce_eager",
)


def default_chunk(tensor_parallel_size: int) -> int:
    """Each chunk reads all the experts again, but stalls every decode. About 1,024 tokens a rank balances the two."""
    return min(max(1024 * tensor_parallel_size, 2048), 8192)


@dataclass(frozen=True)
class EngineSpec:
    """The defaults are those of `vllm serve`."""

    tensor_parallel_size: int = 1
    data_parallel_size: int = 1
    decode_context_parallel_size: int = 1  # ranks that share one KV cache, each holding a part of its pages
    enable_expert_parallel: bool = False

    weight_format: WeightFormat = BFLOAT16  # the checkpoint's; no option sets it
    dtype: str = "bfloat16"
    int8_kv_cache: bool = False
    int8_indexer_cache: bool = False
    draft_tokens: int = 0
    ngram_tables: str = "auto"  # or "device" or "host"
    kv_offloading_size: float | None = None  # GiB of host memory for a prefix cache
    kv_role: str | None = None  # "kv_producer" only prefills, for a "kv_consumer" that decodes
    kv_port: int | None = None  # the first of the ports on which they exchange pages

    max_model_len: int | None = None  # None takes the longest that fits
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None  # see `chunk`
    gpu_memory_utilization: float = 0.92
    enforce_eager: bool = False

    @classmethod
    def from_vllm_config(cls, config: Any, weight_format: WeightFormat = BFLOAT16) -> "EngineSpec":
        drafts, parallel, cache = config.speculative_config, config.parallel_config, config.cache_config
        model = drafts.target_model_config if drafts else config.model_config  # the draft's lacks the user's settings
        ascend = config.additional_config or {}  # has vllm-ascend's earlier names for the int8 caches
        transfer, chunk = config.kv_transfer_config, config.scheduler_config.max_num_batched_tokens
        is_apart = transfer is not None and transfer.kv_connector == PD_CONNECTOR
        return cls(
            parallel.tensor_parallel_size,
            parallel.data_parallel_size,
            parallel.decode_context_parallel_size,
            parallel.enable_expert_parallel,
            weight_format,
            dtype=str(model.dtype).removeprefix("torch."),
            int8_kv_cache=cache.cache_dtype == "int8" or bool(ascend.get("enable_sparse_sfa_c8")),
            int8_indexer_cache=config.attention_config.indexer_kv_dtype == "int8"
            or bool(ascend.get("enable_sparse_li_c8")),
            draft_tokens=drafts.num_speculative_tokens if drafts else 0,
            ngram_tables=table_choices()[0],
            kv_offloading_size=cache.kv_offloading_size,
            kv_role=transfer.kv_role if is_apart else None,
            kv_port=transfer.kv_port if is_apart else None,
            max_model_len=model.max_model_len if (model.original_max_model_len or 0) > 0 else None,
            max_num_seqs=config.scheduler_config.max_num_seqs,
            max_num_batched_tokens=None if chunk == default_chunk(parallel.tensor_parallel_size) else chunk,
            gpu_memory_utilization=cache.resolved_gpu_memory_utilization,
            enforce_eager=model.enforce_eager,
        )

    @property
    def ranks(self) -> int:
        """Each rank is one process on one device."""
        return self.tensor_parallel_size * self.data_parallel_size

    @property
    def chunk(self) -> int:
        """The most tokens in one step of one data-parallel rank."""
        return self.max_num_batched_tokens or default_chunk(self.tensor_parallel_size)

    @property
    def max_tokens(self) -> int:
        """In one step, over all data-parallel ranks."""
        return self.chunk * self.data_parallel_size

    @property
    def has_host_tables(self) -> bool:
        return self.ngram_tables == "host"

    def vllm_options(self) -> dict[str, Any]:
        """For `LLM(checkpoint, **options)`, whose own defaults differ from the server's. See also `environment`."""
        drafts = {"method": "mtp", "num_speculative_tokens": self.draft_tokens}
        transfer = {"kv_connector": PD_CONNECTOR, "kv_role": self.kv_role, "kv_port": self.kv_port}
        return {name: getattr(self, name) for name in _VLLM_FIELDS} | {
            "speculative_config": drafts if self.draft_tokens else None,
            "kv_transfer_config": {key: value for key, value in transfer.items() if value} if self.kv_role else None,
            "kv_cache_dtype": "int8" if self.int8_kv_cache else "auto",
            "attention_config": {"indexer_kv_dtype": "int8" if self.int8_indexer_cache else "auto"},
        }

    def vllm_flags(self) -> list[str]:
        """For `vllm serve CHECKPOINT`: the tensor-parallel size, and whatever else is not the default."""
        defaults, flags = EngineSpec().vllm_options(), []
        for name, value in self.vllm_options().items():
            if value != defaults[name] or name == "tensor_parallel_size":
                flags.append(f"--{name.replace('_', '-')}")
                flags += [] if value is True else [json.dumps(value) if isinstance(value, dict) else str(value)]
        return flags

    def environment(self) -> dict[str, str]:
        """The settings for which vLLM has no option."""
        return {} if self.ngram_tables == "auto" else {variable("ngram_tables"): self.ngram_tables}
