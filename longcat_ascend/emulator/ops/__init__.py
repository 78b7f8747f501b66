"""The fused ops of torch_npu and vllm-ascend, as plain torch functions that enforce the vendor's limits.

`kernels` lists the functions and registers nothing, so it can be imported beside a real torch_npu. `registration`
defines them in `torch.ops`, and is imported as soon as `TORCH_NPU_OPS` is asked for.
"""


def __getattr__(name: str) -> list[str]:
    if name != "TORCH_NPU_OPS":
        raise AttributeError(name)
    from .registration import TORCH_NPU_OPS

    return TORCH_NPU_OPS
