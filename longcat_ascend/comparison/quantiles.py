"""The rule for logprobs at the end of the whole model.

There errors pile up, and a near tie that falls the other way moves a token far. So quantiles are compared, each only
where enough tokens lie above it, and with more room than a block gets. Above 1, the errors fail.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_FACTOR = 4
_FEWEST_TOKENS = {0.5: 1, 0.9: 100}
_ROOM_FOR_ONE_REQUEST = 2  # one near tie early in a short request moves all its tokens


def excess(errors: Tensor, noise: Tensor) -> float:
    if not errors.isfinite().all():
        return torch.inf
    shares = [share for share, fewest in _FEWEST_TOKENS.items() if len(errors) >= fewest]
    return float(max(errors.quantile(share) / noise.quantile(share) for share in shares)) / _FACTOR


def excess_of_requests(errors: Sequence[Tensor], noise: Tensor) -> float:
    """A fault in one request must not hide among the others."""
    worst_request = max(excess(request, noise) for request in errors if len(request))
    return max(excess(torch.cat([*errors]), noise), worst_request / _ROOM_FOR_ONE_REQUEST)
