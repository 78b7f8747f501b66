"""A trial of the kernels with which vLLM arranges the drafter's inputs."""

from types import ModuleType, SimpleNamespace

import torch
from torch import Tensor

from longcat_ascend.comparison import Measure
from longcat_ascend.patches import plain_drafter
from longcat_ascend.selftest.fixture import TrialSetup
from longcat_ascend.selftest.trial import Trial, exactly

_STATES, _ROWS = 5, 32


def _draft_inputs(setup: TrialSetup, block: str) -> list[Measure]:
    if not setup.engine.draft_tokens:
        return []
    functions = plain_drafter.speculator if setup.kernels.draft_kernels else plain_drafter
    found, expected = one_step(functions, setup, setup.device), one_step(plain_drafter, setup, torch.device("cpu"))
    return [exactly(block, name, found[name], expected[name], setup) for name in expected]


def one_step(functions: ModuleType, setup: TrialSetup, device: torch.device, seed: int = 0) -> dict[str, Tensor]:
    """Two decoding requests with rejected drafts, and a prompt's chunk. Returns all that the drafter's calls write."""
    steps, width, generator = setup.engine.draft_tokens, setup.config.hidden_size, torch.Generator().manual_seed(seed)

    def given(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32).to(device)

    def drawn(*shape: int, dtype: torch.dtype = torch.int32, below: int = 100) -> Tensor:
        return torch.randint(below, shape, generator=generator).to(dtype).to(device)

    starts = given(0, steps + 1, 2 * steps + 2, 2 * steps + 19, 0, 0)
    state, sampled, rejected = given(3, 0, 4), given(1, 1, 0), given(steps, seed % (steps + 1), 0)
    positions = torch.arange(50, 50 + _ROWS).to(device)
    batch = SimpleNamespace(input_ids=drawn(_ROWS), positions=positions, idx_mapping=state, seq_lens=given(60, 70, 80))
    buffers = SimpleNamespace(
        input_ids=drawn(_ROWS),
        positions=drawn(_ROWS, dtype=torch.int64),
        seq_lens=drawn(_STATES),
        query_start_loc=starts,
    )
    hidden, main_hidden = (drawn(_ROWS, width, dtype=setup.precision.dtype) for _ in range(2))
    old_hidden = drawn(_STATES, steps - 1, width, dtype=setup.precision.dtype)
    old_ids, overrides = (drawn(_STATES, steps - 1, dtype=torch.int64) for _ in range(2))
    counts, ahead, slots = drawn(_STATES, below=steps), drawn(steps, _STATES), drawn(2, _ROWS)
    last, newest = drawn(_STATES, dtype=torch.int64), drawn(_STATES, 1, dtype=torch.int64)

    functions.prepare_input_buffers(
        3, batch, old_ids, counts, sampled, rejected, newest, ahead, overrides, buffers, last, _STATES, steps
    )
    functions.prepare_input_hidden_states_and_embeddings(
        3, 17, hidden, main_hidden, old_hidden, counts, None, None, batch, buffers, rejected, steps
    )
    functions.pad_trailing_draft_slots(slots, starts, last[:3], 3)
    padded = given(3, 0, 4, -1)  # as in a graph
    functions.cache_inputs(buffers, None, hidden, old_ids, None, old_hidden, counts, last[:4], padded, 4, steps, False)
    functions.update_draft_inputs(drawn(4, dtype=torch.int64), None, buffers, None, last[:4], padded, 4)
    cached = {"cached hidden states": old_hidden, "cached tokens": old_ids, "cached counts": counts}
    return vars(buffers) | cached | {"hidden states": hidden, "overrides": overrides, "slots": slots, "last rows": last}


TRIALS = (Trial("the drafter's bookkeeping", "mtp", _draft_inputs, ("draft_kernels",)),)
