"""A row as plain tensors, with nothing of any other sequence's: what is saved, pickled or moved to another pool."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from turboquant_hf.format.layout import KEYS, VALUES
from turboquant_hf.format.refined import GRID_ROWS
from turboquant_hf.policy.planning import Tally
from turboquant_hf.storage.history import History, mapped
from turboquant_hf.storage.pool import PagePool
from turboquant_hf.storage.rows import Row
from turboquant_hf.storage.tails import Parts, Tail, TailShape


class Contents(NamedTuple):
    length: int
    starts: tuple[int, ...]
    parts: Parts  # with no axis of rows, and no unused room
    history: History[Tensor]
    tally: Tally


def contents_of(
    rows: Sequence[Row], lengths: Sequence[int], device: torch.device, borrows: bool = False
) -> list[Contents]:
    """One who `borrows` gets views of the histories that are on that device, good for as long as the rows are held."""

    def copy(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

    def in_use(row: Row, length: int) -> Parts:
        (_, shape, starts), parts = row.tail, Parts(*(part[0] for part in row.tail.parts))
        keys, values = (copy(parts[side][:, : shape.pinned(side) + length - starts[side]]) for side in (KEYS, VALUES))
        pins, marks = copy(parts.pins), copy(parts.marks[: length - row.history.end])
        is_unused, refined = pins[..., None] < 0, copy(parts.refined)
        refined[:, GRID_ROWS:].masked_fill_(is_unused[:, : shape.refined], 0)
        for side, window in enumerate((keys, values)):
            window[:, : shape.pinned(side)].masked_fill_(is_unused[:, shape.refined :][:, : shape.pinned(side)], 0)
        return Parts(keys, values, pins, copy(parts.scores), marks, copy(parts.log), refined)

    histories = mapped([row.history for row in rows], lambda own: [x.tensor.to(device, copy=not borrows) for x in own])
    own = zip(rows, lengths, histories, strict=True)
    return [Contents(length, row.tail.starts, in_use(row, length), history, row.tally) for row, length, history in own]


def rows_of(contents: Sequence[Contents], pool: PagePool, shape_for: Callable[[Contents], TailShape]) -> list[Row]:
    def tail(row: Contents) -> Tail:
        shape = shape_for(row)
        new = Tail(pool.tail(shape.spec), shape, row.starts)
        new.block.tensor.zero_()
        for room, part in zip(new.parts, row.parts, strict=True):
            room[0][tuple(map(slice, part.shape))] = part
        return new

    tails, histories = [tail(row) for row in contents], mapped([row.history for row in contents], pool.store)
    return [Row(own, history, row.tally) for own, history, row in zip(tails, histories, contents, strict=True)]
