import torch

from tests.emulator.ops.calls import bf16, close, cos_sin, halves, limits, randn, refuses, rotated, run, strided


def test_interleave_rope_takes_pairs_and_gives_halves():
    x, angles = randn(5, 3, 1, 64), randn(5, 1, 1, 32)
    close(run("npu_interleave_rope", strided(x), *cos_sin(angles)), halves(rotated(x, angles)))


def test_rotary_mul_on_halves():
    x, angles = randn(5, 3, 32), randn(5, 1, 16)
    pairs = torch.stack(x.chunk(2, -1), -1).flatten(-2)
    close(run("npu_rotary_mul", x, *cos_sin(angles)), halves(rotated(pairs, angles)))


def test_rotary_mul_on_pairs():
    x, angles = randn(2, 1200, 3, 8), randn(1, 1200, 1, 4)
    twice = angles.repeat_interleave(2, -1)
    out = run("npu_rotary_mul", x, twice.cos(), twice.sin(), "interleave")
    close(out, torch.view_as_real(rotated(x, angles)).flatten(-2))


@limits(
    ({"x": lambda x: x[..., :32]}, "x must have shape"),
    ({"cos": torch.Tensor.float}, "cos must be torch.bfloat16"),
    ({"cos": lambda cos: cos.repeat(1, 3, 1, 1)}, "cos must have shape"),
    ({"sin": strided}, "sin must be contiguous"),
)
def test_interleave_rope_limits(changes, message):
    cos, sin = cos_sin(randn(5, 1, 1, 32), bf16)
    refuses("npu_interleave_rope", {"x": randn(5, 3, 1, 64, dtype=bf16), "cos": cos, "sin": sin}, changes, message)


@limits(
    ({"rotary_mode": "quarter"}, "rotary_mode must be"),
    ({"rotate": torch.eye(8)}, "not emulated"),
    ({"input": lambda x: x[0, 0]}, "3 or 4 dimensions"),
    (dict.fromkeys(["input", "r1", "r2"], lambda x: x[0]), "4 dimensions when interleaved"),
    ({"input": lambda x: x.repeat(1, 1, 1, 112)}, "input must have shape"),
    ({"input": lambda x: x.repeat(1, 1, 400, 1)}, "below 1000"),
    (dict.fromkeys(["r1", "r2"], lambda r: r.repeat(1, 1, 3, 1)), "nothing else when interleaved"),
    ({"r1": torch.Tensor.float}, "r1 must be"),
    ({"r2": lambda r: r + 2}, "must lie in [-1, 1]"),
)
def test_rotary_mul_limits(changes, message):
    cos, sin = cos_sin(randn(1, 5, 1, 4), bf16)
    legal = {"input": randn(1, 5, 3, 8, dtype=bf16), "r1": cos, "r2": sin, "rotary_mode": "interleave"}
    refuses("npu_rotary_mul", legal, changes, message)
