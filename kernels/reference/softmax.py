"""From scaled logits [rows, query heads, queries, n] to weights, as `tables.Queries` asks."""

import torch
from torch import Tensor


def softened(scores: Tensor, softcap: float) -> Tensor:
    return (scores / softcap).tanh() * softcap if softcap else scores


def masked(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask


def weights_of(scores: Tensor, sinks: Tensor | None) -> Tensor:
    """A query that sees nothing gets zeros."""
    if sinks is None:
        return scores.softmax(3).masked_fill(scores.amax(3, keepdim=True) == -torch.inf, 0)
    return weights_of(torch.cat([scores, sinks[:, None, None].to(scores).expand_as(scores[..., :1])], 3), None)[
        ..., :-1
    ]
