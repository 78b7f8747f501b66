"""Target: the user's `indexer_kv_dtype`, which moves to an earlier vllm-ascend option that means the same to us.

Why: with W8A8 on A3 it makes vllm-ascend parse layer names, and assert that none holds two numbers. Ours do.
Goes when: vllm-ascend parses only the names of its own indexers.
"""

from typing import Any

TARGETS = ("vllm_ascend.ascend_config:AscendConfig.enable_sparse_li_c8",)


def apply(vllm_config: Any) -> None:
    if vllm_config.attention_config.indexer_kv_dtype == "int8":
        vllm_config.attention_config.indexer_kv_dtype = "auto"
        vllm_config.additional_config = {**(vllm_config.additional_config or {}), "enable_sparse_li_c8": True}
