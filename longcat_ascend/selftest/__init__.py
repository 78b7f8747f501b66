"""The start-up guard. An op that behaves otherwise than documented must not give quietly wrong text.

Before any weight is loaded, since their layouts depend on the kernels, the model's own blocks run on a few seeded
tokens against the reference. Where they differ, the other path is taken; with none left, the engine does not start.
"""

import functools
from dataclasses import replace

import torch
from vllm.distributed import get_dp_group, get_tp_group
from vllm.logger import init_logger

from longcat_ascend.comparison import Precision
from longcat_ascend.errors import UserError
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.selftest.fixture import TrialSetup
from longcat_ascend.selftest.trial import Trial, switches
from longcat_ascend.selftest.trials import DOUBTFUL
from longcat_ascend.spec.kernel_options import KernelOptions, choice, variable

logger = init_logger("vllm.longcat_ascend")


def confirmed(context: LoadContext) -> LoadContext:
    """`context`, on kernels that every rank computes correctly."""
    precision = Precision.of(context.engine)
    setup = TrialSetup(context.config, context.device, precision, context.kernels, context.tp_shard.count)
    return replace(context, kernels=working_kernels(setup))


@functools.cache  # the MTP head asks again
def working_kernels(setup: TrialSetup) -> KernelOptions:
    for trial in DOUBTFUL:
        setup = replace(setup, kernels=_first_sound(trial, setup))
    return setup.kernels


def _first_sound(trial: Trial, setup: TrialSetup) -> KernelOptions:
    forced = [name for name in trial.settings if choice(name) == "on"]
    faults: list[str] = []
    for kernels in trial.alternatives(setup.kernels, keep=forced):
        fault = _on_any_rank(trial.attempt(replace(setup, kernels=kernels)).fault)
        if not fault:
            if faults:
                logger.warning(
                    "LongCat start-up probe: %s. Going on as with %s.", faults[0], switches(setup.kernels, kernels)
                )
            return kernels
        faults.append(fault)
    cure = f"Unset {' and '.join(map(variable, forced))}." if forced else "No other path computes it correctly."
    if not forced and kernels != setup.kernels and " raised " in faults[0]:  # a device fault fails all that follows it
        cure += f" If that attempt left the device unusable, start again with {switches(setup.kernels, kernels)}."
    raise UserError(f"LongCat start-up probe: {faults[0]}. {cure} `longcat-ascend check --level ops` says more.")


def _on_any_rank(fault: str) -> str:
    """The first rank's fault that has one, so that all ranks take the same path."""
    for group in (get_tp_group(), get_dp_group()):
        if group.world_size > 1:
            faults = [""] * group.world_size
            torch.distributed.all_gather_object(faults, fault, group=group.cpu_group)
            fault = next(filter(None, faults), "")
    return fault
