import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.maths.ngram import NgramHash


def rows_by_the_formula(config, window):
    rows = []
    for table, size in enumerate(config.ngram_rows):
        number = window[0]
        for distance in range(1, 2 + table // config.oe_split_num):
            if window[distance] in (config.eos_token_id, *config.oe_ignore_tokens):
                break
            number += window[distance] * config.vocab_size**distance
        rows.append(number % size)
    return rows


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.data(), st.integers(2, 5), st.integers(1, 4), st.sampled_from([0, 2, 131071]), st.sampled_from(["", "199:224"])
)
def test_rows_equal_the_formula_in_unbounded_integers(data, order, splits, eos, ignored):
    config = LongcatConfig.from_dict(
        PUBLISHED | {"oe_neighbor_num": order, "oe_split_num": splits, "eos_token_id": eos, "oe_ignore_tokens": ignored}
    )
    token = st.sampled_from([eos, 198, 199, 223, 224]) | st.integers(0, config.vocab_size - 1)
    windows = data.draw(st.lists(st.lists(token, min_size=order, max_size=order), min_size=1, max_size=5))
    assert NgramHash(config)(torch.tensor(windows)).tolist() == [rows_by_the_formula(config, w) for w in windows]


def test_takes_six_kernels_and_never_reads_a_value_on_the_host():
    kernels = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view:
                kernels.append(op)
            return op(*args, **kwargs or {})

    with torch.device("meta"):  # has no values, so a host sync would raise
        hasher, windows = NgramHash(LongcatConfig.from_dict(PUBLISHED)), torch.empty(5, 4, dtype=torch.int64)
    with Recorder():
        rows = hasher(windows)
    assert (rows.shape, rows.dtype) == ((5, 12), torch.int64)
    assert len(kernels) == 6
    assert not hasher.state_dict()
