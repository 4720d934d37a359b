"""Which packed tokens also stay exact.

A few tokens draw most of a head's attention, and not only the first ones. Their rounding error
averages with no other's, so it is most of a cache's loss.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from turboquant_hf.pages import Tokens
from turboquant_hf.queries import Sample

# A sequence's first tokens are attention sinks in most models, and are always pinned.
FIRST_TOKENS = 4
# Each further document in a row has sinks of its own, and brings as many pins, up to this total.
MOST_PINS = 256


class Pins(NamedTuple):
    """Each is [batch, heads, pins]."""

    positions: Tensor  # -1 where there were too few tokens to pin
    sources: Tensor  # where each was among the candidates
    scores: Tensor


class Candidates:
    """The tokens pinned so far, then those from `start` to `end`, which are about to be packed.

    Of those, only the `valid` [batch, length] can be chosen, and none before position `oldest`.
    """

    def __init__(self, held: Tensor, start: int, end: int, valid: Tensor, oldest: int) -> None:
        batch, heads, self.held = held.shape
        self.start, self.end = start, end
        fresh = torch.arange(start, end, dtype=torch.int32, device=held.device).expand(batch, heads, -1)
        self.positions = torch.cat([held, fresh], 2)
        self.usable = self.positions >= oldest
        self.usable[..., self.held :] &= valid[:, None, start:end]

    def vectors(self, side: Tokens) -> Tensor:
        if side.pages or not self.start:
            return side.exact[:, :, : side.slot(self.end)]
        # A side that is never packed has no pins, and every token in its window.
        return gather(side.exact, (self.positions.long() - side.start).clamp_min(0))

    def attention(self, keys: Tokens, queries: Sample, scale: float) -> Tensor:
        """The mean weight that each candidate gets, if the queries attend to candidates alone."""
        scores, vectors = torch.zeros_like(self.usable, dtype=torch.float32), self.vectors(keys)
        bias, shares = (
            scores.masked_fill(~self.usable, -1e30),
            queries.valid[:, None].float() / queries.valid.shape[1],
        )
        for head in range(vectors.shape[1]):  # one at a time, since a long prompt has many candidates
            logits = bias[:, head, None].baddbmm(queries.vectors[:, head], vectors[:, head].float().mT, alpha=scale)
            scores[:, head, None] = (shares @ logits.softmax(-1)).nan_to_num()
        return scores

    def quietness(self, values: Tokens) -> Tensor:
        """A stand-in for `attention` without queries: heads park attention on tokens with small values."""
        sizes = self.vectors(values).norm(dim=-1).float()
        return (1 / (1 + sizes)).nan_to_num().expand_as(self.usable).clone()

    def choose(self, scores: Tensor, earlier: Tensor | None, is_first: Tensor, count: int) -> Pins:
        """The best `count`, or more for several documents, by a running mean of scores.

        Tokens that `is_first` marks always win.
        """
        if earlier is not None:
            scores[..., : self.held] = (scores[..., : self.held] + earlier) / 2
        scores[..., self.held :].masked_fill_(is_first[:, None, self.start : self.end], torch.inf)
        scores = scores.masked_fill(~self.usable, -torch.inf)
        if count and (documents := int(scores.isposinf().sum(2).max()) - FIRST_TOKENS) > 0:
            # A power of two, since a kernel is compiled for each count.
            wanted = 1 << (count + FIRST_TOKENS * documents - 1).bit_length()
            count = min(wanted, MOST_PINS, scores.shape[2])
        scores, sources = scores.topk(count)
        return Pins(self.positions.gather(2, sources).masked_fill(scores < 0, -1), sources, scores.clamp_min(0))


def gather(vectors: Tensor, index: Tensor) -> Tensor:
    return vectors.gather(2, index[..., None].expand(-1, -1, -1, vectors.shape[3]))
