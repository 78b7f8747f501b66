"""Runs in the engine's process, and drives vLLM there."""

import itertools
from pathlib import Path
from typing import Any

import torch_npu
from vllm import LLM, SamplingParams
from vllm.sampling_params import RequestOutputKind

from longcat_ascend import versions
from longcat_ascend.accuracy.scores import TOP, Answer, Scores
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.emulator import settings as emulator
from longcat_ascend.errors import UserError
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.limits import fill_devices


class Driver:
    llm: Any = None
    _runs = itertools.count()

    def describe(self, config: LongcatConfig, cards: int | None, expert_parallel: bool) -> dict[str, Any]:
        """The machine, and how many of its devices the check uses: `cards`, or else as many as the model can."""
        present = torch_npu.npu.device_count()
        if present < (cards or 1):
            raise UserError(f"The check needs {cards or 1} NPUs and sees {present}. Lower -tp, or run `doctor`.")
        cards = fill_devices(config, EngineSpec(enable_expert_parallel=expert_parallel), present, cards).ranks
        is_emulated = emulator.active()
        cann = None if is_emulated else torch_npu.utils.get_cann_version()
        packages = {name: versions.installed(name) for name in (*versions.ENGINE, "torch-npu", "triton-ascend")}
        device = torch_npu.npu.get_device_name(0)
        return {"device": device, "devices": cards, "emulated": is_emulated, "versions": packages | {"CANN": cann}}

    def try_ops(self, options: dict[str, Any], config: LongcatConfig, precision: Any) -> Any:
        from longcat_ascend.accuracy.ops import try_ops

        return try_ops(options, config, precision)

    def start(self, options: dict[str, Any]) -> dict[str, bool]:
        """Returns the paths that the start-up guard settled on."""
        self.llm = LLM(**options)
        return self.llm.collective_rpc("chosen_paths")[0]

    def stop(self) -> None:
        if self.llm:
            self.llm.llm_engine.engine_core.shutdown()

    def drafts(self) -> tuple[float, float]:
        metrics = self.llm.get_metrics()
        proposals, accepted = (
            sum(metric.value for metric in metrics if metric.name == f"vllm:spec_decode_num_{name}")
            for name in ("drafts", "accepted_tokens")
        )
        return proposals, accepted

    def complete(
        self,
        prompts: list[list[int]],
        count: int,
        score_prompts: bool,
        record_in: Path | None = None,
        graphs: bool = True,
        drafts: bool = True,
    ) -> list[Answer]:
        engine, run = self.llm.llm_engine, next(self._runs)
        self.llm.reset_prefix_cache()
        self.llm.collective_rpc("set_up_run", args=(record_in and str(record_in), graphs))
        sampling = SamplingParams(
            max_tokens=count,
            temperature=0,
            ignore_eos=True,
            logprobs=TOP,
            prompt_logprobs=TOP if score_prompts else None,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        names = [f"{number}-{run}" for number in range(len(prompts))]  # the recorder reads the number
        for name, prompt in zip(names, prompts, strict=True):
            engine.add_request(name, {"prompt_token_ids": prompt}, sampling.clone())
        outputs: dict[str, Any] = {}
        while engine.has_unfinished_requests():
            if not drafts:  # a second engine, without MTP, would load the weights again
                for request in engine.engine_core.engine_core.scheduler.running:
                    request.spec_token_ids = []
            outputs |= {output.request_id: output for output in engine.step()}
        self.llm.collective_rpc("set_up_run", args=(None, True))
        return [_answer(outputs[name]) for name in names]


def _answer(output: Any) -> Answer:
    def scores(rows: Any, tokens: list[int]) -> Scores:
        return Scores.reported([{token: entry.logprob for token, entry in row.items()} for row in rows], tokens)

    prompt, new = list(output.prompt_token_ids), output.outputs[0]
    rows, new_tokens = (output.prompt_logprobs or [])[1:], list(new.token_ids)
    return Answer(prompt, new_tokens, scores(rows, prompt[1:] if rows else []), scores(new.logprobs, new_tokens))


DRIVER = Driver()
