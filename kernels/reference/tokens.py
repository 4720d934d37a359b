"""A layer's tokens, as its table describes them. Shapes depend on the table's extent, and never on its contents."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from turboquant_hf.format import refined
from turboquant_hf.format.allotted import Allotted, Record
from turboquant_hf.format.layout import KEYS, PAGE
from turboquant_hf.format.notes import HIDDEN, LOG_SPACING, SEEN, UNSEEN
from turboquant_hf.kernels.reference.memory import Records, fetch, store
from turboquant_hf.kernels.tables import ENTRY, PAGE_WORDS, ROW, ROW_WORDS, SPLIT, SPLIT_WORDS, Tables

# Pages of a row that are unpacked at once.
BLOCK = 8


class Packed(NamedTuple):
    """Some pages of each row. A token is `mean + levels @ basis`."""

    positions: Tensor  # [rows, 1, pages, PAGE], or -1
    levels: Tensor  # [rows, heads, pages, PAGE, columns]
    basis: Tensor  # [rows, heads, pages, columns, width]
    mean: Tensor  # [rows, heads, pages, 1, width]


class Layer:
    """Per-row numbers are [rows, 1, 1], to broadcast over heads and tokens."""

    def __init__(self, tables: Tables) -> None:
        self.tables, self.device = tables, tables.table.device
        self.rows = Records(tables.table[: tables.extent.rows * ROW_WORDS].view(-1, 1, 1, ROW_WORDS), ROW)
        self.lengths = tables.lengths[:, :1, None]

    def arange(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, device=self.device)

    def _heads(self, side: int, heads: range | None) -> Tensor:
        heads = heads or range(self.tables.geometry.sides[side].heads)
        return self.arange(heads.start, heads.stop)[:, None]

    def _addresses(self, side: int, heads: Tensor, slots: Tensor) -> Tensor:
        window, (_, width, dtype, _) = self.rows.part("windows", side), self.tables.geometry.sides[side]
        return window["tokens"] + (heads * window["slots"] + slots) * (width * dtype.itemsize)

    def _refined(self, side: int, heads: Tensor) -> Tensor:
        """[rows, heads, the most that a row has, width]."""
        tables, count = self.tables, self.rows["refined"]
        rows, width = self.arange(refined.GRID_ROWS + tables.extent.refined), tables.geometry.sides[side].width
        addresses = self.rows["refined_words"] + (heads * (refined.GRID_ROWS + count) + rows) * 2 * width
        return refined.decoded(fetch(tables, addresses, width, torch.int16), side)

    def exact(self, side: int, heads: range | None = None) -> tuple[Tensor, Tensor]:
        """Positions [rows, heads, slots], or -1, and the tokens there, or zeros."""
        tables, window, head = self.tables, self.rows.part("windows", side), self._heads(side, heads)
        slots = self.arange(tables.extent.key_slots if side == KEYS else tables.extent.value_slots)
        pins = fetch(tables, self.rows["pins"] + 4 * (head * window["pinned"] + slots), 1, torch.int32)[..., 0]
        positions = torch.where(slots < window["pinned"], pins, window["start"] + slots - window["pinned"])
        held = (positions >= 0) & (positions < self.lengths) & (slots < self.rows["refined"] + window["slots"])
        _, width, dtype, _ = tables.geometry.sides[side]
        is_exact = held & (slots >= self.rows["refined"])
        vectors = fetch(tables, self._addresses(side, head, slots).where(is_exact, 0), width, dtype)
        if tables.extent.refined:
            own = vectors[:, :, : tables.extent.refined]
            own.copy_(own.where(is_exact[..., : own.shape[2], None], self._refined(side, head).to(dtype)))
        vectors = vectors.where(held[..., None], 0)
        overrun = (self.lengths > self.rows["limit"])[..., None]
        return positions.where(held, -1), vectors.masked_fill(overrun, torch.nan)

    def packed(self, side: int, dtype: torch.dtype, heads: range | None = None) -> Iterator[Packed]:
        tables, extent, head = self.tables, self.tables.extent, self._heads(side, heads)
        if not (layout := tables.geometry.sides[side].layout) or not extent.splits:
            return
        listed = tables.table[extent.rows * ROW_WORDS :][: extent.splits * SPLIT_WORDS].view(-1, SPLIT_WORDS)
        splits, first = Records(listed, SPLIT), self.rows["first_split"].clamp_max(extent.splits - 1)
        for block in self.arange(extent.pages).split(BLOCK):
            pages, entries = splits["page"][first] + block, splits["entries"][first] + block * PAGE_WORDS
            held = (self.rows["splits"] > 0) & (pages * PAGE < self.rows["end"])
            entries = entries.where(held, splits["entries"][0])
            owners = torch.searchsorted(splits["entries"].contiguous(), entries, right=True) - 1
            frame = Records(listed[owners], SPLIT).part("frames", side)
            fields = entries[..., None] + side * PAGE_WORDS // 2 + self.arange(PAGE_WORDS // 2)
            entry = Records(tables.table[fields.clamp_max(len(tables.table) - 1)], ENTRY)

            def read(addresses: Tensor, *shape: int, held: Tensor = held) -> Tensor:
                found = fetch(tables, addresses, shape[0] * shape[1], torch.bfloat16)
                return found.where(held[..., None], 0).unflatten(-1, shape)

            positions = pages[..., None] * PAGE + self.arange(PAGE)
            used = (held[..., None] & (positions < self.rows["end"][..., None]))[..., None, :]
            codes, bases = entry["codes"] + head * frame["codes_stride"], frame["basis"] + head * frame["basis_stride"]
            if isinstance(method := layout.method, Allotted):
                stored = fetch(tables, bases, sum(Record.sizes(layout.padded)), torch.int8).where(held[..., None], 0)
                record = Record.of(stored, layout.padded)
                words = fetch(tables, codes[..., None] + 2 * PAGE * method.code_rows(record.plan), PAGE, torch.int16)
                levels, basis = method.scaled_levels(record.plan, words * used, dtype), record.matrix(dtype)
            else:
                words = fetch(tables, codes, layout.rows * PAGE, torch.int16).unflatten(-1, (-1, PAGE))
                levels = method.levels(layout, (words * used).mT.contiguous(), dtype)
                basis = read(bases, layout.columns, layout.padded)
            mean = read(entry["mean"] + head * 2 * layout.padded, 1, layout.padded)
            basis, mean = (x[..., : layout.width].to(dtype) for x in (basis, mean))
            yield Packed(positions.where(used[..., 0, :], -1), levels, basis, mean)

    def append(self, pair: tuple[Tensor, Tensor], counts: Tensor) -> None:
        """The first `counts` of each row's tokens."""
        index = self.arange(pair[0].shape[2])
        positions = self.lengths + index
        wanted = (index < counts) & (positions < self.rows["limit"])
        for side, vectors in enumerate(pair):
            window = self.rows.part("windows", side)
            slots = window["pinned"] + positions - window["start"]
            store(self.tables, self._addresses(side, self._heads(side, None), slots), vectors, wanted)
        self._mark(positions, torch.full_like(positions, UNSEEN), wanted)
        self.tables.lengths += counts[:, 0]

    def _mark(self, positions: Tensor, marks: Tensor, wanted: Tensor) -> None:
        addresses = self.rows["marks"] + 2 * (positions - self.rows["end"])
        store(self.tables, addresses, marks.to(torch.int16)[..., None], wanted & (self.rows["marks"] != 0))

    def note(self, queries: Tensor, counts: Tensor, seen: Tensor | None) -> None:
        """Scaled queries [rows, heads, group, tokens, width]; and if known, which new tokens saw themselves."""
        _, heads, group, tokens, width = queries.shape
        index, size = self.arange(tokens), self.rows["log_size"]
        positions = self.lengths - counts + index
        wanted = (index < counts) & (self.lengths <= self.rows["limit"])
        if seen is not None:
            self._mark(positions, torch.where(seen, SEEN, HIDDEN), wanted)
        ordinal = positions // LOG_SPACING
        chosen = queries.take_along_dim((ordinal % group)[:, :, None, :, None], 2)[:, :, 0].bfloat16()
        addresses = self.rows["log"] + (self.arange(heads)[:, None] * size + ordinal % size.clamp_min(1)) * 2 * width
        wanted &= (positions % LOG_SPACING == 0) & (positions >= self.lengths - LOG_SPACING * size)
        store(self.tables, addresses, chosen if seen is None else chosen.where(seen[..., None], 0), wanted)
