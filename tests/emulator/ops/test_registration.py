import os
import re
import subprocess
import sys
import zipfile

import pytest
import torch

from longcat_ascend.emulator.ops.kernels import KERNELS
from longcat_ascend.emulator.ops.schema import schema
from tests.emulator.ops.calls import REAL_TORCH_NPU, find, installed_library, randn


@pytest.fixture(scope="module")
def torch_npu_library(pytestconfig):
    if REAL_TORCH_NPU:
        return REAL_TORCH_NPU.read_bytes()
    folder = pytestconfig.cache.mkdir("torch_npu-2.13.0")
    if not any(folder.glob("*.whl")):
        options = ["--no-deps", "--only-binary=:all:", "--retries=1", "--dest", folder]
        command = [sys.executable, "-m", "pip", "download", *options, "torch_npu==2.13.0"]
        download = subprocess.run(command, capture_output=True, text=True)
        if download.returncode:
            pytest.skip(f"cannot download the torch_npu wheel: {download.stderr.strip()[-200:]}")
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        return wheel.read("torch_npu/lib/libtorch_npu.so")


def described(text):
    """Everything in a schema but the names of its results."""
    parsed = torch._C.parse_schema(text)
    return str(parsed).partition(" -> ")[0], [(str(result.type), result.is_write) for result in parsed.returns]


def assert_compiled_into(library, namespace):
    # The warm-up op has its schema in another library, ATB's.
    names = [name for name in KERNELS if name.startswith(namespace) and name != "npu::_npu_matmul_add_fp32"]
    assert names
    for name in names:
        leaf = name.partition("::")[2]
        (published,) = set(re.findall(rb"%b\((?<=\0%b\()[^\0]*->[^\0]*" % (leaf.encode(), leaf.encode()), library))
        assert described(leaf + schema(KERNELS[name])) == described(published.decode())


def test_schemas_are_those_of_the_published_torch_npu(torch_npu_library):
    assert_compiled_into(torch_npu_library, "npu::")


def test_schemas_are_those_of_the_installed_vllm_ascend():
    library = installed_library("vllm_ascend", "vllm_ascend_C*.so")
    if not library:
        pytest.skip("vllm-ascend's native library is not installed")
    assert_compiled_into(library.read_bytes(), "_C_ascend::")


def test_the_functions_import_without_registering():
    script = """
import torch
from longcat_ascend.emulator.ops.kernels import KERNELS
assert KERNELS["npu::npu_swiglu"](torch.ones(1, 4)).shape == (1, 2)
assert not hasattr(torch.ops.npu, "npu_swiglu")
"""
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}, check=True)


def test_a_kernel_can_be_replaced_while_running(monkeypatch):
    x = randn(2, 4)
    monkeypatch.setitem(KERNELS, "npu::npu_swiglu", lambda input: -input)
    assert torch.equal(find("npu_swiglu")(x), -x)


def test_a_refusal_names_the_op_and_its_document():
    with pytest.raises(RuntimeError, match=r"npu::npu_swiglu: .* \(see torch_npu-npu_swiglu.md\)"):
        find("npu_swiglu")(randn(2, 3))
