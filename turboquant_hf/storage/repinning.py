"""Choosing a batch's pins anew, among those that it has and the tokens that it is packing."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from turboquant_hf.format import refined
from turboquant_hf.format.layout import KEYS, VALUES
from turboquant_hf.format.moments import Sample
from turboquant_hf.policy import pinning
from turboquant_hf.storage.batches import Job
from turboquant_hf.storage.tails import Tails


class Chosen(NamedTuple):
    """The parts of tails that hold pins."""

    positions: Tensor
    scores: Tensor
    exact: dict[int, Tensor]  # for each packed side
    words: Tensor | None = None  # of those that are refined

    @property
    def refined_count(self) -> int:
        return 0 if self.words is None else self.words.shape[2] - refined.GRID_ROWS

    @property
    def exact_count(self) -> int:
        return self.positions.shape[2] - self.refined_count

    def write(self, tails: Tails) -> None:
        for side, vectors in self.exact.items():
            tails.parts[side][:, :, : tails.shape.pins] = vectors
        tails.parts.pins.copy_(self.positions)
        tails.parts.scores.copy_(self.scores)
        if self.words is not None:
            tails.parts.refined.copy_(self.words)


class Repinning:
    """For jobs that are being packed up to `end`."""

    def __init__(self, jobs: Sequence[Job], tails: Tails, end: int) -> None:
        self.jobs, self.tails, self.device, pins = jobs, tails, jobs[0].layer.device, tails.parts.pins
        fresh = torch.arange(jobs[0].row.history.end, end, dtype=torch.int32, device=self.device)
        self.count, self.positions = len(fresh), torch.cat([pins, fresh.expand(*pins.shape[:2], -1)], 2)
        self.decoded = [tails.refined(side) for side in (KEYS, VALUES)]

    def _exact(self, side: int) -> Tensor:
        """The candidates that are not refined."""
        tails = self.tails
        if tails.shape.forms[side].packs:
            return tails.parts[side][:, :, : tails.shape.pins + self.count]
        # A side that is never packed has no pins, and every token in its window.
        return pinning.gather(tails.parts[side], (self.positions.long() - tails.starts[side]).clamp_min(0))

    def _scores(self, is_visible: Tensor, queries: Sample | None) -> Tensor:
        if queries:
            return pinning.attention([*self.decoded[KEYS], self._exact(KEYS)], is_visible, queries)
        return torch.cat([pinning.quietness(x) for x in (*self.decoded[VALUES], self._exact(VALUES))], 2) * is_visible

    def _gathered(self, side: int, sources: Tensor) -> Tensor:
        """In float32."""
        earlier = self.tails.shape.refined
        found = pinning.gather(self._exact(side), (sources - earlier).clamp_min(0)).float()
        for own in self.decoded[side]:
            found = found.where(sources[..., None] >= earlier, pinning.gather(own, sources.clamp_max(earlier - 1)))
        return found

    def _with_refined(self, exact: Chosen, pins: pinning.Pins) -> Chosen:
        sides = [self._gathered(side, pins.sources) for side in (KEYS, VALUES)]
        is_held = refined.suitable(sides, pins.positions >= 0)
        positions = torch.cat([pins.positions.where(is_held, -1), exact.positions], 2)
        return Chosen(
            positions, torch.cat([pins.scores, exact.scores], 2), exact.exact, refined.encoded(sides, is_held)
        )

    def chosen(
        self, sinks: list[int], is_real: Tensor, is_sink: Tensor, queries: Callable[[], Sample | None]
    ) -> Chosen:
        """For rows with so many sinks. The flags are [jobs, waiting tokens]."""
        (layer, *_), shape, length, positions = self.jobs[0], self.tails.shape, self.tails.length, self.positions
        limits = [
            (own.needed_from(length), own.visible_from(length), own.pins(length, count))
            for own, count in zip((job.layer.settings for job in self.jobs), sinks, strict=True)
        ]
        most, finer = max(pins for *_, pins in limits), layer.settings.refined(layer.geometry, length)
        if not (most or finer):
            return Chosen(positions[..., :0], self.tails.parts.scores[..., :0], {})
        bounds = torch.tensor(limits, device="cpu").to(self.device, non_blocking=True)
        needed, visible, wanted = bounds.T[..., None, None]
        usable = positions >= needed
        usable[..., -self.count :] &= is_real[:, None, : self.count]
        # Tokens that are kept only in case of a crop draw no attention.
        scores = self._scores(usable & (positions >= visible), queries())
        scores = pinning.running(scores, self.tails.parts.scores, is_sink[:, : self.count])

        others = slice(shape.refined, None)  # What was refined cannot become exact again.
        pins = pinning.best(positions[..., others], usable[..., others], scores[..., others], most)
        if any(own < most for *_, own in limits):
            pins.positions.masked_fill_(torch.arange(pins.positions.shape[2], device=self.device) >= wanted, -1)
        packed = (side for side, form in enumerate(shape.forms) if form.packs)
        vectors = {side: pinning.gather(self._exact(side), pins.sources) for side in packed}
        exact = Chosen(pins.positions, pins.scores, vectors)
        if not finer:
            return exact
        usable &= torch.ones_like(usable).scatter_(2, pins.sources + shape.refined, pins.positions < 0)
        return self._with_refined(exact, pinning.best(positions, usable, scores, finer))
