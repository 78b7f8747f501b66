import pytest
import torch

from tests.emulator.ops.calls import close, int8, limits, nz, randn, refuses, restores, run, strided

COUNTS, EXPERT_OF_ROW = torch.tensor([2, 0, 3]), [0, 0, 2, 2, 2]  # and two rows are left over


def gated(gate, up):
    return gate / (1 + torch.exp(-gate.double())) * up


def test_the_first_half_is_the_gate():
    x = randn(5, 32)
    close(run("npu_swiglu", x), gated(x[:, :16], x[:, 16:]))


@limits(({"input": strided}, "contiguous"), ({"input": randn(2, 3)}, "even"), ({"input": randn(0, 4)}, "empty"))
def test_limits(changes, message):
    refuses("npu_swiglu", {"input": randn(2, 4)}, changes, message)


def dequant_arguments():
    scales = {"weight_scale": torch.rand(3, 128), "activation_scale": torch.rand(7, 1) / 10}
    return {"x": int8(7, 128).int(), "group_index": COUNTS, "quant_mode": 1} | scales


@pytest.mark.parametrize("left", [True, False])
def test_dequant_swiglu_quant(left):
    call = dequant_arguments()
    codes, scales = run("npu_dequant_swiglu_quant", **call, activate_left=left)
    parts = (call["x"][:5] * call["weight_scale"][EXPERT_OF_ROW] * call["activation_scale"][:5]).chunk(2, 1)
    restores(codes[:5], scales[:5], gated(*(parts if left else parts[::-1])))
    assert scales[5:].isnan().all()


def test_dequant_swiglu_quant_of_floats():
    x = randn(5, 32)
    restores(*run("npu_dequant_swiglu_quant", x, activate_left=True, quant_mode=1), gated(*x.chunk(2, 1)))


@limits(
    ({"quant_mode": 0}, "not emulated"),
    ({"x": lambda x: x[:, :64]}, "multiple of 64"),
    ({"x": torch.Tensor.bfloat16}, "activation_scale must be None"),
    ({"activation_scale": None}, "activation_scale is required"),
    ({"weight_scale": torch.Tensor.bfloat16}, "weight_scale must be"),
    ({"weight_scale": lambda scale: scale[:2]}, "weight_scale must have shape"),
    ({"group_index": COUNTS.cumsum(0)}, "the groups must"),
)
def test_dequant_limits(changes, message):
    refuses("npu_dequant_swiglu_quant", dequant_arguments(), changes, message)


def test_clipped_swiglu_computes_only_the_counted_rows():
    x = randn(7, 64) * 4
    plain = run("npu_clipped_swiglu", x, group_index=COUNTS, alpha=1.0, limit=3e38, bias=0.0, interleaved=False)
    torch.testing.assert_close(plain[:5], run("npu_swiglu", x)[:5])
    assert plain[5:].isnan().all()
    gate, up = x[:, ::2].double().clamp(max=7), x[:, 1::2].double().clamp(-7, 7)
    expected = gate / (1 + (-1.702 * gate).exp()) * (up + 1)
    torch.testing.assert_close(run("npu_clipped_swiglu", x), expected.to(x.dtype))


def fused_arguments():
    scales = {"weight_scale": [torch.rand(3, 64) / 100], "x_scale": torch.rand(7) / 100}
    return {"x": int8(7, 32), "weight": [nz(int8(3, 32, 64))], "group_list": COUNTS.cumsum(0)} | scales


@pytest.mark.parametrize("form", ["cumulative", "counts", "vllm-ascend"])
def test_grouped_matmul_swiglu_quant(form):
    call = fused_arguments()
    (weight,), (scale,) = call["weight"], call["weight_scale"]
    if form == "vllm-ascend":
        call |= {"weight": weight, "weight_scale": scale}
        codes, scales, _ = run("_C_ascend::grouped_matmul_swiglu_quant_weight_nz", **call)
    else:
        call |= {"group_list": COUNTS, "group_list_type": 1} if form == "counts" else {}
        codes, scales = run("npu_grouped_matmul_swiglu_quant_v2", **call)
    x, matrices = call["x"].double() * call["x_scale"][:, None], weight.double() * scale[:, None]
    restores(codes[:5], scales[:5], gated(*torch.einsum("rk,rkn->rn", x[:5], matrices[EXPERT_OF_ROW]).chunk(2, 1)))
    assert scales[5:].isnan().all()


@limits(
    ({"weight": lambda weight: [weight[0].clone()]}, "FRACTAL_NZ"),
    ({"weight": lambda weight: weight * 2}, "each hold one tensor"),
    ({"weight": [nz(int8(3, 32, 10272))]}, "weight must have shape"),
    ({"x": torch.Tensor.bfloat16}, "x must be"),
    ({"x_scale": torch.Tensor.bfloat16}, "x_scale must be"),
    ({"bias": torch.ones(3, 64)}, "bias must be None"),
    ({"quant_dtype": torch.float8_e4m3fn}, "quant_dtype must be"),
    ({"group_list": COUNTS}, "the groups must"),
)
def test_fused_limits(changes, message):
    refuses("npu_grouped_matmul_swiglu_quant_v2", fused_arguments(), changes, message)
