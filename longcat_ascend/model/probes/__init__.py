"""The start-up guard. An op that behaves otherwise than documented must not give quietly wrong text.

Before any weight is loaded, since their layouts depend on the paths, the model's own blocks run on a few seeded
tokens against the reference. Where they differ, the other path is taken; with none left, the engine does not start.
"""

import functools
from dataclasses import replace

import torch
from vllm.distributed import get_dp_group, get_tp_group
from vllm.logger import init_logger

from longcat_ascend.comparison import Precision
from longcat_ascend.errors import UserError
from longcat_ascend.model.paths import Paths, choice, variable
from longcat_ascend.model.probes.rig import Setup
from longcat_ascend.model.probes.trials import DOUBTFUL, Trial, switches
from longcat_ascend.model.source import Source

logger = init_logger("vllm.longcat_ascend")


def confirmed(source: Source) -> Source:
    """`source`, on paths that every card computes correctly."""
    precision = Precision(source.dtype, source.checkpoint.quantized, source.int8_latent_cache, source.int8_index_cache)
    setup = Setup(source.config, source.device, precision, source.paths, source.in_replica.count)
    return replace(source, paths=sound_paths(setup))


@functools.cache  # the MTP head asks again
def sound_paths(setup: Setup) -> Paths:
    for trial in DOUBTFUL:
        setup = replace(setup, paths=_first_sound(trial, setup))
    return setup.paths


def _first_sound(trial: Trial, setup: Setup) -> Paths:
    forced = [name for name in trial.settings if choice(name) == "on"]
    faults: list[str] = []
    for paths in trial.alternatives(setup.paths, keep=forced):
        fault = _on_any_card(trial.attempt(replace(setup, paths=paths)).fault)
        if not fault:
            if faults:
                logger.warning(
                    "LongCat start-up probe: %s. Going on as with %s.", faults[0], switches(setup.paths, paths)
                )
            return paths
        faults.append(fault)
    cure = f"Unset {' and '.join(map(variable, forced))}." if forced else "No other path computes it correctly."
    if not forced and paths != setup.paths and " raised " in faults[0]:  # a device fault fails all that follows it
        cure += f" If that attempt left the device unusable, start again with {switches(setup.paths, paths)}."
    raise UserError(f"LongCat start-up probe: {faults[0]}. {cure} `longcat-ascend check --level ops` says more.")


def _on_any_card(fault: str) -> str:
    """The first card's fault that has one, so that all cards take the same path."""
    for group in (get_tp_group(), get_dp_group()):
        if group.world_size > 1:
            faults = [""] * group.world_size
            torch.distributed.all_gather_object(faults, fault, group=group.cpu_group)
            fault = next(filter(None, faults), "")
    return fault
