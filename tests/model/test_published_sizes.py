"""One layer at the published sizes, in each rank's shard, is within every op's limits. Shapes only."""

import contextlib
import itertools
import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from longcat_ascend.checkpoint import weight_format
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import PUBLISHED, write_sparse
from longcat_ascend.comparison import Precision
from longcat_ascend.emulator import launcher, trace
from longcat_ascend.emulator.settings import Settings
from longcat_ascend.model import REQUIRED_OPS
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.kernel_options import KernelOptions
from longcat_ascend.spec.memory import MemoryBudget
from tests.accuracy.device import as_in_a_worker

BFLOAT16, INT8 = Precision(), Precision(torch.bfloat16, weight_format.W8A8, True, True)


@pytest.mark.emulator
@pytest.mark.parametrize("chip", ["A2", pytest.param("A3", marks=pytest.mark.full)])
def test_every_op_accepts_every_share(tmp_path, chip):
    environment = launcher.environment(Settings(chip, memory_bytes=64 << 30, shapes_only=True))
    command = [sys.executable, "-m", "tests.model.test_published_sizes", str(tmp_path)]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)


def run_blocks(checkpoint, precision, ranks, is_fastest):
    from longcat_ascend.model.decoder import Layer
    from longcat_ascend.model.parallel import Shard
    from longcat_ascend.selftest.fixture import Fixture, TrialSetup

    kernels = KernelOptions(**{field.name: is_fastest for field in fields(KernelOptions)})
    setup = TrialSetup(checkpoint.config, torch.device("npu", 0), precision, kernels)
    fixture, shard = Fixture(setup, [2100, 9]), Shard(ranks - 1, ranks)
    fixture.context = replace(fixture.context, checkpoint=checkpoint, tp_shard=shard, engine_shard=shard)
    layer = fixture.build(Layer, "layers.0")
    with alike_ranks(ranks):
        for step, _ in fixture.steps(split=(is_fastest and ranks > 1, False)):
            tokens = step.spread.tokens
            x = tokens.own(torch.empty(tokens.count, checkpoint.config.hidden_size, dtype=torch.bfloat16, device="npu"))
            assert [output.shape for output in layer(x, x, step, tokens)] == [x.shape] * 2


def largest_step_bytes(checkpoint, engine):
    """What attention takes in vLLM's memory profile. A sharded cache both fetches pages and sends queries in it."""
    from longcat_ascend.model.attention.mla import Attention
    from longcat_ascend.model.attention.step import StepPlanner
    from longcat_ascend.model.load_context import LoadContext
    from longcat_ascend.model.parallel import Shard, TokenLayout

    shard = Shard(0, engine.tensor_parallel_size)
    kernels, tokens = (
        KernelOptions.fastest(checkpoint.config, shard.count),
        TokenLayout.of_step(engine.chunk, shard, True),
    )
    context = LoadContext(checkpoint, torch.device("npu", 0), torch.bfloat16, kernels, shard, shard, engine)
    attention, planner = Attention(context, "model.layers.0.self_attn.0", has_indexer=True), StepPlanner(context)
    x = tokens.own(torch.empty(engine.chunk, checkpoint.config.hidden_size, dtype=torch.bfloat16, device="npu"))
    before = torch.npu.memory_allocated()
    torch.npu.reset_peak_memory_stats()
    with alike_ranks(shard.count):
        attention(x, planner(None, None, tokens))
    return torch.npu.max_memory_allocated() - before


def nothing(*_, **__):
    pass


@contextlib.contextmanager
def alike_ranks(count):
    """A tensor-parallel group's shapes, with no other rank."""
    from longcat_ascend.emulator import triton_kernels

    group = SimpleNamespace(
        world_size=count,
        unique_name="alike",
        device_group="alike",
        all_gather=lambda rows, dim: torch.cat([rows] * count, dim),
        reduce_scatter=lambda rows, dim: rows.chunk(count, dim)[0],
    )
    with (
        patch("vllm.distributed.parallel_state._TP", group),
        patch.dict("vllm.distributed.parallel_state._groups", alike=lambda: group),
        patch.multiple(
            torch.distributed, all_reduce=nothing, all_to_all_single=nothing, get_world_size=lambda _: count
        ),
        triton_kernels.skipped(),
    ):
        yield


def main(folder):
    with as_in_a_worker(folder / "small"), trace.record() as events:
        for precision in (BFLOAT16, INT8):
            written = write_sparse(
                folder / precision.weight_format.name, PUBLISHED | {"num_layers": 1}, precision == INT8
            )
            for ranks, is_fastest in itertools.product((1, 2, 4, 8), (True, False)):
                run_blocks(Checkpoint.open(written), precision, ranks, is_fastest)
        checkpoint = Checkpoint.open(folder / BFLOAT16.weight_format.name)
        for ranks, sharing in ((1, 1), (8, 1), (8, 8)):
            engine = EngineSpec(tensor_parallel_size=ranks, decode_context_parallel_size=sharing)
            counted = MemoryBudget(checkpoint.config, engine, 64 << 30).activations()
            assert 100e6 < largest_step_bytes(checkpoint, engine) < counted
    ran = {event.name.rpartition("::")[2].removesuffix("sk") for event in events}  # vllm-ascend's scatter stands in
    assert ran >= set(REQUIRED_OPS), set(REQUIRED_OPS) - ran


if __name__ == "__main__":
    main(Path(sys.argv[1]))
