"""A vLLM executor that runs the first rank of a tensor-parallel engine alone, and labels what it launches.

With shapes only, no rank needs another's data, so eight devices cost one process. The first rank does the most.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore  # importing it registers the "fake" backend
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.v1.executor.uniproc_executor import AsyncOutputFuture, UniProcExecutor
from vllm.v1.worker.worker_base import WorkerWrapperBase

from longcat_ascend.bench import shortcuts
from longcat_ascend.bench.work import OUTPUT_WAIT
from longcat_ascend.emulator import trace

_RUNNER_PHASES = {"execute_model": "vllm.inputs", "sample_tokens": "vllm.sampling"}


class LoneRank(UniProcExecutor):
    def _init_executor(self) -> None:
        _pretend_other_ranks(self.parallel_config.world_size)
        with trace.record() as self.loading, patch.object(WorkerWrapperBase, "load_model", _load_model, create=True):
            super()._init_executor()
        from longcat_ascend.serving.history import TokenHistory  # only a worker can import it

        runner = self.driver_worker.worker.model_runner
        for method, name in _RUNNER_PHASES.items():
            _label(runner, method, name)
        _label(AsyncOutputFuture, "result", OUTPUT_WAIT)
        _label_model(runner.model, "")
        _label(TokenHistory, "forward", "history")
        if runner.speculator:
            _label(runner.speculator, "propose", "vllm.drafting")
            _label_model(runner.speculator.model, "draft.")
        for hook in _our_hooks():
            _label(*hook)


def _load_model(wrapper: WorkerWrapperBase) -> None:
    shortcuts.take()  # only now can the model be imported
    wrapper.worker.load_model()


def _pretend_other_ranks(count: int) -> None:
    new_group = dist.new_group

    def without_peers(ranks: Any = None, *, backend: Any = None, **options: Any) -> Any:
        return new_group(ranks, backend="fake" if backend == "gloo" else backend, **options)

    dist.init_process_group("hccl", store=FakeStore(), rank=0, world_size=count)
    dist.new_group = without_peers  # type: ignore[assignment]
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * dist.get_world_size(group)
    MessageQueue.create_from_process_group = lambda *arguments, **options: None


def _label(owner: Any, method: str, name: str) -> None:
    setattr(owner, method, trace.label(name)(getattr(owner, method)))


def _label_model(model: nn.Module, prefix: str) -> None:
    for name, module in model.named_modules():
        if name != "logits_processor":  # its work is the head's
            _label(module, "forward", prefix + (name or "model"))
    _label(model, "compute_logits", f"{prefix}head")
    _label(model, "embed_input_ids", f"{prefix}model.embed_tokens")


def _our_hooks() -> Iterator[tuple[type, str, str]]:
    """The methods of ours, besides the model's, that vLLM calls in a step, and a label for each."""
    from longcat_ascend.model.attention.paged_cache import BatchBuilder
    from longcat_ascend.serving.history import LongcatModelState

    for owner, name in ((BatchBuilder, "batch"), (LongcatModelState, "history")):
        for method, value in list(vars(owner).items()):
            if inspect.isfunction(value) and not method.startswith("_"):
                yield owner, method, name


@contextmanager
def calls_to_our_hooks() -> Iterator[list[Callable[[], Any]]]:
    """Collects them with their arguments, and without their labels, to be made again."""
    calls: list[Callable[[], Any]] = []

    def noting(function: Callable) -> Callable:
        def noted(*arguments: Any, **options: Any) -> Any:
            calls.append(partial(inspect.unwrap(function), *arguments, **options))
            return function(*arguments, **options)

        return noted

    with ExitStack() as stack:
        for owner, method, _ in _our_hooks():
            stack.enter_context(patch.object(owner, method, noting(getattr(owner, method))))
        yield calls
