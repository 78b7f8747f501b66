"""Make an ordinary computer pass for an Ascend host, without changing an installed file."""

import atexit
import functools
import gc
import sys
import types
from typing import Any

import torch

from longcat_ascend.emulator import loopback, shapes_only
from longcat_ascend.emulator.build import cache_folder
from longcat_ascend.emulator.modules import after_import, invent, override, placeholders
from longcat_ascend.emulator.native import SETTINGS

_SMALLEST_CARD = 29 << 30  # what torch sees of a 32 GB card

# Native libraries. vllm-ascend's ops are in ops/; it copes with vLLM's CUDA ones being absent, not with their failing.
sys.modules["vllm_ascend.vllm_ascend_C"] = types.ModuleType("vllm_ascend.vllm_ascend_C")
sys.modules["vllm.cumem_allocator"] = None  # type: ignore[assignment]
invent("fla_npu.ops.ascendc", __getattr__=placeholders("fla_npu"))
invent("acl.rt", __getattr__=placeholders("acl.rt"))

_torchvision = torch.library.Library("torchvision", "FRAGMENT")


@after_import("torchvision.extension")
def _declare_torchvision_ops(extension: Any) -> None:
    """vllm-ascend always imports torchvision, whose CUDA build cannot load these two ops but insists on them."""
    if not extension._has_ops():
        for name in ("nms", "qnms"):
            _torchvision.define(f"{name}(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")


@after_import("triton")
def _interpret_triton(triton: Any) -> None:
    from longcat_ascend.emulator import triton_interpreter, triton_kernels, triton_shortcuts

    triton_interpreter.install()
    triton_shortcuts.install()
    triton_kernels.install()


@after_import("vllm_ascend._build_info")
def _pass_for_the_chips_build(build_info: Any) -> None:
    override(build_info, __device_type__=SETTINGS.chip)


@after_import("vllm_ascend.cpu_binding")
def _bind_no_cpus(cpu_binding: Any) -> None:
    """On ARM it would ask npu-smi for the topology, then move interrupts and memory."""
    override(cpu_binding, bind_cpus=lambda *args, **kwargs: None)


@after_import("vllm_ascend.observability.runtime_config.config")
def _leave_the_working_directory_alone(config: Any) -> None:
    override(config, default_runtime_root=lambda: cache_folder() / "runtime")


@after_import("vllm.distributed.device_communicators.shm_broadcast")
def _sleep_instead_of_spinning(shm_broadcast: Any) -> None:
    """A reader spins for a second after each message, on a core that another rank needs."""
    condition = shm_broadcast.SpinCondition
    condition.__init__ = functools.partialmethod(condition.__init__, busy_loop_s=0)


@after_import("vllm.v1.worker.gpu.warmup")
def _warm_up_with_few_requests(warmup: Any) -> None:
    """Its batches exist to compile Triton kernels. The interpreter compiles nothing, and pays for every request."""
    cap = warmup._cap_num_warmup_reqs
    warmup._cap_num_warmup_reqs = lambda runner, requests, tokens: cap(runner, min(requests, 2), tokens)


@after_import("vllm.v1.worker.gpu.model_runner")
def _measure_memory_without_computing(model_runner: Any) -> None:
    """The profile run is the largest batch possible, and only its allocations matter. Triton kernels make none."""
    from longcat_ascend.emulator import triton_kernels

    runner = model_runner.GPUModelRunner
    runner.profile_run = shapes_only.temporarily()(runner.profile_run)
    runner._dummy_sampler_run = triton_kernels.skipped()(runner._dummy_sampler_run)


@after_import("vllm_ascend.worker.worker")
def _leave_a_small_device_its_warm_up(worker_module: Any) -> None:
    """vllm-ascend shrinks the batch by how far free memory is below 16 GiB, and fails once no request fits in it."""
    if SETTINGS.memory_bytes < _SMALLEST_CARD:
        override(worker_module, _warmup_token_budget=lambda free_bytes, headroom, tokens: tokens)


@after_import("vllm_ascend.worker.worker")
@after_import("vllm_ascend.worker.v2.model_runner")
def _spare_the_collector_the_imports(module: Any) -> None:
    """vLLM collects garbage a dozen times as it starts, each time through the millions of objects of its imports."""
    gc.freeze()


@after_import("vllm.utils.gc_utils")
def _keep_the_imports_frozen(gc_utils: Any) -> None:
    """vLLM thaws everything after each capture, and would then go through the imports twice more."""
    override(gc_utils, gc=types.SimpleNamespace(**vars(gc) | {"unfreeze": lambda: None}))


@after_import("transformers.utils.auto_docstring")
def _write_no_docstrings(module: Any) -> None:
    """transformers composes one for each method of the dozens of models that vllm-ascend imports."""
    override(module, auto_method_docstring=lambda method, **_: method, auto_class_docstring=lambda cls, **_: cls)


gc.set_threshold(50_000, 20, 100)  # Python's own collections start every 700 objects
atexit.register(gc.freeze)  # and it makes several more as it ends
loopback.install()
