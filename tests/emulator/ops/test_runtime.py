import torch

from longcat_ascend.emulator.formats import FRACTAL_NZ, ND
from tests.emulator.ops.calls import close, fp16, limits, randn, refuses, run


def test_a_cast_keeps_the_values_and_tags_only_its_result():
    weight = randn(32, 16).T
    tiled = run("npu_format_cast", weight, FRACTAL_NZ)
    assert torch.equal(tiled, weight)
    tensors = weight, tiled, torch.nn.Parameter(tiled).data, run("npu_format_cast", tiled, ND)
    assert [run("get_npu_format", tensor) for tensor in tensors] == [ND, FRACTAL_NZ, FRACTAL_NZ, ND]


@limits(
    ({"acl_format": 99}, "acl_format must be"),
    ({"acl_format": 3}, "not emulated"),
    ({"input": torch.flatten}, "two dimensions"),
)
def test_cast_limits(changes, message):
    refuses("npu_format_cast", {"input": randn(16, 16), "acl_format": FRACTAL_NZ}, changes, message)


def test_the_warm_up_op_accumulates():
    x, weight, total = randn(2, 4, dtype=fp16), randn(2, 4, dtype=fp16), torch.ones(4, 4)
    run("_npu_matmul_add_fp32", x, weight, total)
    close(total, 1 + x.double().T @ weight.double())
