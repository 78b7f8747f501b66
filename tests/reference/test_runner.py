import random

import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from longcat_ascend.checkpoint.synthetic import PUBLISHED, write_random, write_sparse
from longcat_ascend.errors import UserError
from longcat_ascend.reference import batch, load
from longcat_ascend.reference import model as blocks


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("tiny"), "tiny", vocab_size=16, max_position_embeddings=2048)


def random_prompts(seed, count=3):
    generator = random.Random(seed)
    return [generator.choices(range(16), k=generator.randint(4, 70)) for _ in range(count)]


@pytest.mark.parametrize("seed", range(5))
def test_packing_chunking_and_caching_change_nothing(folder, monkeypatch, seed):
    model, prompts = load(folder), random_prompts(seed)
    logits, drafts = [model.logits(p) for p in prompts], [model.draft_logits(p) for p in prompts]
    monkeypatch.setattr(batch, "BATCH_ROWS", (2, 7, 33, 64, 4096)[seed])
    monkeypatch.setattr(blocks, "CHUNK_ELEMENTS", 3000)
    torch.testing.assert_close(model.batch_logits(prompts), logits, rtol=0, atol=1e-4)
    torch.testing.assert_close(
        [model.lm_head(h) for h in model.draft_hidden_states(prompts)], drafts, rtol=0, atol=1e-4
    )
    monkeypatch.undo()
    for prompt, answer in zip(prompts, model.batch_generate(prompts, 5), strict=True):
        assert model.logits(prompt + answer)[len(prompt) - 1 : -1].argmax(dim=1).tolist() == answer


def test_eos_stops_generation_only_when_asked(folder):
    model, prompts = load(folder), random_prompts(0, count=6)
    answers = model.batch_generate(prompts, 16)
    assert {len(answer) for answer in answers} == {16}
    cut = [answer[: answer.index(2) + 1] if 2 in answer else answer for answer in answers]
    assert model.batch_generate(prompts, 16, stop_at_eos=True) == cut != answers
    assert model.generate(prompts[0], 0) == []


def test_streaming_reads_each_weight_once_for_many_prompts_and_shows_progress(folder, monkeypatch, capsys):
    prompts = random_prompts(0)
    expected = load(folder).batch_logits(prompts)
    assert not capsys.readouterr().err
    model, reads = load(folder, stream=True), []
    read = model.weights.checkpoint.tensor
    monkeypatch.setattr(model.weights.checkpoint, "tensor", lambda name: reads.append(name) or read(name))
    torch.testing.assert_close(model.batch_logits(prompts), expected)
    assert len(reads) == len(set(reads))
    assert "layer" in capsys.readouterr().err
    assert str(folder) not in "".join(region.path for region in psutil.Process().memory_maps())


def test_a_full_size_checkpoint_streams_by_default(tmp_path):
    assert load(write_sparse(tmp_path, PUBLISHED)).weights.stream


def test_no_buffer_grows_as_tokens_times_context(folder, monkeypatch):
    sizes = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            output = op(*args, **kwargs or {})
            sizes.append(output.numel() if isinstance(output, torch.Tensor) else 0)
            return output

    monkeypatch.setattr(blocks, "CHUNK_ELEMENTS", 1 << 19)
    with Recorder():
        load(folder).logits([5] * 1500)
    assert max(sizes) < 1500 * 1500 / 4


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.logits([]), "empty"),
        (lambda model: model.batch_logits([]), "empty"),
        (lambda model: model.logits([1, 16]), "16 at position 1"),
        (lambda model: model.generate([-1], 1), "-1 at position 0"),
        (lambda model: model.logits([1.5]), "token ids"),
        (lambda model: model.logits("hello"), "Tokenize"),
        (lambda model: model.logits([[1, 2]]), "flat list"),
        (lambda model: model.draft_logits([1, 2, 3]), "at least 4"),
        (lambda model: model.generate([1], -1), "0 or more"),
        (lambda model: model.generate([1], 2048), "max_position_embeddings"),
        (lambda model: load(model.weights.checkpoint.folder, torch.float16), "float16"),
    ],
)
def test_bad_input_is_named(folder, call, cause):
    with pytest.raises(UserError, match=cause):
        call(load(folder))
