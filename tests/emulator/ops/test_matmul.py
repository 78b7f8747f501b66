import pytest
import torch

from tests.emulator.ops.calls import GARBAGE, bf16, close, int8, limits, nz, randn, refuses, run

COUNTS, EXPERT_OF_ROW = torch.tensor([2, 0, 3]), [0, 0, 2, 2, 2]  # and two rows are left over


@pytest.mark.parametrize(("order", "formula"), [((0, 1, 2), "bmk,bkn->mbn"), ((1, 0, 2), "mbk,bkn->mbn")])
def test_transpose_batchmatmul(order, formula):
    x, weight = randn(3, 5, 32).permute(order), randn(3, 32, 16)
    close(
        run("npu_transpose_batchmatmul", x, weight, perm_x1=order, perm_y=(1, 0, 2)), torch.einsum(formula, x, weight)
    )


@limits(
    ({"perm_x2": (0, 2, 1)}, "perm_x2 must be"),
    ({"perm_y": (0, 1, 2)}, "perm_y must be"),
    ({"bias": torch.ones(16)}, "bias must be None"),
    ({"batch_split_factor": 2}, "not emulated"),
    ({"input": lambda x: x[..., :24]}, "input must have shape"),
    ({"weight": lambda weight: weight[..., :8]}, "weight must have shape"),
    ({"weight": torch.Tensor.half}, "weight must be"),
    ({"input": torch.zeros(1, 128, 512), "weight": torch.zeros(128, 512, 16)}, "below 65536"),
)
def test_transpose_batchmatmul_limits(changes, message):
    legal = {"input": randn(5, 3, 32), "weight": randn(3, 32, 16), "perm_x1": (1, 0, 2)}
    refuses("npu_transpose_batchmatmul", legal, changes, message)


def test_int32_sums_are_exact_and_unscaled():
    x, weight = int8(3, 9000).abs(), int8(9000, 16).abs()  # past what float32 holds
    out = run("npu_quant_matmul", x, nz(weight), torch.rand(16), output_dtype=torch.int32)
    assert torch.equal(out.long(), x.long() @ weight.long())


def quant_matmul_arguments(dtype):
    scales = {"scale": torch.rand(16).to(dtype) / 100, "pertoken_scale": torch.rand(3) / 100}
    return {"x1": int8(3, 32), "x2": int8(32, 16), "output_dtype": dtype} | scales


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (bf16, 2**-8)])
def test_quant_matmul(dtype, tolerance):
    call = quant_matmul_arguments(dtype)
    out = run("npu_quant_matmul", **call)
    assert out.dtype == dtype
    close(
        out, (call["x1"].double() * call["pertoken_scale"][:, None]) @ (call["x2"].double() * call["scale"]), tolerance
    )


@limits(
    ({"output_dtype": None}, "not emulated"),
    ({"output_dtype": torch.float16}, "scale must be torch.float32"),
    ({"output_dtype": torch.int32}, "pertoken_scale must be None"),
    ({"x1": torch.Tensor.bfloat16}, "x1 must be"),
    ({"x1": lambda x: x[:0]}, "x1 must have shape"),
    ({"x2": torch.t}, "x2 must have shape"),
    ({"scale": lambda scale: scale[:, None]}, "scale must have shape"),
    ({"pertoken_scale": lambda scale: scale[:, None]}, "pertoken_scale must have shape"),
    ({"pertoken_scale": torch.Tensor.bfloat16}, "pertoken_scale must be torch.float32"),
)
def test_quant_matmul_limits(changes, message):
    refuses("npu_quant_matmul", quant_matmul_arguments(bf16), changes, message)


def grouped(x, weight):
    return {"x": [x], "weight": [weight], "group_list": COUNTS, "split_item": 2, "group_type": 0, "group_list_type": 1}


def by_row(call):
    return torch.einsum("rk,rkn->rn", call["x"][0][:5].double(), call["weight"][0][EXPERT_OF_ROW].double())


@pytest.mark.parametrize(
    "groups", [{}, *({"group_list": COUNTS.cumsum(0), "group_list_type": kind} for kind in (0, None))]
)
def test_grouped_matmul(groups):
    call = grouped(randn(7, 32), randn(3, 32, 16)) | groups
    (out,) = run("npu_grouped_matmul", **call)
    close(out[:5], by_row(call))
    assert out[5:].isnan().all()


def test_int8_grouped_matmul():
    call, scale, row_scale = grouped(int8(7, 32), nz(int8(3, 32, 16))), torch.rand(3, 16), torch.rand(7)
    (sums,) = run("npu_grouped_matmul", **call, output_dtype=torch.int32)
    assert torch.equal(sums[:5].double(), by_row(call))
    assert (sums[5:] == GARBAGE).all()
    (out,) = run("npu_grouped_matmul", **call, scale=[scale], per_token_scale=[row_scale], output_dtype=torch.float32)
    close(out[:5], by_row(call) * scale[EXPERT_OF_ROW] * row_scale[:5, None])


@limits(
    ({"split_item": 0}, "split_item=0 is not emulated"),
    ({"group_type": None}, "group_type must be"),
    ({"x": lambda x: x * 2}, "more than one tensor in x is not emulated"),
    ({"x": lambda x: [x[0].T.contiguous().T]}, "x must not be transposed"),
    ({"weight": lambda weight: [weight[0].float()]}, "weight must be"),
    ({"weight": [int8(1025, 32, 16)]}, "weight must have shape"),
    ({"weight": [int8(1, 32, 16)], "group_list": COUNTS[:1]}, "longer than 1"),
    ({"group_list": torch.Tensor.int}, "group_list must be"),
    ({"group_list": COUNTS[:2]}, "group_list must have shape"),
    ({"group_list": COUNTS * 2}, "the groups must"),
    ({"group_list_type": 0}, "the groups must have no negative size"),
    ({"scale": lambda scale: [scale[0].float()]}, "for an output of torch.bfloat16, must be torch.bfloat16"),
    ({"per_token_scale": [torch.ones(7, 1)]}, "per_token_scale must have shape"),
    ({"output_dtype": torch.int32}, "scale must be None"),
)
def test_grouped_matmul_limits(changes, message):
    legal = grouped(int8(7, 32), int8(3, 32, 16)) | {"scale": [randn(3, 16, dtype=bf16)], "output_dtype": bf16}
    refuses("npu_grouped_matmul", legal, changes, message)
