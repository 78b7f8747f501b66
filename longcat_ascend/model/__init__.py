"""The model on torch_npu's fused ops. `decoder.py` is the place to start."""

# torch_npu's ops that have no fallback.
REQUIRED_OPS = (
    "npu_dynamic_quant",
    "npu_format_cast",
    "npu_interleave_rope",
    "npu_kv_quant_sparse_flash_attention",
    "npu_kv_rmsnorm_rope_cache",
    "npu_lightning_indexer",
    "npu_quant_lightning_indexer",
    "npu_quant_matmul",
    "npu_scatter_nd_update_",
    "npu_transpose_batchmatmul",
)
