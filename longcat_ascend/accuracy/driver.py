"""Runs in the engine's process, and drives vLLM there."""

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
from longcat_ascend.patches import check_switches
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.limits import fill_devices

_COUNTERS = {
    "drafts": "spec_decode_num_drafts",
    "accepted": "spec_decode_num_accepted_tokens",
    "host hits": "external_prefix_cache_hits",
}
_STEPS_TO_STORE = 1000


class Driver:
    llm: Any = None
    _run = 0

    def describe(self, config: LongcatConfig, engine: EngineSpec, ranks: int | None) -> dict[str, Any]:
        """The machine, and how many of its devices the check uses: `ranks`, or else as many as the model can."""
        present, needed = torch_npu.npu.device_count(), ranks or engine.decode_context_parallel_size
        if present < needed:
            raise UserError(f"The check needs {needed} NPUs and sees {present}. Lower -tp, or run `doctor`.")
        ranks = fill_devices(config, engine, present, ranks).ranks
        is_emulated = emulator.active()
        cann = None if is_emulated else torch_npu.utils.get_cann_version()
        packages = {name: versions.installed(name) for name in (*versions.ENGINE, "torch-npu", "triton-ascend")}
        device = torch_npu.npu.get_device_name(0)
        return {"device": device, "devices": ranks, "emulated": is_emulated, "versions": packages | {"CANN": cann}}

    def try_ops(self, options: dict[str, Any], config: LongcatConfig, precision: Any) -> Any:
        from longcat_ascend.accuracy.ops import try_ops

        return try_ops(options, config, precision)

    def start(self, options: dict[str, Any]) -> dict[str, bool]:
        """Returns the kernel options that the self-test settled on."""
        self.llm = LLM(**options)
        return self.llm.collective_rpc("chosen_kernels")[0]

    def stop(self) -> None:
        if self.llm:
            self.llm.llm_engine.engine_core.shutdown()

    def counters(self) -> dict[str, float]:
        metrics = self.llm.get_metrics()
        counts = {key: sum(m.value for m in metrics if m.name == f"vllm:{name}") for key, name in _COUNTERS.items()}
        return counts | {"replays": self.llm.collective_rpc("replayed_steps")[0]}

    def complete(
        self,
        prompts: list[list[int]],
        count: int,
        score_prompts: bool,
        record_in: Path | None = None,
        graphs: bool = True,
        drafts: bool = True,
        from_host: bool = False,
    ) -> list[Answer]:
        self._run += 1
        if from_host:  # a first pass fills the host cache, and then the devices forget
            self._complete(prompts, SamplingParams(max_tokens=1), drafts)
            self._forget_on_devices()
        self.llm.collective_rpc("set_up_run", args=(record_in and str(record_in), graphs))
        sampling = SamplingParams(
            max_tokens=count,
            temperature=0,
            ignore_eos=True,
            logprobs=TOP,
            prompt_logprobs=TOP if score_prompts else None,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        outputs = self._complete(prompts, sampling, drafts)
        self.llm.collective_rpc("set_up_run", args=(None, True))
        return list(map(_answer, outputs))

    def _complete(self, prompts: list[list[int]], sampling: SamplingParams, drafts: bool) -> list[Any]:
        engine, batch = self.llm.llm_engine, next(self.llm.request_counter)
        names = [f"{number}-{batch}" for number in range(len(prompts))]  # the recorder reads the number
        for number, (name, prompt) in enumerate(zip(names, prompts, strict=True)):
            # The salt keeps each prompt of each run out of the others' cached pages.
            engine.add_request(
                name, {"prompt_token_ids": prompt, "cache_salt": f"{number}-{self._run}"}, sampling.clone()
            )
        outputs: dict[str, Any] = {}
        while engine.has_unfinished_requests():
            if not drafts:
                check_switches.drop_drafts(engine.engine_core.engine_core.scheduler)
            outputs |= {output.request_id: output for output in engine.step()}
        return [outputs[name] for name in names]

    def _forget_on_devices(self) -> None:
        """Pages are held until their copy to the host has ended, which the engine learns in later steps."""
        for _ in range(_STEPS_TO_STORE):
            if self.llm.reset_prefix_cache():
                return
            self.llm.llm_engine.step()


def _answer(output: Any) -> Answer:
    def scores(rows: Any, tokens: list[int]) -> Scores:
        return Scores.reported([{token: entry.logprob for token, entry in row.items()} for row in rows], tokens)

    prompt, new = list(output.prompt_token_ids), output.outputs[0]
    rows, new_tokens = (output.prompt_logprobs or [])[1:], list(new.token_ids)
    return Answer(prompt, new_tokens, scores(rows, prompt[1:] if rows else []), scores(new.logprobs, new_tokens))


DRIVER = Driver()
