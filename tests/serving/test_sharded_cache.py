"""Decode context parallel: each rank holds every n-th page of the KV cache."""

import pytest

from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.quantize import quantize
from longcat_ascend.reference import load
from longcat_ascend.spec.limits import PAGE
from tests.engine import Engine, Request, errors, random_prompt, random_traffic
from tests.serving.test_mtp import assert_exact_with_drafts, coin, mtp, reference  # noqa: F401
from tests.worker_probe import WorkerProbe

# ruff: noqa: F811
full = pytest.mark.full
BLOCKS = 8


class SpreadProbe(WorkerProbe):
    def watch_spreads(self):
        """From now on, note how each eager step of the main model spreads its attention."""
        self.spreads = set()

        def note(_, __, step):
            fetches, sends = getattr(step.spread, "fetched", None), getattr(step.spread, "sent_by_each", True)
            self.spreads.add(" and ".join(["fetch"] * bool(fetches) + ["send"] * bool(sends)))

        self.model_runner.model.model.planner.register_forward_hook(note)

    def watched_spreads(self):
        return self.spreads

    def pages_and_kernels(self):
        model = self.model_runner.model
        attention = model.model.layers[0].self_attn[0]
        return len(attention.caches[0].rows.pages), len(attention.indexer.keys.pages), model.kernels.dcp_kernels


def sharded(checkpoint, ranks, environment=None, **options):
    layout = {"tensor_parallel_size": ranks, "decode_context_parallel_size": ranks}
    return Engine(checkpoint, environment, worker_extension_cls=f"{__name__}.SpreadProbe", **layout, **options)


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=full)], scope="class")
class TestWithDraftsInGraphs:
    """On the plain fallback, since the emulator interprets Triton slowly."""

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, coin, ranks):
        graphs = {"decode_cudagraph_capture_request_sizes": [2, 8], "prefill_cudagraph_capture_token_sizes": [64]}
        sizes = {"max_model_len": 1280, "max_num_seqs": 8, "max_num_batched_tokens": 400}
        options = {"speculative_config": mtp(3), "compilation_config": graphs, "num_gpu_blocks_override": BLOCKS}
        with sharded(coin, ranks, {"LONGCAT_ASCEND_DCP_KERNELS": "off"}, **options, **sizes) as engine:
            yield engine

    def test_a_rank_holds_its_share_of_the_kv_cache_and_all_of_the_indexers(self, engine, ranks):
        assert engine.workers("pages_and_kernels") == [(BLOCKS, BLOCKS * ranks, False)] * ranks

    def test_across_the_edges_of_pages_and_blocks(self, engine, reference, ranks):
        """Until the first edge, all ranks but one hold none of a query's keys."""
        engine.workers("count_replays")
        for lengths in ([1, 40], [PAGE - 4, PAGE * ranks - 5]):
            _, accepted = assert_exact_with_drafts(
                engine, reference, [Request(random_prompt(n, 0), 10) for n in lengths]
            )
        assert len(accepted) > 1
        assert sorted(engine.workers("counted_replays")[0]) == ["draft", "main", "prefill"]

    def test_a_prefill_in_chunks_fetches_its_pages_while_a_long_request_sends_its_queries(self, engine, reference):
        engine.workers("watch_spreads")
        requests = [Request(random_prompt(1100, "long"), 9), Request(random_prompt(201, "beside"), arrives=4)]
        assert_exact_with_drafts(engine, reference, requests)
        assert engine.workers("watched_spreads")[0] >= {"fetch", "fetch and send"}

    def test_prefix_hits_come_in_whole_blocks(self, engine, reference, ranks):
        block = PAGE * ranks
        stem = random_prompt(block + PAGE + 20, "stem")
        engine.answer([Request(stem)])
        requests = [Request(stem[:shared] + random_prompt(9, shared)) for shared in (block - 1, len(stem))]
        answers, _ = assert_exact_with_drafts(engine, reference, requests)
        assert [answer.cached for answer in answers] == [0, block]

    def test_preemption_and_random_traffic(self, engine, reference, ranks):
        before = engine.count("num_preemptions")
        crowd = [Request(random_prompt(PAGE * ranks - 3 - number, "crowd"), 9) for number in range(4)]
        assert_exact_with_drafts(engine, reference, crowd + random_traffic(0, 2))
        assert engine.count("num_preemptions") > before


def test_w8a8_and_the_int8_caches_on_vllm_ascends_kernels(small, small_reference, tmp_path):
    options = {"dtype": "bfloat16", "kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "int8"}}
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [2]}
    with sharded(quantize(small, tmp_path / "w8a8").folder, 2, compilation_config=graphs, **options) as engine:
        answers = engine.answer([Request(random_prompt(length, "int8"), 12) for length in (60, 300)])
        assert [kernels for *_, kernels in engine.workers("pages_and_kernels")] == [True, True]
    assert errors(small_reference, answers).median() < 0.1  # twice the rounding; the logits have a spread of 1


@full
def test_the_real_top_k_on_four_ranks(tmp_path):
    write_random(tmp_path, index_topk=2048, index_local_tokens=1024, num_layers=1)
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [2]}
    sizes = {"max_model_len": 2560, "max_num_batched_tokens": 1100}
    with sharded(tmp_path, 4, speculative_config=mtp(3), compilation_config=graphs, **sizes) as engine:
        assert_exact_with_drafts(engine, load(tmp_path), [Request(random_prompt(n, "real")) for n in (2046, 2300)])
        assert all(kernels for *_, kernels in engine.workers("pages_and_kernels"))
