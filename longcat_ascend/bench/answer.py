"""One workload beside its baselines, as the object that `bench decode` and `bench prefill` print."""

from dataclasses import asdict, replace
from typing import Any

from longcat_ascend.bench import published, summary
from longcat_ascend.bench.recipe import DATA_PARALLEL_SIZE, Recipe
from longcat_ascend.bench.tracing import TracedEngine
from longcat_ascend.bench.workloads import Profile, profile
from longcat_ascend.checkpoint.weight_format import BFLOAT16
from longcat_ascend.spec.chips import CHIPS
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.speed import TOKENS_PER_STEP

PAPER_TOKENS_PER_STEP = TOKENS_PER_STEP[-1]
CAUTIOUS_TOKENS_PER_STEP = 2.0  # shown too, since only the real weights can tell


def answer(ours: Profile) -> dict[str, Any]:
    engine, workload, last = ours.engine, ours.workload, ours.steps[-1]
    return {
        "chip": engine.chip,
        "devices": engine.spec.ranks,
        "engine": engine.spec.vllm_flags(),
        "weights": engine.spec.weight_format.name,
        "ngram_tables": engine.budget.engine.ngram_tables,
        **asdict(workload),
        "requests_that_fit": engine.budget.requests_at_once(workload.context),
        "modelled_ms_per_step": ours.total_ms() / ours.step_count,
        "device_ms": ours.total_ms("device_ms"),
        "host_ms": ours.total_ms("host_ms"),
        **(_prefill(ours) if workload.prefill else _decode(ours)),
        **beside_the_recipe(ours),
        **asdict(summary.counts(last.ops)),
        "parts": [*map(asdict, summary.rows(ours.steps, summary.part))],
        "ops": [*map(asdict, summary.rows(ours.steps, lambda op: f"{summary.part(op)}: {op.name}"))],
    }


def _decode(ours: Profile) -> dict[str, Any]:
    tokens = TOKENS_PER_STEP[ours.engine.spec.draft_tokens]
    cautious = 1 + (tokens - 1) * (CAUTIOUS_TOKENS_PER_STEP - 1) / (PAPER_TOKENS_PER_STEP - 1)
    return {
        "tokens_per_step": tokens,
        "modelled_ms_per_token": ours.total_ms() / tokens,
        "tokens_per_second": ours.tokens_per_second(tokens),
        "cautious_tokens_per_step": cautious,
        "cautious_tokens_per_second": ours.tokens_per_second(cautious),
    }


def _prefill(ours: Profile) -> dict[str, Any]:
    workload = ours.workload
    return {
        "ttft_ms": ours.ttft_ms,
        "steps": ours.step_count,
        "longest_step_ms": max(step.time.step_ms for step in ours.steps),
        "handover_ms": ours.engine.estimate.handover_ms(workload.context),
        "modelled_ms_per_token": ours.ttft_ms / workload.prefill,
        "tokens_per_second": 1e3 * workload.batch * workload.prefill / ours.ttft_ms,
    }


def _recipe(ours: Profile) -> Recipe | None:
    """Its fastest published form, tensor parallel. It runs in one node, and has no prefix cache."""
    engine, workload, devices = ours.engine, ours.workload, ours.engine.spec.ranks
    suits = devices <= CHIPS[engine.chip].devices_in_a_node and engine.config.num_attention_heads % devices == 0
    if not suits or workload.prefill not in (0, workload.context):
        return None
    is_int8 = engine.spec.weight_format != BFLOAT16
    return Recipe(devices, workload.batch, workload.context, prefill=bool(workload.prefill), w8a8=is_int8)


def _rivals(recipe: Recipe) -> list[Recipe]:
    """The same with a second stream like ours, and in its expert-parallel layout, where each applies."""
    layouts = [recipe]
    if recipe.batch % DATA_PARALLEL_SIZE == recipe.devices % DATA_PARALLEL_SIZE == 0:
        layouts.append(replace(recipe, expert_parallel=True))
    return layouts + [replace(each, second_stream=True) for each in layouts if not recipe.prefill]


def beside_the_recipe(ours: Profile) -> dict[str, float | None]:
    """As Huawei ran it, at its best by our model, and as Huawei measured it."""
    names = ("recipe_ms_per_step", "recipe_best_ms_per_step", "recipe_measured_ms")
    if (recipe := _recipe(ours)) is None:
        return dict.fromkeys(names)
    where = ours.engine.config, ours.engine.chip
    times = [published.modelled_ms(rival, *where) for rival in _rivals(recipe)]
    return dict(zip(names, (times[0], min(times), published.measured_ms(recipe, *where)), strict=True))


def blocks(ours: Profile) -> dict[str, list[dict[str, Any]]]:
    """Our attention and MoE beside vllm-ascend's own, which takes a second engine, and beside the recipe's."""
    engine = ours.engine
    plain = EngineSpec(engine.spec.ranks, max_num_batched_tokens=engine.spec.chunk)
    stock = TracedEngine(engine.raw_config, plain, engine.chip, engine.device_bytes, stock=True)
    workload = ours.workload
    compared = {"ours": ours.steps[-1].ops, "stock": profile(stock, [workload])[workload].steps[-1].ops}
    if (recipe := _recipe(ours)) and ours.step_count == 1:
        compared["recipe"] = published.recipe_ops(recipe, engine.config, engine.chip)
    return {name: [*map(asdict, summary.blocks(ops))] for name, ops in compared.items()}
