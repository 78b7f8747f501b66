"""Every call in these tests runs on CPU and on meta tensors, which must agree on outputs and on limits."""

import importlib.util
from pathlib import Path

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from longcat_ascend.emulator import ops
from longcat_ascend.emulator.formats import FRACTAL_NZ, get_format, set_format
from longcat_ascend.emulator.ops.contract import LimitError
from longcat_ascend.emulator.ops.kernels import KERNELS

GARBAGE = torch.iinfo(torch.int32).max
bf16, fp16 = torch.bfloat16, torch.float16


def installed_library(package, pattern):
    spec = importlib.util.find_spec(package)
    return spec and next(Path(spec.origin).parent.glob(pattern), None)


REAL_TORCH_NPU = installed_library("torch_npu", "lib/libtorch_npu.so")


def find(name):
    """Through the dispatcher, unless a real torch_npu owns the names."""
    namespace, _, leaf = name.rpartition("::")
    if REAL_TORCH_NPU:
        return KERNELS[f"{namespace or 'npu'}::{leaf}"]
    assert namespace or leaf in ops.TORCH_NPU_OPS
    return getattr(getattr(torch.ops, namespace or "npu"), leaf)


def on_meta(arguments):
    def move(tensor):
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        set_format(meta, get_format(tensor))
        return meta

    return tree_map_only(torch.Tensor, move, arguments)


def run(name, *args, **kwargs):
    outputs = find(name)(*args, **kwargs)
    shapes = find(name)(*on_meta(args), **on_meta(kwargs))
    for output, shape in zip(tree_leaves(outputs), tree_leaves(shapes), strict=True):
        if isinstance(output, torch.Tensor):
            assert shape.is_meta
            assert (output.shape, output.dtype) == (shape.shape, shape.dtype)
            assert output.is_contiguous() == shape.is_contiguous()
    return outputs


def refuses(name, legal, changes, message):
    """`changes` maps an argument to a new value, or to a function of its legal one."""
    run(name, **legal)
    arguments = legal | {key: new(legal[key]) if callable(new) else new for key, new in changes.items()}
    error = NotImplementedError if "not emulated" in message else LimitError
    needs_values = any(words in message for words in ("must lie in [", "cumulative", "twice", "the groups", "must fit"))
    for call in [arguments] if needs_values else [arguments, on_meta(arguments)]:
        with pytest.raises(error) as refusal:
            find(name)(**call)
        assert message in str(refusal.value)


def limits(*cases):
    return pytest.mark.parametrize(("changes", "message"), cases, ids=[message for _, message in cases])


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(actual.double(), expected.double(), atol=tolerance, rtol=tolerance)


def restores(codes, scales, expected):
    """Each row uses the whole int8 range, and is within half a step of the float one."""
    assert codes.dtype == torch.int8
    close(scales, expected.abs().amax(-1) / 127)
    assert (codes - expected / scales[..., None]).abs().max() <= 0.501


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def int8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def nz(tensor):
    return find("npu_format_cast")(tensor, FRACTAL_NZ)


def strided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def rms(x, gamma, epsilon):
    x = x.double()
    return gamma * x / torch.sqrt((x * x).sum(-1, keepdim=True) / x.shape[-1] + epsilon)


def rotated(x, angles):
    """Neighbouring pairs, turned as complex numbers."""
    return torch.view_as_complex(x.double().unflatten(-1, (-1, 2)).contiguous()) * torch.exp(1j * angles.double())


def halves(z):
    return torch.cat([z.real, z.imag], -1)


def cos_sin(angles, dtype=torch.float32):
    return halves(torch.complex(angles, angles)).cos().to(dtype), halves(torch.complex(angles, angles)).sin().to(dtype)


class Paged:
    """Requests, given as (queries, keys), on shuffled pages; two padding rows follow their queries."""

    def __init__(self, requests, page_size=16):
        self.requests, self.page_size = requests, page_size
        columns = max(keys for _, keys in requests) // page_size + 1
        self.table = torch.randperm(len(requests) * columns).int().view(len(requests), columns)
        self.ends = int32(*(queries for queries, _ in requests)).cumsum(0).int()
        self.lengths = int32(*(keys for _, keys in requests))
        self.rows = int(self.ends[-1]) + 2
        self.shape = (self.table.numel(), page_size, 1)

    def queries(self, causal=True):
        """(row, request, keys that it sees)"""
        for request, (queries, keys) in enumerate(self.requests):
            for i in range(queries):
                seen = max(0, keys - queries + i + 1) if causal else keys
                yield int(self.ends[request]) - queries + i, request, seen

    def unpaged(self, cache):
        return cache[self.table.long()].flatten(1, 3).double()
