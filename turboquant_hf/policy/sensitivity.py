"""How much each head feels the rounding of its keys and of its values, judged by the latest queries."""

from itertools import product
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
    """Each head's pins, then the tokens that all heads have. Those that are not there are zero."""

    keys: Tensor  # [rows, heads, n, width] float32
    values: Tensor
    pins: Tensor  # [rows, heads, pins]: positions, or -1
    positions: Tensor  # [rows, n - pins], likewise


def _exposure(
    tokens: Tokens, queries: Tensor, asked_at: Tensor, spreads: Tensor, reach: int, window: int, pins: int
) -> Tensor:
    """[rows, heads, 3]: squared attention on packed tokens, times logits' variance and alone; outputs' variance."""
    weights, nearest, masks = queries @ tokens.keys.mT, [], []
    # Masks cost more than products do. So the large one is made once for all heads, and in floats, which vectorise.
    parts = [slice(count := tokens.pins.shape[2]), slice(count, None)]
    for part, held_at in zip(parts, (tokens.pins, tokens.positions[:, None]), strict=True):
        ages = (asked_at[:, None, :, None] - held_at.masked_fill(held_at < 0, 2**30)[:, :, None]).float()
        out_of_sight = ages.clamp(0, reach - 1).sub_(ages).abs_()
        weights[..., part].sub_(out_of_sight, alpha=1e20)
        nearest.append(out_of_sight.amin(3, keepdim=True) if ages.shape[3] else ages.new_ones(()))
        masks.append(ages.sub_(window + PAGE // 4 - 1).clamp_(0, 1))
    weights, is_real = weights.softmax(3), queries.any(3, keepdim=True) & (torch.minimum(*nearest) == 0)
    shares, outputs = is_real / is_real.sum(2, keepdim=True).clamp_min(1), weights @ tokens.values
    variance = (shares * (outputs - shares.mT @ outputs).square()).sum((2, 3))
    for part, is_packed in zip(parts, masks, strict=True):
        weights[..., part] *= is_packed
    by_token = torch.cat([shares * spreads[..., None], shares], 3).mT @ weights.mul_(weights)
    pinned = by_token[:, :, 1:].topk(min(pins, by_token.shape[3])).indices.expand(-1, -1, 2, -1)
    return torch.cat([by_token.scatter_(3, pinned, 0).sum(3), variance[..., None]], 2)


def weights(
    tokens: Tokens, queries: Tensor, positions: Tensor, moments: list[Tensor], reach: int, window: int, pins: int
) -> Tensor:
    """[rows, 2, heads]: the variance that noise as large as the keys, or the values, would add to a head's output.

    It is taken over the variance of the layer's outputs, so that layers can be compared. `queries` are scaled, and
    zero where there is none. `moments` are the sides' covariances, and `reach` is the sliding window.
    A row whose queries show nothing gets weights that are zero, or not finite.
    """
    spreads, (rows, heads, count, _) = (queries @ moments[0] * queries).sum(3), queries.shape
    found, step = queries.new_empty(rows, heads, 3), max(MOST_LOGITS // (count * tokens.keys.shape[2]), 1)
    row_step = max(step // heads, 1)
    for row, head in product(range(0, rows, row_step), range(0, heads, step)):
        own = slice(row, row + row_step), slice(head, head + step)
        part = Tokens(tokens.keys[own], tokens.values[own], tokens.pins[own], tokens.positions[own[0]])
        found[own] = _exposure(part, queries[own], positions[own[0]], spreads[own], reach, window, pins)
    of_keys, of_values, variance = found.unbind(2)
    # A head that looks idle may be needed later, and large errors in its logits would wake it.
    idle = _IDLE * of_values.mean(1, keepdim=True)
    of_keys += idle * spreads.sum(2) / queries.any(3).sum(2).clamp_min(1)
    relative = moments[1].diagonal(dim1=2, dim2=3).sum(2) / variance.mean(1, keepdim=True)
    return (torch.stack([of_keys, of_values + idle], 1) * relative[:, None]).clamp_min(0)
