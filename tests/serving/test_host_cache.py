"""The prefix cache in host memory and on a disk. A broken store still gives right answers, so hits are asserted."""

import math
import os
import select
import shutil
import socket
import time
from pathlib import Path
from unittest.mock import MagicMock

import psutil
import pytest

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.errors import UserError
from longcat_ascend.serving.kv_connectors.page_settings import page_settings
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.memory import MemoryBudget
from tests.engine import DTYPE, Engine, Request, assert_exact, random_prompt
from tests.serving.test_many_ranks import ask, nodes
from tests.serving.test_mtp import assert_exact_with_drafts, coin, mtp, reference  # noqa: F401
from tests.serving.test_prefill_apart import metric
from tests.serving.test_startup import configure

# ruff: noqa: F811
MIB, GIB = 2**20, 2**30
HOST_BLOCKS = 3
ONE_PAGE, TWO_PAGES = 133, 261  # and the three tokens on which their draft rows rest


def with_disk(folder, **tier):
    tiers = [{"type": "fs", "root_dir": str(folder)} | tier]
    return offloading(secondary_tiers=tiers)


def offloading(**options):
    transfer = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": options}
    return {"kv_transfer_config": transfer}


def hits_by_source(llm):
    counters = [found for found in llm.get_metrics() if found.name == "vllm:prompt_tokens_cached_by_source"]
    return {counter.labels["source"]: counter.value for counter in counters}


def finish_stores_and_forget_the_devices_prefixes(llm):
    for _ in range(1000):
        if llm.reset_prefix_cache():
            return
        llm.llm_engine.engine_core.get_output()
        time.sleep(0.01)
    raise TimeoutError("pages are still held")


def store(engine, prompts):
    for prompt in prompts:
        engine.answer([Request(prompt, 1)])
        engine.call(finish_stores_and_forget_the_devices_prefixes)


def returning(engine, reference, prompts):
    """Sends prompts that the devices no longer hold, and returns the tokens that each source gave."""
    before = engine.call(hits_by_source)
    assert_exact_with_drafts(engine, reference, [Request(prompt, 3) for prompt in prompts])
    return {name: hits - before[name] for name, hits in engine.call(hits_by_source).items() if hits > before[name]}


def cached_for_tenant(llm, prompt, salt):
    from vllm import SamplingParams

    finish_stores_and_forget_the_devices_prefixes(llm)
    request = {"prompt_token_ids": prompt, "cache_salt": salt}
    return llm.generate(request, SamplingParams(max_tokens=2), use_tqdm=False)[0].num_cached_tokens


def process_id(llm):
    return os.getpid()


def processes(engine):
    parent = psutil.Process(engine.call(process_id))
    return [parent, *parent.children(recursive=True)]


def shared_segments(creators):
    """The size of each System V segment that one of these processes made."""
    names, *rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines())
    segments = [dict(zip(names, map(int, row), strict=True)) for row in rows]
    return [segment["size"] for segment in segments if segment["cpid"] in {process.pid for process in creators}]


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return tmp_path_factory.mktemp("disk")


@pytest.fixture(scope="module")
def options(reference, disk):
    block = MemoryBudget(reference.weights.checkpoint.config, EngineSpec(dtype=DTYPE, draft_tokens=3), 0).block_bytes()
    sizes = {"kv_offloading_size": (HOST_BLOCKS + 0.5) * block / GIB, "num_gpu_blocks_override": 8}
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY"}
    return (
        sizes
        | with_disk(disk)
        | {"tensor_parallel_size": 2, "speculative_config": mtp(3), "compilation_config": graphs}
    )


@pytest.fixture(scope="module")
def engine(coin, options):
    with Engine(coin, **options) as engine:
        yield engine


def test_two_ranks_share_one_copy_which_gives_the_same_logprobs_and_drafts(engine, reference):
    """These prompts fill the host cache, so a copy for each rank would not fit."""
    prompts = [random_prompt(TWO_PAGES, "host"), random_prompt(ONE_PAGE, "host")]
    store(engine, prompts)
    assert returning(engine, reference, [prompt + [9, 8] for prompt in prompts]) == {"host": HOST_BLOCKS * 128}


def test_a_page_whose_next_tokens_differ_is_not_reloaded(engine, reference):
    stem = random_prompt(TWO_PAGES, "stem")
    store(engine, [stem])
    assert returning(engine, reference, [stem[:257] + random_prompt(9, "other")]) == {"host": 128}


