import pytest
import torch

from longcat_ascend.reference import load
from longcat_ascend.reference.readings import DraftWithNgrams, DraftWithOwnTable, UndividedWordEmbedding
from tests.checkpoint.edits import put_tensor
from tests.reference.cases import prompt_of, write_case

PROMPT = prompt_of("default")
WORDS = "model.embed_tokens.weight"


@pytest.fixture
def model(tmp_path):
    return load(write_case(tmp_path / "first", "default"))


def test_an_undivided_word_embedding_equals_a_table_13_times_as_large(model, tmp_path):
    other = write_case(tmp_path / "other", "default")
    put_tensor(other, WORDS, 13 * model.weights.get(WORDS))
    torch.testing.assert_close(UndividedWordEmbedding(model.weights).logits(PROMPT), load(other).logits(PROMPT))


@pytest.mark.parametrize(
    ("reading", "embedded"),
    [
        (DraftWithNgrams, lambda model: model.embedding(torch.tensor(PROMPT))),
        (DraftWithOwnTable, lambda model: model.weights.get("model.mtp.embed_tokens.weight")[PROMPT]),
    ],
)
def test_the_drafter_takes_another_embedding(model, reading, embedded):
    main = model.hidden_states([PROMPT])
    expected = model.mtp.rms_norm("norm", model.mtp.layers[0](embedded(model)[1:-2], main[0][:-3])[0])
    torch.testing.assert_close(reading(model.weights).draft_hidden_states([PROMPT], main)[0][0], expected)
    assert (model.draft_hidden_states([PROMPT], main)[0][0] - expected).abs().max() > 0.5
