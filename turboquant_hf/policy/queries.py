"""What a call has shown of its queries, and the samples of them that fits and pins are chosen by."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from turboquant_hf.format.moments import Sample
from turboquant_hf.format.notes import LOG_SPACING, SEEN


class Observation(NamedTuple):
    """How a lockstep call ended."""

    tokens: int
    queries: Tensor | None = None  # [batch, heads, group, tokens, width]
    scale: float = 1.0
    marks: Tensor | None = None  # [batch, the span's last n], if a mask or weights have shown anything

    @property
    def likeness(self) -> Hashable:
        """Observations that agree in this can be joined."""
        return self.tokens, self.scale, *(x if x is None else (x.shape, x.dtype) for x in (self.queries, self.marks))

    @classmethod
    def joined(cls, alike: Sequence[Self], rows: int) -> Self:
        """Of layers that have so many rows each, as if they were one batch."""
        if len(alike) == 1:
            return alike[0]
        queries = [seen.queries for seen in alike if seen.queries is not None]
        marks = [seen.marks.expand(rows, -1) for seen in alike if seen.marks is not None]
        return alike[0]._replace(
            queries=torch.cat(queries) if queries else None, marks=torch.cat(marks) if marks else None
        )

    def is_real(self) -> Tensor:
        """[batch, tokens]."""
        assert self.queries is not None
        if self.marks is None:
            return self.queries.new_ones(len(self.queries), self.tokens, dtype=torch.bool)
        return (self.marks[:, -self.tokens :] >= SEEN).expand(len(self.queries), -1)

    def latest_real(self, rows: list[int], among: range, most: int) -> tuple[Tensor, Tensor]:
        """[rows, at most so many]: each row's last real tokens `among` these, and whether it had enough to fill up."""
        is_real, order = self.is_real()[rows, among.start :: among.step].byte().sort(dim=1, stable=True)
        return among.start + order[:, -most:] * among.step, is_real[:, -most:].bool()

    def sample(self, rows: list[int], most: int, spread: bool) -> Sample:
        """About `most` scaled vectors a head: the latest, or from all over the call."""
        assert self.queries is not None
        group = self.queries.shape[2]
        step = max(group * self.tokens // most, 1) if spread else 1
        among = range((self.tokens - 1) % step, self.tokens, step)
        tokens, valid = self.latest_real(rows, among, len(among) if spread else max(most // group, 1))
        vectors = self.queries[torch.tensor(rows, device=tokens.device)[:, None], :, :, tokens].permute(0, 2, 3, 1, 4)
        return Sample(vectors.flatten(2, 3).float() * self.scale, valid.repeat(1, group))

    def for_log(self, rows: Tensor, tokens: Tensor, first: int) -> Tensor:
        """[rows, heads, n, width]: what a log takes at `tokens` [rows or 1, n] of a call that began at `first`."""
        assert self.queries is not None
        members = (first + tokens) // LOG_SPACING % self.queries.shape[2]
        vectors = self.queries[rows[:, None], :, members, tokens].transpose(1, 2).float() * self.scale
        return vectors.where(self.is_real()[rows[:, None], tokens][:, None, :, None], 0)

    def logged(self, length: int, most: int) -> tuple[Tensor, Tensor]:
        """The last ordinals that a log would take from this call, and their vectors [batch, heads, n, width]."""
        assert self.queries is not None
        latest, first = latest_ordinals(length, most), length - self.tokens
        start = min(max(latest.start, -(-first // LOG_SPACING)), latest.stop)
        ordinals = torch.arange(start, latest.stop, device=self.queries.device)
        rows = torch.arange(len(self.queries), device=ordinals.device)
        return ordinals, self.for_log(rows, ordinals[None] * LOG_SPACING - first, first).bfloat16()


def latest_ordinals(length: int, count: int) -> range:
    """Of the last positions before `length` that the log takes."""
    stop = -(-length // LOG_SPACING)
    return range(max(stop - count, 0), stop)


def logged(log: Tensor, length: int, most: int) -> Sample:
    """The latest vectors of logs [batch, heads, size, width] that have reached `length`."""
    if most < (size := log.shape[2]):
        log = log.roll(-(latest_ordinals(length, 1).stop % size), 2)[:, :, size - most :]
    return Sample(log.float(), log[:, 0].any(-1))


def joined(first: Sample, second: Sample) -> Sample:
    return Sample(torch.cat([first.vectors, second.vectors], 2), torch.cat([first.valid, second.valid], 1))


def latest(log: Tensor, length: int, seen: Observation | None, rows: list[int], most: int) -> tuple[Tensor, Tensor]:
    """Some rows' last real queries of those that a log takes, or zeros: [rows, heads, n, width], and positions."""
    first = length - (seen.tokens if seen else 0)
    among = range(-first % LOG_SPACING, length - first, LOG_SPACING)
    earlier = latest_ordinals(first, min(max(most - len(among), 0), log.shape[2]))
    ordinals = torch.arange(earlier.start, earlier.stop, device=log.device)
    vectors, positions = (
        log[:, :, ordinals % max(log.shape[2], 1)].float(),
        ordinals.expand(len(rows), -1) * LOG_SPACING,
    )
    if not (seen and among):
        return vectors, positions.int()
    tokens, _ = seen.latest_real(rows, among, most)
    own = seen.for_log(torch.tensor(rows, device=log.device), tokens, first)
    return torch.cat([vectors, own], 2), torch.cat([positions, first + tokens], 1).int()
