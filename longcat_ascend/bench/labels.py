"""The executor of a traced engine. It labels each launch with the module or the phase of vLLM that made it."""

from functools import partial
from typing import Any

from torch import nn
from vllm.v1.executor.uniproc_executor import AsyncOutputFuture

from longcat_ascend.bench import shortcuts
from longcat_ascend.bench.work import OUTPUT_WAIT
from longcat_ascend.emulator import trace
from longcat_ascend.patches.lone_rank import LoneRank


class LabellingExecutor(LoneRank):
    def load_model(self, worker: Any) -> None:
        from longcat_ascend.serving.history import TokenHistory  # only a worker can import the model

        shortcuts.take()
        super().load_model(worker)
        runner = worker.model_runner
        _label(runner, "execute_model", "vllm.inputs")
        _label(runner, "sample_tokens", "vllm.sampling")
        _label(AsyncOutputFuture, "result", OUTPUT_WAIT)
        _label(runner.model_state, "prepare_inputs", "history")
        _label(TokenHistory, "forward", "history")
        _label_model(runner.model, "")
        if runner.speculator:
            _label(runner.speculator, "propose", "vllm.drafting")
            _label_model(runner.speculator.model, "draft.")


def _label(owner: Any, method: str, name: str) -> None:
    setattr(owner, method, trace.label(name)(getattr(owner, method)))


def _label_model(model: nn.Module, prefix: str) -> None:
    for name, module in model.named_modules():
        if name != "logits_processor":  # its work is the head's
            for method in filter(partial(hasattr, module), ("forward", "dispatch")):
                _label(module, method, prefix + (name or "model"))
    for method in filter(partial(hasattr, model), ("compute_logits", "get_top_tokens")):
        _label(model, method, f"{prefix}head")
    _label(model, "embed_input_ids", f"{prefix}model.embed_tokens")
