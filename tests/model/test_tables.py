"""The n-gram tables in each of their places, and the shared memory under the host's."""

import ctypes
import gc
import multiprocessing
import os
import platform
import uuid
from pathlib import Path

import pytest
import torch

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import preset_config, write_random, write_sparse
from longcat_ascend.errors import UserError
from longcat_ascend.host import shared_memory
from longcat_ascend.host.memory import available_bytes
from longcat_ascend.host.shared_memory import shared_bytes
from tests.model.contexts import context_of_checkpoint, load_vllm_ascend

MIB = 1 << 20


@pytest.fixture
def checkpoint(tmp_path, monkeypatch):
    load_vllm_ascend()
    monkeypatch.setattr(platform, "release", lambda: "5.15.0-25-generic")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return Checkpoint.open(write_random(tmp_path, "tiny"))


def build(place, context, rank=0, ranks=1):
    """A function from rows to this rank's values, both on the CPU."""
    from longcat_ascend.model.ngram.host_tables import MappedTables, StagedTables, shared_tables
    from longcat_ascend.model.ngram.tables import DeviceTables, table_shards
    from longcat_ascend.model.parallel import Shard

    own = table_shards(context.config, Shard(rank, ranks))
    if place == "device":
        gather = DeviceTables(context, own)
    elif place == "mapped":
        gather = MappedTables(context, own, shared_tables(context.checkpoint, context.dtype)).gather
    else:
        tables = StagedTables(context, own, shared_tables(context.checkpoint, context.dtype))

        def gather(rows):
            tables.stage(rows)
            return tables(len(rows))

    return lambda rows: gather(rows[:, [piece.table for piece in own]].npu()).cpu()


def stored_rows(checkpoint, rows):
    return torch.cat([checkpoint.tensor(f"model.oe_embed_tokens{n}.weight")[r] for n, r in enumerate(rows.T)], dim=1)


def some_rows(config, count=3):
    """The first, the last, and some between."""
    sizes = torch.tensor(config.ngram_rows)
    between = torch.randint(2**31, (count, len(sizes)), generator=torch.Generator().manual_seed(0)) % sizes
    return torch.cat([0 * sizes[None], between, sizes[None] - 1])


def overwrite(checkpoint, table, row, values):
    spec, shard, offset = checkpoint.stored[f"model.oe_embed_tokens{table}.weight"]
    with shard.open("r+b") as file:
        file.seek(offset + row * spec.shape[1] * 2)
        file.write(bytes(values.bfloat16().view(torch.uint8).tolist()))


@pytest.mark.parametrize("ranks", [1, 2, 8, 16])
@pytest.mark.parametrize("place", ["device", "mapped", "staged"])
def test_the_ranks_columns_make_up_the_checkpoints_rows(checkpoint, place, ranks):
    rows = some_rows(checkpoint.config)
    found = [build(place, context_of_checkpoint(checkpoint), rank, ranks)(rows) for rank in range(ranks)]
    assert torch.equal(torch.cat(found, dim=1), stored_rows(checkpoint, rows))


def test_a_long_step_is_gathered_in_several_launches(checkpoint, monkeypatch):
    monkeypatch.setattr("longcat_ascend.model.ngram.host_tables._MOST_PROGRAMS", 30)
    rows = some_rows(checkpoint.config)
    assert torch.equal(build("mapped", context_of_checkpoint(checkpoint))(rows), stored_rows(checkpoint, rows))


@pytest.fixture
def huge(tmp_path):
    """Tables of the published width that hold more than 2^31 values, all zero but for the returned rows."""
    checkpoint = Checkpoint.open(write_sparse(tmp_path, preset_config("wide", oe_vocab_size_ratio=1400)))
    rows, generator = some_rows(checkpoint.config), torch.Generator().manual_seed(0)
    assert sum(checkpoint.config.ngram_rows) * 256 > 2**31
    for table, numbers in enumerate(rows.T.tolist()):
        for row in numbers:
            overwrite(checkpoint, table, row, torch.randn(256, generator=generator))
    return checkpoint, rows


