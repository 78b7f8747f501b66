"""Where HCCL, Ascend's library of collectives, schedules them."""

from collections.abc import MutableMapping

from longcat_ascend.spec.engine import EngineSpec

VARIABLE = "HCCL_OP_EXPANSION_MODE"


def expansion_mode(engine: EngineSpec) -> str | None:
    """As vllm-ascend's tutorials and Huawei's recipes choose it. None leaves HCCL its default.

    On the vector cores (AIV) a decode step's small collectives are quicker, and a data-parallel all-gather does not
    stall. But long prefills are slower there, so an engine that only prefills does without. AIV must never have two
    groups at work at once: all our collectives are on one stream.
    """
    return "AIV" if engine.ranks > 1 and engine.kv_role != "kv_producer" else None


def default_expansion_mode(engine: EngineSpec, environment: MutableMapping[str, str]) -> None:
    """Before the workers start. The user's setting wins; an empty one, as Compose passes, is none."""
    if mode := environment.pop(VARIABLE, "").strip() or expansion_mode(engine):
        environment[VARIABLE] = mode
