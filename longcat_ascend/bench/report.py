"""One traced step beside its baselines, as the object that `bench decode` and `bench prefill` print."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any

from longcat_ascend.bench import published, stock, summary
from longcat_ascend.bench.cost import StepTime, step_time
from longcat_ascend.bench.recipe import Recipe
from longcat_ascend.bench.tracing import Deployment, Point, Traces, trace
from longcat_ascend.bench.work import Op, Routing, ops_of
from longcat_ascend.errors import UserError
from longcat_ascend.spec.chips import CHIPS

MTP_TOKENS_PER_STEP = 3.11  # the paper's mean


@dataclass(frozen=True)
class Step:
    deployment: Deployment
    point: Point
    ops: list[Op]

    @classmethod
    def of(cls, deployment: Deployment, point: Point, traces: Traces) -> "Step":
        if point not in traces.steps:
            raise UserError(
                f"{point.batch} x {point.context:,} tokens do not fit in a cache of {traces.cache_tokens:,}. "
                "Lower --batch or --context, or see what `longcat-ascend plan` suggests."
            )
        routing = stock.routing(deployment.sizes) if deployment.stock else Routing.of(deployment.sizes)
        first_token = [Op("sync", "first token")] if point.prefill else []  # nothing hides a prefill's dispatch
        return cls(deployment, point, ops_of(traces.steps[point], routing) + first_token)

    @property
    def counts(self) -> summary.Counts:
        return summary.counts([op for op in self.ops if op.name != "first token"])

    @property
    def tokens(self) -> float:
        """That one request gains."""
        return self.point.prefill or (MTP_TOKENS_PER_STEP if self.deployment.mtp else 1)

    def time(self, pessimistic: bool = False) -> StepTime:
        return step_time(self.ops, CHIPS[self.deployment.chip], pessimistic)

    def recipe(self) -> "Step":
        """The recipe's fastest published form, tensor parallel in bf16, on the same devices and requests."""
        deployment, point = replace(self.deployment, mtp=False), self.point
        recipe = Recipe(deployment.devices, point.batch, point.prefill or point.context, prefill=bool(point.prefill))
        return Step(deployment, point, ops_of(recipe.events(deployment.sizes), Routing.of(deployment.sizes)))


def trace_step(deployment: Deployment, point: Point) -> Step:
    return Step.of(deployment, point, trace(deployment, [point]))


def stock_deployment(deployment: Deployment) -> Deployment:
    return Deployment(deployment.config, deployment.chip, deployment.devices, deployment.memory_bytes, stock=True)


def with_baselines(deployment: Deployment, point: Point, with_stock: bool) -> tuple[Step, dict[str, Any]]:
    with ThreadPoolExecutor(1) as pool:
        traced_stock = pool.submit(trace_step, stock_deployment(deployment), point) if with_stock else None
        ours = trace_step(deployment, point)
    recipe, chip = ours.recipe(), CHIPS[deployment.chip]
    time, pessimistic, recipe_time = ours.time(), ours.time(pessimistic=True), recipe.time()
    compared = {"ours": ours, "recipe": recipe}
    refusal = traced_stock and traced_stock.exception()  # the stock model does not take every size that ours does
    if traced_stock and not refusal:
        compared["stock"] = traced_stock.result()
    return ours, {
        **{key: value for key, value in asdict(deployment).items() if key not in ("config", "stock")},
        **asdict(point),
        **asdict(ours.counts),
        "modelled_ms_per_step": time.serial,
        "modelled_ms_per_token": time.serial / ours.tokens,
        "recipe_ms_per_step": recipe_time.serial,
        "modelled": {"ours": time.figures(), "pessimistic": pessimistic.figures(), "recipe": recipe_time.figures()},
        "recipe_counts": asdict(recipe.counts),
        "blocks": {name: [*map(asdict, summary.blocks(step.ops, chip))] for name, step in compared.items()},
        "stock_failure": str(refusal).splitlines()[-1] if refusal else None,
        "parts": [*map(asdict, summary.rows(ours.ops, chip, summary.part))],
        "ops": [*map(asdict, summary.rows(ours.ops, chip, lambda op: f"{summary.part(op)}: {op.name}"))],
        "published": published.comparisons(),
    }