def test_what_the_host_has_evicted_comes_from_the_disk_unless_its_file_is_cut_short(engine, reference, disk):
    first, second, *others = (random_prompt(ONE_PAGE, f"disk {number}") for number in range(2 + HOST_BLOCKS))
    store(engine, [first, second, *others])
    assert returning(engine, reference, [first]) == {"disk": 128}
    for file in disk.rglob("*.bin"):
        os.truncate(file, 4096)
    assert returning(engine, reference, [second]) == {}


def test_cache_salt_separates_tenants(engine):
    prompt = random_prompt(140, "salt")
    assert [engine.call(cached_for_tenant, prompt, salt) for salt in ("a", "b", "a", "b")] == [0, 0, 128, 128]


def test_a_clients_address_is_ignored(engine, reference):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = {"remote_host": "127.0.0.1", "remote_port": listener.getsockname()[1], "remote_block_ids": [[1]]}
        params = address | {"do_remote_prefill": True, "remote_kv_source": address}
        request = Request(random_prompt(9, "client"), 1, sampling={"extra_args": {"kv_transfer_params": params}})
        assert_exact(reference, engine.answer([request]))
        assert not select.select([listener], [], [], 0.5)[0]


def test_the_cache_takes_the_size_asked_for_and_no_file(engine, options):
    [size] = shared_segments(processes(engine))
    assert 0.8 < size / (options["kv_offloading_size"] * GIB) <= 1
    assert not [area.path for one in processes(engine) for area in one.memory_maps() if "vllm_offload" in area.path]


@pytest.mark.full
def test_a_killed_engine_leaves_no_memory_behind_and_the_next_one_reads_its_disk(coin, reference, options, tmp_path):
    prompt, options = random_prompt(TWO_PAGES, "restart"), options | with_disk(tmp_path) | {"tensor_parallel_size": 1}
    killed = Engine(coin, **options)
    store(killed, [prompt, random_prompt(5, "while the disk is written")])
    owners = processes(killed)
    assert shared_segments(owners)
    for process in owners:
        process.kill()
    psutil.wait_procs(owners, 30)
    assert not shared_segments(owners)
    with Engine(coin, **options) as engine:
        assert returning(engine, reference, [prompt]) == {"disk": 256}


