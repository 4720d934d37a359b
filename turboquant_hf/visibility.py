"""What attention masks have shown: which tokens are padding, and which begin a document.

One mask cannot say. A token that it hides may be padding, or belong to a document that other calls
attend to. So a token counts as real once any query has seen it, and this is remembered until it is packed.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import pad

HIDDEN, SEEN, OPENS_DOCUMENT = range(3)


class Sight(NamedTuple):
    """What the queries of one call saw."""

    seen: Tensor  # [batch or 1, span]: by any query
    earliest: Tensor  # [batch or 1, queries or 1]: the first column that each query saw, or -1

    @classmethod
    def of(cls, sees: Tensor) -> Self:
        """From booleans [batch or 1, queries or 1, span]."""
        sees_any, earliest = sees.max(2)
        return cls(sees.amax(1), earliest.where(sees_any, -1))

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
        """[batch or 1, span] int8. A new token opens a document if the first token that it sees is itself."""
        marks, span = self.seen.to(torch.int8), self.seen.shape[1]
        if self.earliest.shape[1] in (1, new_tokens):
            own = torch.arange(span - new_tokens, span, device=marks.device)
            marks[:, span - new_tokens :].masked_fill_(self.earliest == own, OPENS_DOCUMENT)
        return marks


@dataclass
class Visibility:
    """Marks for the tokens that wait to be packed. `start` is always the first of them."""

    unmasked: int = 0  # a call with no mask saw every token before this position
    marks: Tensor | None = None  # [batch, n] int8, for n of those tokens

    def note(self, marks: Tensor) -> None:
        """Add marks for all of them."""
        earlier = marks[:, :0] if self.marks is None else self.marks
        self.marks = marks.maximum(pad(earlier, (0, marks.shape[1] - earlier.shape[1])))

    def recall(self, visible: Tensor, start: int) -> Tensor:
        """Marks [batch, length] for every token, given those that are `visible` now."""
        marks = visible.to(torch.int8)
        marks[:, start : self.unmasked] = SEEN
        if self.marks is not None:
            marks.narrow(1, start, self.marks.shape[1]).clamp_(min=self.marks)
        return marks

    def keep(self, start: int, kept: range) -> None:
        """Forget all but the `kept` positions."""
        self.unmasked = min(self.unmasked, kept.stop)
        if self.marks is not None:
            marks = self.marks[:, kept.start - start :][:, : len(kept)]
            self.marks = marks.clone() if marks.numel() else None


def or_all(valid: Tensor) -> Tensor:
    """`valid` [..., n], but every token where none is. Hidden tokens may yet be shown, and need a mean and a fit."""
    return valid | ~valid.any(-1, keepdim=True)
