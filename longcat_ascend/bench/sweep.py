"""Each layout's modelled speed against the length of its conversations."""

from typing import Any

from tqdm import tqdm

from longcat_ascend.bench.answer import PAPER_TOKENS_PER_STEP
from longcat_ascend.bench.targets import DATA_PARALLEL, MTP, SHARDED, fullest
from longcat_ascend.bench.workloads import Workload, profile

LAYOUTS = {"tensor parallel": MTP, "sharded cache": SHARDED, "data parallel": DATA_PARALLEL}
_CONTEXTS = (4096, 32_768, 131_072, 524_288)


def sweep() -> list[dict[str, Any]]:
    rows = []
    for layout, engine in tqdm(LAYOUTS.items(), "Tracing", unit="engine", disable=None):
        asked = {n: (fullest(engine, n), Workload(1, n), Workload(1, n, n)) for n in _CONTEXTS}
        profiles = profile(engine, [workload for three in asked.values() for workload in three])
        rows += [
            {
                "layout": layout,
                "context": context,
                "requests": many.batch,
                "tokens_per_second": profiles[many].tokens_per_second(PAPER_TOKENS_PER_STEP),
                "one_request_ms_per_token": profiles[one].total_ms() / PAPER_TOKENS_PER_STEP,
                "ttft_ms": profiles[prompt].ttft_ms,
            }
            for context, (many, one, prompt) in asked.items()
        ]
    return rows
