"""The one default layout, and each node's part of it."""

import pytest

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.errors import UserError
from longcat_ascend.spec.launch import Node, engine_parser, serve_command, serving_engine


def engine_for(devices, flags="", nodes=1):
    arguments = engine_parser().parse_args(flags.split())
    return serving_engine(arguments, LongcatConfig.from_dict(PUBLISHED), devices, nodes=nodes)


@pytest.mark.parametrize(
    ("devices", "nodes", "flags", "layout"),
    [
        (1, 1, "", (1, 1, False)),
        (6, 1, "", (4, 1, False)),
        (8, 1, "", (8, 1, False)),
        (8, 1, "-tp 4", (4, 1, False)),
        (8, 1, "-dp 4", (2, 4, False)),
        (12, 1, "", (8, 1, False)),
        (16, 1, "", (8, 2, True)),
        (16, 1, "-tp 16", (16, 1, False)),
        (16, 1, "-dp 1", (16, 1, False)),
        (16, 1, "-dcp 8", (8, 2, True)),
        (2, 2, "", (1, 2, True)),
        (64, 4, "", (8, 8, True)),
        (64, 8, "-dcp 16", (16, 4, True)),
    ],
)
def test_tensor_parallel_up_to_eight_then_data_and_expert_parallel(devices, nodes, flags, layout):
    engine = engine_for(devices, flags, nodes)
    assert (engine.tensor_parallel_size, engine.data_parallel_size, engine.enable_expert_parallel) == layout


def test_mtp_is_on_unless_switched_off():
    assert [engine_for(8, flags).draft_tokens for flags in ("", "--no-mtp")] == [3, 0]


@pytest.mark.parametrize(
    ("flags", "rank", "words"),
    [
        ("", 0, " --data-parallel-size-local 2 --data-parallel-address A "),
        ("", 3, " --headless --data-parallel-size-local 2 --data-parallel-start-rank 6 --data-parallel-address A "),
        ("-tp 32", 3, " --headless --nnodes 4 --node-rank 3 --master-addr A --master-port 13390 --data-parallel-addr"),
    ],
)
def test_a_nodes_part(flags, rank, words):
    command = " ".join(serve_command("/model", engine_for(64, flags, nodes=4), Node(4, rank, "A")))
    assert words in command
    assert ("--headless" in command) == bool(rank)


def test_ranks_that_do_not_fill_the_nodes_evenly_are_refused():
    with pytest.raises(UserError, match="among 3 nodes"):
        serve_command("/model", engine_for(24, "-dp 2 -tp 8", nodes=3), Node(3))
