"""Level 1: the self-test's trials with each fallback and in every precision, with each fused op in them shadowed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import torch_npu
import vllm_ascend.ops  # noqa: F401  # entered from our model, its modules import each other in a circle
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm_ascend.utils import enable_custom_op

from longcat_ascend.accuracy.findings import OPS, Finding
from longcat_ascend.accuracy.shadow import Shadow
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.weight_format import W8A8
from longcat_ascend.comparison import Measure, Precision
from longcat_ascend.selftest.fixture import TrialSetup
from longcat_ascend.selftest.trial import Trial, switches
from longcat_ascend.selftest.trials import EVERY
from longcat_ascend.spec.kernel_options import KernelOptions


def try_ops(options: dict[str, Any], config: LongcatConfig, chosen: Precision) -> list[Finding]:
    """On the first device, before an engine starts."""
    vllm_config = EngineArgs(**options).create_engine_config()
    torch_npu.npu.set_device(0)
    torch_npu.npu.config.allow_internal_format = True  # as vllm-ascend's workers do
    enable_custom_op()
    device, ranks = torch.device("npu", 0), options["tensor_parallel_size"]
    setup = TrialSetup(config, device, chosen, KernelOptions.fastest(config, ranks), ranks, thorough=True)
    findings: dict[tuple[str, bool], Finding] = {}
    with set_current_vllm_config(vllm_config):
        for precision in dict.fromkeys([chosen, Precision(chosen.dtype), Precision(chosen.dtype, W8A8, True, True)]):
            for trial in EVERY:
                for found in _with_each_fallback(trial, replace(setup, precision=precision), precision == chosen):
                    key = found.aspect, found.in_use
                    findings[key] = max(findings.get(key, found), found, key=lambda finding: finding.excess)
    torch_npu.npu.empty_cache()
    return [found for found in findings.values() if found.in_use or (found.aspect, True) not in findings]


def _with_each_fallback(trial: Trial, setup: TrialSetup, is_chosen: bool) -> Iterator[Finding]:
    tried = []
    for kernels in trial.alternatives(setup.kernels):
        with Shadow(trial.block, setup.precision) as shadow:
            outcome = trial.attempt(replace(setup, kernels=kernels))
        tried.append((kernels, outcome, shadow.measures))
    sound = (kernels for kernels, outcome, ops in tried if not outcome.fault and all(op.excess() <= 1 for op in ops))
    way_out = next((switches(setup.kernels, kernels) for kernels in sound), None)
    fix = {None: "; no fallback avoids it", "": ""}.get(way_out, f"; set {way_out}")
    for kernels, (measures, fault), ops in tried:
        in_use, switched = is_chosen and kernels == setup.kernels, switches(setup.kernels, kernels)
        for op in ops:
            symptom = f" ({op.symptom})" if op.symptom else ""
            yield _finding(op, f"{op.aspect} differs from its CPU definition{symptom}{fix}", in_use)
        name = f"trial of {trial.name} ({'; '.join(filter(None, (str(setup.precision), switched)))})"
        if measures:
            yield _finding(replace(max(measures, key=Measure.excess), aspect=name), fault + fix, in_use)
        elif fault:
            yield Finding(
                OPS, trial.block, name, torch.inf, torch.inf, setup.precision.least_noise, fault + fix, in_use
            )


def _finding(measure: Measure, cause: str, in_use: bool) -> Finding:
    excess, error, noise = measure.excess(), float(measure.errors.mean()), float(measure.noise.mean())
    return Finding(OPS, measure.block, measure.aspect, excess, error, noise, cause if excess > 1 else "", in_use)
