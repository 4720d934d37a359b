"""How much each head feels the rounding of its keys and of its values, judged by the latest queries."""

from typing import NamedTuple

import torch
from torch import Tensor

from turboquant_hf.format.layout import PAGE
from turboquant_hf.policy.pinning import MOST_LOGITS

# Query vectors a head that it is judged by.
QUERIES = 128
# This share of its layer's mean is added to each head's attention on packed tokens.
_IDLE = 0.1


class Tokens(NamedTuple):
    keys: Tensor  # [rows, heads, n, width]
    values: Tensor
    positions: Tensor  # [rows, heads, n], or -1


def _exposure(
    keys: Tensor, values: Tensor, queries: Tensor, ages: Tensor, spreads: Tensor, window: int, pins: int
) -> Tensor:
    """[heads, 3]: the squared attention on packed tokens, times logits' variance and alone; the outputs' variance.

    The heads are those of any rows, on one axis.
    """
    logits = (queries @ keys.float().mT).masked_fill_(ages < 0, -1e30)
    weights = logits.softmax(2)
    is_real = queries.any(2, keepdim=True) & (ages >= 0).any(2, keepdim=True)
    shares = is_real / is_real.sum(1, keepdim=True).clamp_min(1)
    outputs = weights @ values.float()
    variance = (shares * (outputs - shares.mT @ outputs).square()).sum((1, 2))
    squares = weights.masked_fill_(ages < window + PAGE // 4, 0).square_()
    by_token = torch.cat([shares * spreads[..., None], shares], 2).mT @ squares
    pinned = by_token[:, 1:].topk(min(pins, by_token.shape[2])).indices.expand(-1, 2, -1)
    return torch.cat([by_token.scatter_(2, pinned, 0).sum(2), variance[:, None]], 1)


def weights(
    tokens: Tokens, queries: Tensor, positions: Tensor, moments: list[Tensor], reach: int, window: int, pins: int
) -> Tensor:
    """[rows, 2, heads]: the variance that noise as large as the keys, or the values, would add to a head's output.

    It is taken over the variance of the layer's outputs, so that layers can be compared. `queries` are scaled, and
    zero where there is none. `moments` are the sides' covariances, and `reach` is the sliding window.
    A row whose queries show nothing gets weights that are zero, or not finite.
    """
    spreads, parts = (queries @ moments[0] * queries).sum(3), []
    step = max(MOST_LOGITS // (queries.shape[2] * tokens.keys.shape[2]), 1)
    asked_at = positions[:, None].expand_as(spreads)
    for keys, values, held_at, own_queries, own_asked_at, own_spreads in zip(
        *(x.flatten(0, 1).split(step) for x in (*tokens, queries, asked_at, spreads)), strict=True
    ):
        ages = own_asked_at[..., None] - held_at.masked_fill(held_at < 0, 2**30)[:, None]
        ages.masked_fill_(ages >= reach, -1)
        parts.append(_exposure(keys, values, own_queries, ages, own_spreads, window, pins))
    of_keys, of_values, variance = torch.cat(parts).T.unflatten(1, queries.shape[:2])
    # A head that looks idle may be needed later, and large errors in its logits would wake it.
    idle = _IDLE * of_values.mean(1, keepdim=True)
    of_keys += idle * spreads.sum(2) / queries.any(3).sum(2).clamp_min(1)
    relative = moments[1].diagonal(dim1=2, dim2=3).sum(2) / variance.mean(1, keepdim=True)
    return (torch.stack([of_keys, of_values + idle], 1) * relative[:, None]).clamp_min(0)
