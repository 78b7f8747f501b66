"""Where HCCL, Ascend's library of collectives, schedules them."""

import logging
from collections.abc import MutableMapping

from longcat_ascend.host.risky_step import RiskyStep
from longcat_ascend.spec.engine import EngineSpec

VARIABLE = "HCCL_OP_EXPANSION_MODE"

logger = logging.getLogger("vllm.longcat_ascend")


def expansion_mode(engine: EngineSpec) -> str | None:
    """As vllm-ascend's tutorials and Huawei's recipes choose it. None leaves HCCL its default.

    On the vector cores (AIV) a decode step's small collectives are quicker, and a data-parallel all-gather does not
    stall. But long prefills are slower there, so an engine that only prefills does without. AIV must never have two
    groups at work at once: all our collectives are on one stream.
    """
    return "AIV" if engine.ranks > 1 and engine.kv_role != "kv_producer" else None


def default_expansion_mode(engine: EngineSpec, environment: MutableMapping[str, str]) -> None:
    """Before the workers start. The user's setting wins; an empty one, as Compose passes, is none."""
    mode = environment.pop(VARIABLE, "").strip()
    if not mode and (ours := expansion_mode(engine)):
        if failure := first_use(engine, ours).earlier_failure():
            logger.warning("LongCat self-test: %s. Going on with HCCL's default mode.", failure)
        else:
            mode = ours
    if mode:
        environment[VARIABLE] = mode


def first_use(engine: EngineSpec, mode: str) -> RiskyStep:
    """A running process cannot change its mode, so only the next start can avoid one that fails."""
    return RiskyStep(f"{VARIABLE}={mode}", repr((engine.tensor_parallel_size, engine.data_parallel_size)))
