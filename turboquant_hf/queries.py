"""A small sample of a layer's recent queries, which fits and pins are chosen by.

Queries here are [batch, heads, group, tokens, width].
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

# One query vector is kept for this many tokens, so the log never rivals the keys and values.
SPACING = 3


class Sample(NamedTuple):
    vectors: Tensor  # [batch, heads, n, width] float32
    valid: Tensor  # [batch, n]: false for padding


def logged_positions(start: int, stop: int, group: int) -> range:
    """Which of the tokens in [start, stop) have their queries kept."""
    return range(start + -start % (SPACING * group), stop, SPACING * group)


@dataclass
class QueryLog:
    entries: list[tuple[Tensor, range]] = field(default_factory=list)  # queries, and their positions
    scale: float = 1.0  # what attention multiplies logits by

    def record(self, query: Tensor, length: int, most: int) -> None:
        """Add some of the queries that end at position `length`, and keep about `most` vectors a head."""
        group, tokens = query.shape[2:4]
        most = max(most // group, 1)
        if not (positions := logged_positions(length - tokens, length, group)[-most:]):
            return
        kept = query[:, :, :, positions[0] - length :: positions.step]
        # A decode step's query can usually be kept as it is, which saves a launch.
        self.entries.append((kept.clone() if kept.nbytes < kept.untyped_storage().nbytes() else kept, positions))
        excess = sum(len(logged) for _, logged in self.entries) - most
        # Trimming an entry would be a launch too, so one goes whole, once half of it is stale.
        while 2 * excess >= len(self.entries[0][1]):
            excess -= len(self.entries.pop(0)[1])

    def sample(self, query: Tensor | None, valid: Tensor, most: int, spread: bool) -> Sample | None:
        """About `most` vectors a head: the latest, or with `spread`, from all over the current `query`.

        `valid` is [batch, length].
        """
        entries, length = list(self.entries), valid.shape[1]
        if query is not None:
            group, tokens = query.shape[2:4]
            step = max(group * tokens // most, 1) if spread else 1
            skip = (tokens - 1) % step
            entries.append((query[:, :, :, skip::step], range(length - tokens + skip, length, step)))
        if not entries:
            return None
        group = entries[-1][0].shape[2]
        latest = slice(-max(most // group, 1) * (1 + spread), None)
        entries = [(kept[:, :, :, latest], logged[latest]) for kept, logged in entries if kept.shape[2] == group]
        vectors = torch.cat([kept.float() for kept, _ in entries], 3)[:, :, :, latest]
        positions = [position for _, logged in entries for position in logged][latest]
        return Sample(vectors.flatten(2, 3), valid[:, positions].repeat(1, group))

    def crop(self, length: int) -> None:
        cut = ((kept, range(logged.start, min(logged.stop, length), logged.step)) for kept, logged in self.entries)
        self.entries = [(kept[:, :, :, : len(logged)], logged) for kept, logged in cut if logged]
