"""A row, and the table that tells kernels of a layer's rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from turboquant_hf.format.bases import plain_basis
from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.kernels.tables import (
    FRAME,
    PAGE_WORDS,
    ROW,
    ROW_WORDS,
    SPLIT,
    SPLIT_WORDS,
    Extent,
    Geometry,
    blank_page,
)
from turboquant_hf.policy.planning import Tally
from turboquant_hf.storage.history import History, Segment
from turboquant_hf.storage.pool import Block, Slab
from turboquant_hf.storage.tails import Parts, Tail, offsets


class Row(NamedTuple):
    """One sequence in one layer. Its length is kept apart, since steps change nothing else."""

    tail: Tail
    history: History[Block] = History()
    tally: Tally = Tally()

    @property
    def oldest(self) -> int:
        """The first position that is still held."""
        forms, starts = self.tail.shape.forms, self.tail.starts
        return max(
            self.history.first * PAGE if form.packs else start for form, start in zip(forms, starts, strict=True)
        )


def slabs_of(rows: Sequence[Row]) -> set[Slab]:
    return set().union({row.tail.block.slab for row in rows}, *(row.history.slabs for row in rows))


def memory_of(rows: Sequence[Row], geometry: Geometry, device: torch.device) -> list[Tensor]:
    """All that a table of these rows points at."""
    segments, shared = {segment for row in rows for segment, _ in row.history.stretches}, []
    for side, (*_, layout) in enumerate(geometry.sides):
        if layout and any(not segment.frames[side].basis for segment in segments):
            shared.append(plain_basis(layout, geometry.seed, device).matrix)
        if layout and any(segment.is_blank for segment in segments):
            shared.append(blank_page(layout, device))
    return [slab.words for slab in slabs_of(rows)] + shared


def _frames(segment: Segment[Block], geometry: Geometry, device: torch.device) -> np.ndarray:
    frames = np.zeros(2, FRAME)
    for side, (*_, layout) in enumerate(geometry.sides):
        if layout:
            frame, basis = frames[side], segment.frames[side].basis
            frame["basis"] = basis.address if basis else plain_basis(layout, geometry.seed, device).matrix.data_ptr()
            frame["basis_stride"] = basis.nbytes // basis.shape[0] if basis and basis.shape[0] > 1 else 0
            frame["codes_stride"] = 0 if segment.is_blank or layout.method.is_allotted else 2 * layout.rows * PAGE
    return frames


def _describe_tails(records: np.ndarray, tails: list[Tail], longest: int) -> None:
    places = np.array([tail.block.address for tail in tails])[:, None] + 2 * np.array([offsets(x.shape) for x in tails])
    where = dict(zip(Parts._fields, places.T, strict=False))
    records["limit"] = [min(tail.limit, longest) for tail in tails]
    records["pins"], records["log"] = where["pins"], where["log"]
    records["marks"] = where["marks"] * [tail.shape.marks > 0 for tail in tails]
    records["log_size"] = [tail.shape.log_size for tail in tails]
    windows = records["windows"]
    refined = np.array([[tail.shape.refined] for tail in tails])
    records["refined"], records["refined_words"] = refined[:, 0], where["refined"]
    windows["tokens"] = places[:, :2] - refined * [form.width * form.dtype.itemsize for form in tails[0].shape.forms]
    windows["start"] = [tail.starts for tail in tails]
    windows["slots"] = [(tail.shape.slots(KEYS), tail.shape.slots(VALUES)) for tail in tails]
    windows["pinned"] = refined + [(tail.shape.pinned(KEYS), tail.shape.pinned(VALUES)) for tail in tails]


def table_of(
    rows: Sequence[Row], geometry: Geometry, counts: Tensor, split_pages: int, longest: int, room: Extent | None = None
) -> tuple[np.ndarray, Extent]:
    """The table, on the host, with splits of at most `split_pages`. It has the `room` given, or just what it needs."""
    device, sizes = counts.device, [[-(-pages // split_pages) for _, pages in row.history.stretches] for row in rows]
    totals = [sum(each) for each in sizes]
    key_slots, value_slots = (
        max(row.tail.shape.refined + row.tail.shape.slots(side) for row in rows) for side in (KEYS, VALUES)
    )
    refined = max(row.tail.shape.refined for row in rows)
    extent = room or Extent(
        len(rows), sum(totals), max(row.history.pages for row in rows), key_slots, value_slots, refined
    )
    if sum(totals) > extent.splits:
        raise RuntimeError("this layer has more segments than its preallocated table can list")
    at = len(rows) * ROW_WORDS + extent.splits * SPLIT_WORDS
    table = np.zeros(at + PAGE_WORDS * sum(row.history.pages for row in rows), np.int64)
    records, splits = table[: len(rows) * ROW_WORDS].view(ROW), table[len(rows) * ROW_WORDS : at].view(SPLIT)
    _describe_tails(records, [row.tail for row in rows], longest)
    records["end"], records["splits"] = [row.history.end for row in rows], totals
    records["first_split"], records["counts"] = np.cumsum(totals) - totals, counts.data_ptr()
    splits["entries"] = 2**62  # in those not in use, which keeps the column sorted

    done = 0
    for index, (row, own_counts) in enumerate(zip(rows, sizes, strict=True)):
        if not row.history.runs:
            continue
        entries = table[at : at + PAGE_WORDS * row.history.pages].view(row.history.entries.dtype).reshape(-1, 2)
        entries.view(np.int64)[:] = row.history.entries.view(np.int64)
        page = 0
        for (segment, pages), count in zip(row.history.stretches, own_counts, strict=True):
            own, edges = splits[done : done + count], page + np.arange(count + 1) * pages // count
            own["row"], own["page"], own["pages"] = index, row.history.first + edges[:-1], edges[1:] - edges[:-1]
            own["entries"], own["frames"] = at + PAGE_WORDS * edges[:-1], _frames(segment, geometry, device)
            for side, (*_, layout) in enumerate(geometry.sides if segment.is_blank else ()):
                entries["codes"][page : page + pages, side] = blank_page(layout, device).data_ptr() if layout else 0
            done, page = done + count, page + pages
        at += PAGE_WORDS * page
    return table, extent