@pytest.mark.full
@pytest.mark.parametrize(("place", "ranks"), [("mapped", 1), ("mapped", 8), ("staged", 8)])
def test_host_rows_beyond_2_to_the_31(huge, place, ranks):
    checkpoint, rows = huge
    last_ranks = build(place, context_of_checkpoint(checkpoint), ranks - 1, ranks)(rows)
    assert torch.equal(last_ranks, stored_rows(checkpoint, rows)[:, -3072 // ranks :])


def _device_rows(folder, rows, wrap):
    if wrap:
        gather = torch.nn.functional.embedding
        torch.nn.functional.embedding = lambda rows, table: gather(rows % (2**31 // 256), table)
    return build("device", context_of_checkpoint(Checkpoint.open(folder)))(torch.tensor(rows)).tolist()


@pytest.mark.full
def test_device_rows_beyond_2_to_the_31_and_the_check_of_them(huge, monkeypatch):
    checkpoint, rows = huge
    monkeypatch.setenv("LONGCAT_ASCEND_EMULATED_MEMORY_BYTES", str(16 << 30))  # hence the new process
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        found = pool.apply(_device_rows, (checkpoint.folder, rows.tolist(), False))
        assert found == stored_rows(checkpoint, rows).tolist()
        with pytest.raises(UserError, match="reads wrong rows.*NGRAM_TABLES=host"):
            pool.apply(_device_rows, (checkpoint.folder, rows.tolist(), True))


def chosen_tables(checkpoint, dtype=torch.bfloat16):
    from longcat_ascend.model.ngram.host_tables import host_tables
    from longcat_ascend.model.ngram.tables import table_shards
    from longcat_ascend.model.parallel import Shard

    return type(
        host_tables(context_of_checkpoint(checkpoint, dtype), table_shards(checkpoint.config, Shard()))
    ).__name__


@pytest.mark.parametrize("fault", ["registration fails", "last rows are wrong"])
def test_the_cpu_gathers_where_the_self_test_fails(checkpoint, monkeypatch, fault):
    from vllm_ascend.models.deepseek_v41.engram import npu as engram

    assert chosen_tables(checkpoint) == "MappedTables"
    if fault == "registration fails":
        monkeypatch.setattr(engram._host_library(), "aclrtHostRegisterV2", lambda *_: 207000)
    else:
        kernel = engram.gather_dequantize_host_uva

        def short_sighted(tables, *arguments, **options):
            return kernel(tables, *arguments, **options, vocab_end=len(tables.tensor) - 1)

        monkeypatch.setattr(engram, "gather_dequantize_host_uva", short_sighted)
    assert chosen_tables(checkpoint) == "StagedTables"
    monkeypatch.setenv("LONGCAT_ASCEND_MAPPED_GATHER", "on")
    with pytest.raises(UserError, match="MAPPED_GATHER=on does not work here.*(207000|differ)"):
        chosen_tables(checkpoint)


@pytest.mark.parametrize(
    "release", ["4.19.90-2107.6.0.0098.oe1.bclinux.aarch64", "5.10.0-216.0.0.115.oe2203sp4", "5.4"]
)
def test_no_memory_is_registered_on_an_old_kernel_unless_the_user_insists(checkpoint, monkeypatch, release):
    monkeypatch.setattr(platform, "release", lambda: release)
    assert chosen_tables(checkpoint) == "StagedTables"
    monkeypatch.setenv("LONGCAT_ASCEND_MAPPED_GATHER", "on")
    assert chosen_tables(checkpoint) == "MappedTables"


def test_the_cpu_gathers_after_a_start_that_died_registering(checkpoint, monkeypatch):
    from vllm_ascend.models.deepseek_v41.engram import npu as engram

    with monkeypatch.context() as crashing:
        crashing.setattr(engram._host_library(), "aclrtHostRegisterV2", lambda *_: os._exit(9))
        child = multiprocessing.get_context("fork").Process(target=chosen_tables, args=(checkpoint,))
        child.start()
        child.join()
    assert child.exitcode == 9
    assert chosen_tables(checkpoint) == "StagedTables"


def test_cpu_binding_is_told_to_leave_the_pages_alone(checkpoint, monkeypatch):
    from vllm_ascend import cpu_binding

    monkeypatch.setattr(cpu_binding, "_PINNED_HOST_MEMORY_REGISTERED", False)
    chosen_tables(checkpoint)
    assert cpu_binding.pinned_host_memory_registered()


def test_a_changed_checkpoint_is_read_again_while_the_old_one_is_in_use(checkpoint):
    from longcat_ascend.model.ngram.host_tables import shared_tables

    old = shared_tables(checkpoint, torch.bfloat16)
    shard = checkpoint.stored["model.oe_embed_tokens0.weight"].shard
    before = shard.stat()
    overwrite(checkpoint, 0, 0, torch.full((8,), 7.0))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` and `rsync -t` do
    assert shared_tables(Checkpoint.open(checkpoint.folder), torch.bfloat16)[0].tolist() == [7.0] * 8
    assert old[0].tolist() != [7.0] * 8


def segments(size):
    """The number of users of each segment that holds `size` bytes and a stamp."""
    rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines()[1:])
    return [int(row[6]) for row in rows if int(row[3]) == size + 32]


@pytest.fixture
def size():
    """One that no other run on this machine uses."""
    return MIB + uuid.uuid4().int % MIB


def _hold(size, reports, hangs=False):
    def fill(memory):
        memory[-1] = 42
        reports.put("filled")
        if hangs:
            multiprocessing.Event().wait()

    memory = shared_bytes("test", size, fill)
    reports.put(memory[-1])
    multiprocessing.Event().wait()


@pytest.fixture
def holder(size):
    """Starts a process that holds the memory until it is killed."""
    context, started = multiprocessing.get_context("fork"), []
    reports = context.SimpleQueue()

    def start(**options):
        started.append(context.Process(target=_hold, args=(size, reports), kwargs=options))
        started[-1].start()
        return started[-1]

    yield start, reports
    kill(*started)


def kill(*processes):
    for process in processes:
        process.kill()
        process.join()


def test_one_copy_outlives_its_maker_and_ends_with_its_last_user(holder, size):
    start, reports = holder
    first = [start() for _ in range(3)]
    assert [reports.get() for _ in range(4)] == ["filled", 42, 42, 42]
    assert segments(size) == [3]
    latecomer = start()
    assert reports.get() == 42
    kill(*first)
    assert segments(size) == [1]
    kill(latecomer)
    assert segments(size) == []


def test_a_maker_killed_halfway_leaves_nothing_to_mistake_for_the_tables(holder, size):
    start, reports = holder
    maker = start(hangs=True)
    assert reports.get() == "filled"
    start()
    kill(maker)
    assert [reports.get(), reports.get()] == ["filled", 42]
    assert segments(size) == [1]


def test_the_memory_is_aligned_and_freed_with_its_last_view(size):
    memory = shared_bytes("test", size, lambda _: None)
    assert ctypes.addressof(ctypes.c_char.from_buffer(memory)) % 65_536 == 0
    assert segments(size) == [1]
    del memory
    gc.collect()
    assert segments(size) == []


def test_too_little_memory_is_refused_unless_the_copy_exists(size, monkeypatch):
    held = shared_bytes("held", size, lambda _: None)
    monkeypatch.setattr(shared_memory, "available_bytes", lambda: size - 1)
    assert shared_bytes("held", size, pytest.fail) == held
    with pytest.raises(UserError, match="host memory.*container's memory limit"):
        shared_bytes("new", size, pytest.fail)


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/pod/engine\n",
            "sys/fs/cgroup/pod/engine/memory.max": "max\n",
            "sys/fs/cgroup/pod/memory.max": f"{100 * MIB}\n",
            "sys/fs/cgroup/pod/memory.current": f"{90 * MIB}\n",
            "sys/fs/cgroup/pod/memory.stat": f"shmem {MIB}\nactive_file {5 * MIB}\ninactive_file {15 * MIB}\n",
        },
        {
            "proc/self/cgroup": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": f"{100 * MIB}\n",
            "sys/fs/cgroup/memory/memory.usage_in_bytes": f"{90 * MIB}\n",
            "sys/fs/cgroup/memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {20 * MIB}\n",
        },
    ],
    ids=["v2-limit-on-the-pod", "v1-in-docker"],
)
def test_a_cgroups_limit_counts_but_its_cached_files_do_not(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_bytes(tmp_path) == 30 * MIB