@pytest.mark.full
def test_int8_pages_come_back_as_they_left(small):
    int8 = {"kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "int8"}, "dtype": "bfloat16"}
    requests = [Request(random_prompt(TWO_PAGES, "int8"))]
    with Engine(small, kv_offloading_size=0.05, enforce_eager=True, **int8) as engine:
        _, [from_the_device] = engine.answer(requests), engine.answer(requests)
        engine.call(finish_stores_and_forget_the_devices_prefixes)
        [from_the_host] = engine.answer(requests)
        assert engine.call(hits_by_source)["host"] == 256
    assert from_the_host.logprobs == from_the_device.logprobs


@pytest.mark.full
def test_each_data_parallel_rank_has_its_own(small, small_reference, tmp_path):
    flags = ["--data-parallel-size", "2", "--kv-offloading-size", "0.02", "--enforce-eager"]
    with nodes(small, tmp_path, [*flags, "--max-model-len", "256", "--num-gpu-blocks-override", "3"]) as server:
        answers = [ask(server, length, dp_rank) for length in (140, 141, 140) for dp_rank in (0, 1)]
        assert metric(server, "external_prefix_cache_hits_total") == 2 * 128
    assert_exact(small_reference, answers)


def disk_folder(checkpoint, root, **options):
    transfer = configure(checkpoint, kv_offloading_size=0.1, **with_disk(root), **options).kv_transfer_config
    return Path(transfer.kv_connector_extra_config["secondary_tiers"][0]["root_dir"])


def test_other_weights_at_the_same_path_get_another_folder_on_the_disk(tmp_path):
    checkpoint, root = write_random(tmp_path / "model"), tmp_path / "disk"
    first = disk_folder(checkpoint, root)
    assert first == disk_folder(checkpoint, root)
    assert first.stat().st_mode & 0o777 == 0o700
    assert first != disk_folder(checkpoint, root, kv_cache_dtype="int8")
    shutil.rmtree(checkpoint)
    assert first != disk_folder(write_random(checkpoint, seed=1), root)


@pytest.mark.parametrize("in_place", [True, False])
def test_a_shard_with_the_same_size_time_and_fingerprint_gets_another_folder(small, tmp_path, in_place):
    checkpoint, root = shutil.copytree(small, tmp_path / "model"), tmp_path / "disk"
    first, fingerprint = disk_folder(checkpoint, root), page_settings(Checkpoint.open(checkpoint), EngineSpec())
    spec, shard, offset = Checkpoint.open(checkpoint).stored["model.layers.0.mlps.0.up_proj.weight"]
    before, weights = shard.stat(), bytearray(shard.read_bytes())
    weights[offset + math.prod(spec.shape)] ^= 1  # deep in the tensor, where the fingerprint does not look
    written = shard if in_place else tmp_path / "download"
    written.write_bytes(weights)
    os.utime(written, ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` and `rsync -t` do
    written.replace(shard)
    assert page_settings(Checkpoint.open(checkpoint), EngineSpec()) == fingerprint
    assert disk_folder(checkpoint, root) != first


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"kv_offloading_size": 60_000},
            r"host cache takes 60000.0 GiB and a margin, but only .* Lower --kv-offloading-size",
        ),
        ({"kv_offloading_size": 30_000, "data_parallel_size": 2}, "30000 GiB for each of 2 data-parallel ranks"),
        ({"kv_offloading_size": 0}, "needs a size"),
        (offloading(), "needs a size"),
        ({"kv_offloading_size": 1, "kv_offloading_backend": "lmcache"}, "drop --kv-offloading-backend"),
        (offloading(cpu_bytes_to_use=GIB, spec_name="FSOffloadingSpec"), "drop spec_name"),
        (offloading(cpu_bytes_to_use=GIB, canonical_layout=True), "does not serve canonical_layout"),
        (offloading(cpu_bytes_to_use=GIB, secondary_tiers=[{"type": "p2p"}]), "one tier behind the host cache"),
        ({"kv_offloading_size": 1} | with_disk("/dev/null/cache"), "disk cache cannot use /dev/null/cache"),
        ({"kv_transfer_config": {"kv_connector": "MooncakeConnectorV1", "kv_role": "kv_producer"}}, "KV transfer by"),
    ],
)
def test_refused_at_start_up(small, options, message):
    with pytest.raises((UserError, ValueError), match=message):
        configure(small, **options)


def host_cache_spec(size, ranks=1, block=MIB, indexer=MIB // 4):
    """For two caches: an indexer's and a KV cache, which is sharded if there are several ranks."""
    from longcat_ascend.patches.host_cache_memory import HostCacheSpec

    config = MagicMock(worker_kv_bytes_per_block=block, replicated_layout=False, engine_id=f"test {os.getpid()}")
    config.extra_config = {"cpu_bytes_to_use": size, "indexer_block_bytes": indexer}
    config.parallel = MagicMock(world_size=ranks, dcp_size=ranks, rank=0, data_parallel_index=0)
    config.cache = MagicMock(blocks_per_chunk=1)
    config.groups = [MagicMock(layer_names=["a.rows", "a.indexer.keys"], tokens_per_block=128 * ranks)]
    config.groups[0].sliding_window_size_in_chunks, config.model.max_model_len = None, 512
    return HostCacheSpec(config)


def test_sharding_ranks_keep_their_own_kv_cache_and_share_the_indexers():
    spec = host_cache_spec(13 * MIB, ranks=4)
    assert spec.num_chunks == 4  # of 4 x 3/4 + 1/4 MiB
    regions = [spec._create_shared_region(rank) for rank in range(4)]
    views = [[region.create_next_worker_view(size) for size in (3 * MIB // 4, MIB // 4)] for region in regions]
    for rank, (rows, _) in enumerate(views):
        rows.fill_(rank + 1)
    views[0][1].fill_(9)
    assert [[view.unique().tolist() for view in own] for own in views] == [[[rank + 1], [9]] for rank in range(4)]


def test_too_little_memory_beside_the_tables_names_both(monkeypatch):
    monkeypatch.setattr("longcat_ascend.host.shared_memory.available_bytes", lambda: GIB)
    with pytest.raises(UserError, match="host cache take 2.0 GiB .* only 1.0 GiB .* --kv-offloading-size: the n-gram"):
        host_cache_spec(2 * GIB).get_manager()


def test_less_than_a_block_is_refused():
    with pytest.raises(UserError, match="under one block"):
        host_cache_spec(MIB - 1)
