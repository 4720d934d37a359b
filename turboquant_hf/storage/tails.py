"""A row's tail: all of it that changes, in one block. That is its exact tokens, its pins and its notes.

Tails of one shape stack into one tensor, so that rows of many layers are read and rewritten together.
"""

import math
from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from turboquant_hf.format import refined
from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.policy.queries import latest_ordinals
from turboquant_hf.storage.pool import Block, Spec


class Form(NamedTuple):
    """Of one side's tokens."""

    heads: int
    width: int
    dtype: torch.dtype
    packs: bool


class Parts(NamedTuple):
    """Views of tails, each with a leading axis of rows."""

    keys: Tensor  # [heads, pins + capacity, width]; a side that is never packed has no pins
    values: Tensor
    pins: Tensor  # [heads, refined + pins] int32: positions, or -1
    scores: Tensor  # [heads, refined + pins] float32
    marks: Tensor  # [capacity] int16
    log: Tensor  # [heads, log size, key width] bf16
    refined: Tensor  # [heads, rows, key width] int16, as `format.refined` defines. With no such pins it has no rows.


class TailShape(NamedTuple):
    forms: tuple[Form, ...]
    capacities: tuple[int, ...] = (0, 0)  # for recent tokens
    pins: int = 0
    log_size: int = 0
    refined: int = 0

    def pinned(self, side: int) -> int:
        return self.pins * self.forms[side].packs

    def slots(self, side: int) -> int:
        return self.pinned(side) + self.capacities[side]

    @property
    def marks(self) -> int:
        return max(capacity * form.packs for capacity, form in zip(self.capacities, self.forms, strict=True))

    @property
    def spec(self) -> Spec:
        return (max(-(-offsets(self)[-1] // PAGE), 1) * PAGE,), torch.int16

    def parts(self, words: Tensor) -> Parts:
        """Of [rows, words]."""
        views = (
            words[:, start : start + _words(shape, dtype)].view(dtype)[:, : math.prod(shape)].unflatten(1, shape)
            for start, (shape, dtype) in zip(offsets(self), _specs(self), strict=False)
        )
        return Parts(*views)


def _words(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    """Rounded up to 16 bytes, the alignment that kernels assume."""
    return -(-math.prod(shape) * dtype.itemsize // 16) * 8


def _specs(shape: TailShape) -> list[Spec]:
    windows = [((form.heads, shape.slots(side), form.width), form.dtype) for side, form in enumerate(shape.forms)]
    heads, width = shape.forms[KEYS][:2]
    pins = [((heads, shape.refined + shape.pins), dtype) for dtype in (torch.int32, torch.float32)]
    notes: list[Spec] = [((shape.marks,), torch.int16), ((heads, shape.log_size, width), torch.bfloat16)]
    return [*windows, *pins, *notes, ((heads, shape.refined and refined.GRID_ROWS + shape.refined, width), torch.int16)]


@cache
def offsets(shape: TailShape) -> tuple[int, ...]:
    """In 16-bit words: where each of `Parts` starts, then where the last ends."""
    return tuple(accumulate((_words(*spec) for spec in _specs(shape)), initial=0))


class Tail(NamedTuple):
    block: Block
    shape: TailShape
    starts: tuple[int, ...]  # for each side, the position of the first recent token

    @property
    def limit(self) -> int:
        return min(start + capacity for start, capacity in zip(self.starts, self.shape.capacities, strict=True))

    @property
    def parts(self) -> Parts:
        return self.shape.parts(self.block.tensor[None])


class Tails:
    """Tails of one shape, of rows of one length, side by side. One alone is not copied."""

    def __init__(self, words: Tensor, shape: TailShape, starts: tuple[int, ...], length: int) -> None:
        self.words, self.shape, self.starts, self.length, self.parts = words, shape, starts, length, shape.parts(words)

    @classmethod
    def of(cls, tails: Sequence[Tail], length: int) -> "Tails":
        words = [tail.block.tensor for tail in tails]
        return cls(torch.stack(words) if len(words) > 1 else words[0][None], tails[0].shape, tails[0].starts, length)

    def rows(self, which: slice) -> "Tails":
        return Tails(self.words[which], self.shape, self.starts, self.length)

    def recent(self, side: int, start: int, stop: int) -> Tensor:
        """[rows, heads, tokens, width], between two positions."""
        return self.parts[side].narrow(2, self.shape.pinned(side) + start - self.starts[side], stop - start)

    def refined(self, side: int) -> list[Tensor]:
        """Those pins' vectors, if there are any, to go before the exact ones'."""
        return [refined.decoded(self.parts.refined, side)] if self.shape.refined else []

    @property
    def marks_start(self) -> int:
        return self.starts[KEYS if self.shape.forms[KEYS].packs else VALUES]

    def marks(self, start: int, stop: int) -> Tensor:
        return self.parts.marks.narrow(1, start - self.marks_start, stop - start)

    def clear_notes(self) -> None:
        self.words[:, offsets(self.shape)[Parts._fields.index("pins")] :].zero_()

    def take_recent(self, old: "Tails") -> None:
        """Copy the recent tokens, marks and logged queries that both have room for."""
        for side in (KEYS, VALUES):
            if (start := max(self.starts[side], old.starts[side])) < self.length:
                self.recent(side, start, self.length).copy_(old.recent(side, start, self.length))
        if self.shape.marks and (start := max(self.marks_start, old.marks_start)) < self.length:
            self.marks(start, self.length).copy_(old.marks(start, self.length))
        if self.shape.log_size == old.shape.log_size:
            self.parts.log.copy_(old.parts.log)
        elif ordinals := latest_ordinals(old.length, min(self.shape.log_size, old.shape.log_size)):
            index = torch.arange(ordinals.start, ordinals.stop, device=self.words.device)
            self.parts.log.index_copy_(2, index % self.shape.log_size, old.parts.log[:, :, index % old.shape.log_size])

    def take_pins(self, old: "Tails") -> None:
        if self.shape.pins or self.shape.refined:
            for side in (KEYS, VALUES):
                self.parts[side][:, :, : self.shape.pinned(side)] = old.parts[side][:, :, : self.shape.pinned(side)]
            self.parts.pins.copy_(old.parts.pins)
            self.parts.scores.copy_(old.parts.scores)
        if self.shape.refined:
            self.parts.refined.copy_(old.parts.refined)
