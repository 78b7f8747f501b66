"""One trial: a block of the model on a few seeded tokens, judged against the reference."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from vllm.utils.torch_utils import set_default_torch_dtype

from longcat_ascend.comparison import Measure
from longcat_ascend.host.risky_step import time_limit
from longcat_ascend.selftest.fixture import TrialSetup
from longcat_ascend.spec.kernel_options import KernelOptions, variable

NARROW = 128  # for a width that the op in doubt never sees


class Outcome(NamedTuple):
    measures: list[Measure]
    fault: str  # empty if it passed


@dataclass(frozen=True)
class Trial:
    name: str
    block: str
    run: Callable[[TrialSetup, str], list[Measure]]
    settings: tuple[str, ...] = ()  # the fields of KernelOptions that it depends on

    def attempt(self, setup: TrialSetup) -> Outcome:
        try:  # vLLM builds a model with the NPU and the model's dtype as torch's defaults
            with time_limit(), torch.device("cpu"), set_default_torch_dtype(torch.float32), torch.no_grad():
                measures = self.run(setup, self.block)
        except Exception as error:  # an op may refuse in any way
            return Outcome([], f"{self.name} raised {type(error).__name__}: {str(error).strip()[:300]}")
        wrong = next((measure for measure in measures if measure.excess() > 1), None)
        if wrong is None:
            return Outcome(measures, "")
        symptom = wrong.symptom or f"error {wrong.errors.mean():.2g}, noise {wrong.noise.mean():.2g}"
        return Outcome(measures, f"{self.name} is wrong in its {wrong.aspect} ({symptom})")

    def alternatives(self, kernels: KernelOptions, keep: Sequence[str] = ()) -> Iterator[KernelOptions]:
        """`kernels`, then with ever more of this trial's settings switched off."""
        free = [name for name in self.settings if getattr(kernels, name) and name not in keep]
        for count in range(len(free) + 1):
            for names in itertools.combinations(free, count):
                yield replace(kernels, **dict.fromkeys(names, False))


def exactly(block: str, aspect: str, found: torch.Tensor, expected: torch.Tensor, setup: TrialSetup) -> Measure:
    """For a result that involves no rounding."""
    errors = torch.tensor([0.0 if torch.equal(found.cpu(), expected) else torch.inf])
    return Measure(block, aspect, errors, torch.tensor([setup.precision.least_noise]), "it differs from the CPU's")


def switches(wanted: KernelOptions, other: KernelOptions) -> str:
    """The settings that turn one into the other."""
    return " ".join(f"{variable(name)}=off" for name, is_on in vars(wanted).items() if is_on != getattr(other, name))
