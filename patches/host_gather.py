"""Target: vllm-ascend's gather from host memory, which it keeps in DeepSeek-V4.1's model folder.

Why: our n-gram tables need the same kernel and the same CANN calls, and they have no public name. Nothing is changed.
Goes when: vllm-ascend offers them to other models.
"""

import ctypes

from vllm_ascend.models.deepseek_v41.engram import npu as engram

TARGETS = (
    "vllm_ascend.models.deepseek_v41.engram.npu:_host_library",
    "vllm_ascend.models.deepseek_v41.engram.npu:gather_dequantize_host_uva",
    "vllm_ascend.models.deepseek_v41.engram.npu:CHUNK_ROWS",
)


def cann() -> ctypes.CDLL:
    return engram._host_library()
