"""The self-test. An op that behaves otherwise than documented must not give quietly wrong text.

Before any weight is loaded, since their layouts depend on the kernel options, the model's own blocks run on a few
seeded tokens against the reference. Where they differ, a fallback is taken; with none left, the engine does not start.
"""

import functools
import os
from contextlib import nullcontext
from dataclasses import replace

from vllm.logger import init_logger

from longcat_ascend.checkpoint.weight_format import WeightFormat
from longcat_ascend.comparison import Precision
from longcat_ascend.errors import UserError
from longcat_ascend.host.risky_step import RiskyStep
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.selftest.fixture import TrialSetup
from longcat_ascend.selftest.trial import Trial, switches
from longcat_ascend.selftest.trials import DOUBTFUL, FIRST_COLLECTIVES
from longcat_ascend.selftest.vote import on_any_rank
from longcat_ascend.spec import hccl
from longcat_ascend.spec.kernel_options import KernelOptions, choice, variable

logger = init_logger("vllm.longcat_ascend")


def confirmed(context: LoadContext) -> LoadContext:
    """`context`, with kernel options that every rank computes correctly."""
    engine, precision = context.engine, Precision.of(context.engine)
    setup = TrialSetup(
        context.config, context.device, precision, context.kernels, context.tp_shard.count, engine=engine
    )
    # Not the engine's repr, in which a set's order differs from one process to the next.
    circumstances = repr((context.checkpoint.folder, engine.vllm_flags(), os.environ.get(hccl.VARIABLE)))
    return replace(context, kernels=working_kernels(setup, circumstances))


@functools.cache  # the MTP head asks again
def working_kernels(setup: TrialSetup, circumstances: str) -> KernelOptions:
    if setup.engine.ranks > 1:
        _try_hccl(setup)
    for weight_format in _formats_of_layers(setup):
        setup = replace(setup, precision=replace(setup.precision, weight_format=weight_format))
        for trial in DOUBTFUL:
            step = RiskyStep(f"the trial of {trial.name}", circumstances)
            setup = replace(setup, kernels=_first_correct(trial, setup, step))
    return setup.kernels


def _try_hccl(setup: TrialSetup) -> None:
    mode = os.environ.get(hccl.VARIABLE, "")
    step = hccl.first_use(setup.engine, mode)
    on_any_rank(False)  # so that no rank spends its time limit waiting for a late one
    with step.watched():
        fault = FIRST_COLLECTIVES.attempt(setup).fault
    if fault := on_any_rank(fault):
        step.record_failure()
        fix = (
            f"The next start avoids {hccl.VARIABLE}={mode}, unless you set it." if mode else "Check the devices' links."
        )
        raise UserError(f"LongCat self-test: {fault}. {fix}")


def _formats_of_layers(setup: TrialSetup) -> list[WeightFormat]:
    """Trials build layer 0, and a checkpoint's layers may differ in what is int8. Each kind takes that place once."""
    stored, kinds = setup.precision.weight_format, []
    for layer in (f"model.layers.{number}." for number in range(setup.config.num_layers)):
        floats = (group.replace(layer, "model.layers.0.") for group in stored.float_groups if group.startswith(layer))
        kinds.append(replace(stored, float_groups=frozenset(floats)))
    return list(dict.fromkeys(kinds))


def _first_correct(trial: Trial, setup: TrialSetup, step: RiskyStep) -> KernelOptions:
    forced = [name for name in trial.settings if choice(name) == "on"]
    *faster, plainest = trial.alternatives(setup.kernels, keep=forced)
    faults: list[str] = []
    if faster and (failure := on_any_rank(step.earlier_failure())):
        faster, faults = [], [failure]  # not one option at a time, since each wrong guess would cost a restart
    for kernels in (*faster, plainest):
        with nullcontext() if kernels is plainest else step.watched():
            fault = trial.attempt(replace(setup, kernels=kernels)).fault
        if not (fault := on_any_rank(fault)):
            if faults:
                logger.warning("LongCat self-test: %s. Going on with %s.", faults[0], switches(setup.kernels, kernels))
            return kernels
        faults.append(fault)
    fix = f"Unset {' and '.join(map(variable, forced))}." if forced else "No fallback computes it correctly."
    if faster and " raised " in faults[0]:  # a device fault fails all that follows it
        step.record_failure()
        fix += f" That attempt may have broken the device, so the next start uses {switches(setup.kernels, plainest)}."
    raise UserError(f"LongCat self-test: {faults[0 if faster else -1]}. {fix} `longcat-ascend check` says more.")
