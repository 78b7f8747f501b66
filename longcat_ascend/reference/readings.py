"""The model as other ports read it. Only the published weights can show which reading is right.

Each class is built like `Reference`, from its `weights`, and differs from it in one point.
"""

from torch import Tensor

from longcat_ascend.reference.model import Mtp
from longcat_ascend.reference.runner import Reference
from longcat_ascend.reference.weights import Weights


class UndividedWordEmbedding(Reference):
    """Only the n-grams' sum is divided by 13."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.embedding.word_weight = 1 + self.config.ngram_tables


class DraftWithNgrams(Reference):
    """The drafter takes the main model's whole embedding."""

    class _EmbeddedMtp(Mtp):
        def embed(self, embedded: Tensor) -> Tensor:
            return embedded

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.mtp = self._EmbeddedMtp(weights)

    def draft_input(self, token_ids: Tensor) -> Tensor:
        return self.embedding(token_ids)


class DraftWithOwnTable(Reference):
    """The drafter takes model.mtp.embed_tokens."""

    class _OwnTableMtp(Mtp):
        def embed(self, token_ids: Tensor) -> Tensor:
            return self.weights.rows("model.mtp.embed_tokens.weight", token_ids)

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.mtp = self._OwnTableMtp(weights)


MAIN_READINGS: dict[str, type[Reference]] = {"the word embedding is not divided": UndividedWordEmbedding}
DRAFT_READINGS: dict[str, type[Reference]] = {
    "the drafter takes the n-gram embedding": DraftWithNgrams,
    "the drafter takes model.mtp.embed_tokens": DraftWithOwnTable,
}
