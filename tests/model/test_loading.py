"""How weights get from the checkpoint's files to the device."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random
from tests.model.contexts import context_of_checkpoint

NAME = "model.embed_tokens.weight"


@pytest.fixture
def context(tmp_path):
    context = context_of_checkpoint(Checkpoint.open(write_random(tmp_path, "tiny")))
    with patch("longcat_ascend.model.load_context._RUN_BYTES", 1000):
        yield context


@pytest.mark.parametrize("columns", [slice(None), slice(3, 11)])
def test_no_copy_to_the_device_reads_the_mapped_file_or_is_large(context, columns):
    stored, sources = context.checkpoint.tensor(NAME), []

    class Copies(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.copy_.default and not args[0].is_cpu:
                sources.append(args[1])
            return op(*args, **kwargs or {})

    with Copies():
        found = context.read(NAME, columns=columns)
    assert torch.equal(found.cpu(), stored[:, columns])
    assert len(sources) > 1
    for source in sources:
        assert source.nbytes <= 1000
        assert not stored.data_ptr() <= source.data_ptr() < stored.data_ptr() + stored.nbytes


def test_a_slow_load_reports_its_progress(context):
    from longcat_ascend.model import load_context

    size = context.checkpoint.tensor(NAME).nbytes
    with patch.object(load_context.logger, "info") as info, patch.object(load_context, "time") as clock:
        clock.monotonic.side_effect = range(10**6)  # a second goes by at each look
        replace(context, progress=load_context.LoadProgress(size)).read(NAME)
    shares = [call.args[1] / call.args[2] for call in info.call_args_list]
    assert 1 <= len(shares) < size / 1000 / 5
    assert shares == sorted(shares)
    assert 0 < shares[-1] <= 1


@pytest.mark.parametrize(
    ("system", "strategy", "available", "is_started"),
    [
        ("nfs4", None, 1 << 40, True),
        ("nfs4", None, 1000, False),
        ("nfs4", "lazy", 1 << 40, False),
        ("ext4", None, 1 << 40, False),
        ("ext4", "prefetch", 1 << 40, True),
    ],
)
def test_files_on_a_network_are_read_ahead_if_they_fit(context, system, strategy, available, is_started):
    from longcat_ascend.patches import prefetch

    files = {str(tensor.shard) for tensor in context.checkpoint.stored.values()}
    with (
        patch.object(prefetch.weight_utils, "_get_fs_type", return_value=system),
        patch.object(prefetch, "available_bytes", return_value=available),
        patch.object(prefetch.weight_utils.threading, "Thread") as thread,
    ):
        prefetch.start(frozenset(files), strategy)
    assert thread.called == is_started
