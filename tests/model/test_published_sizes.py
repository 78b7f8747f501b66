"""One layer at the published sizes, in each card's shard, is within every op's limits. Shapes only."""

import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from longcat_ascend.checkpoint import weight_format
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import PUBLISHED, write_sparse
from longcat_ascend.comparison import Precision
from longcat_ascend.emulator import launcher, trace
from longcat_ascend.emulator.settings import Settings
from longcat_ascend.model import REQUIRED_OPS
from longcat_ascend.spec.kernel_options import KernelOptions
from tests.accuracy.device import as_in_a_worker

BFLOAT16, INT8 = Precision(), Precision(torch.bfloat16, weight_format.W8A8, True, True)


@pytest.mark.emulator
@pytest.mark.parametrize("chip", ["A2", pytest.param("A3", marks=pytest.mark.full)])
def test_every_op_accepts_every_share(tmp_path, chip):
    environment = launcher.environment(Settings(chip, memory_bytes=64 << 30, shapes_only=True))
    command = [sys.executable, "-m", "tests.model.test_published_sizes", str(tmp_path)]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)


def run_blocks(checkpoint, precision, cards, is_fastest):
    from longcat_ascend.model.decoder import Layer
    from longcat_ascend.model.parallel import Shard
    from longcat_ascend.selftest.fixture import Fixture, TrialSetup

    setup = TrialSetup(
        checkpoint.config, torch.device("npu", 0), precision, KernelOptions(*[is_fastest] * 4, split_tokens=False)
    )
    fixture, shard = Fixture(setup, [2100, 9]), Shard(cards - 1, cards)
    fixture.context = replace(fixture.context, checkpoint=checkpoint, tp_shard=shard, engine_shard=shard)
    fixture.context = replace(
        fixture.context, engine=replace(fixture.context.engine, enable_expert_parallel=not is_fastest)
    )
    layer = fixture.build(Layer, "layers.0")
    for step, rows in fixture.steps():
        x = torch.empty(len(rows), checkpoint.config.hidden_size, dtype=torch.bfloat16, device="npu")
        attended, selection = layer.self_attn[0](layer.input_layernorm[0](x, x)[0], step)
        outputs = [attended, layer.self_attn[1](x, step, selection)[0], layer.mlps[1](x, layer.mlp(x).clone)]
        assert selection.shape == (len(rows), 1, 2048)
        assert [output.shape for output in outputs] == [x.shape] * 3


def main(folder):
    with as_in_a_worker(folder / "small"), trace.record() as events:
        for precision in (BFLOAT16, INT8):
            written = write_sparse(
                folder / precision.weight_format.name, PUBLISHED | {"num_layers": 1}, precision == INT8
            )
            for cards, is_fastest in itertools.product((1, 2, 4, 8), (True, False)):
                run_blocks(Checkpoint.open(written), precision, cards, is_fastest)
    # vllm-ascend's own scatter and float attention stand in for torch_npu's.
    ran = {event.name.rpartition("::")[2].removesuffix("sk") for event in events if "::npu_" in event.name}
    assert ran - {"npu_sparse_flash_attention"} == set(REQUIRED_OPS), ran ^ set(REQUIRED_OPS)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
