"""What a mask has shown: which tokens are padding, and which begin a document. `format.notes` has the marks."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from turboquant_hf.format.notes import HIDDEN, OPENS_DOCUMENT, SEEN, UNSEEN


class Sight(NamedTuple):
    """What the queries of one call saw."""

    seen: Tensor  # [batch or 1, span]: by any query
    earliest: Tensor  # [batch or 1, queries or 1]: the first column that each query saw, or -1

    @classmethod
    def of(cls, sees: Tensor) -> Self:
        """From booleans [batch or 1, queries or 1, span]."""
        sees_any, earliest = sees.max(2)
        return cls(sees.view(torch.uint8).amax(1).bool(), earliest.where(sees_any, -1))

    @classmethod
    def from_mask(cls, mask: Tensor) -> Self:
        """From SDPA's mask, boolean or additive."""
        sees = mask if mask.dtype == torch.bool else mask > -1e4
        return cls.of(sees[:, 0] if sees.shape[1] == 1 else sees.amax(1))

    @classmethod
    def from_weights(cls, weights: Tensor) -> Self:
        """From eager attention's weights, [batch, query heads, queries, span]."""
        # A query that may see nothing spreads its weight evenly, over padding too.
        head = weights[:, 0]
        most = head.amax(2, keepdim=True)
        is_blank = (most < 1) & ((head == most) | (head == 0)).all(2, keepdim=True)
        seen, earliest = cls.of((weights.amax(1) > 0) & ~is_blank)
        if weights.dtype == torch.float16:
            # A real token's weight can round to zero, so only the ends of a row count as hidden.
            seen = (seen.cumsum(1) > 0) & (seen.flip(1).cumsum(1) > 0).flip(1)
        return cls(seen, earliest)

    def marks(self, new_tokens: int) -> Tensor:
        """[batch or 1, span] int16. A new token opens a document if the first token that it sees is itself."""
        marks, span = torch.where(self.seen, SEEN, HIDDEN).to(torch.int16), self.seen.shape[1]
        if self.earliest.shape[1] in (1, new_tokens):
            own = torch.arange(span - new_tokens, span, device=marks.device)
            marks[:, span - new_tokens :].masked_fill_(self.earliest == own, OPENS_DOCUMENT)
        return marks


def is_same(vectors: Tensor, others: Tensor) -> Tensor:
    """Up to the rounding that one token meets at different places in a batch."""
    others = others.float()
    return (vectors - others).norm(dim=-1) <= 0.01 * others.norm(dim=-1)


def settled(marks: Tensor, sides: Iterable[Tensor]) -> Tensor:
    """Marks [batch, n] with a guess for the tokens that no mask was seen for: all are real, but for repeats.

    `generate()` gives a row's pads one token and one position, so they all get the same key and
    value, which neighbours in a text do not. `sides` are [batch, heads, n, width].
    """
    keys, values = (is_same(vectors[:, 0, :-1], vectors[:, 0, 1:]) for vectors in sides)
    pairs = pad(keys & values, (1, 1))
    return torch.where(pairs[:, :-1] | pairs[:, 1:], HIDDEN, SEEN).where(marks == UNSEEN, marks)


def or_all(valid: Tensor) -> Tensor:
    """`valid` [..., n], but every token where none is. Hidden tokens may yet be shown, and need a mean and a fit."""
    return valid | ~valid.any(-1, keepdim=True)
