"""A preallocated layer: bounds on its table and its memory, so that a launch is the same at every step."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from turboquant_hf.format.bases import plain_basis
from turboquant_hf.format.layout import KEYS, PAGE, VALUES, pages_for
from turboquant_hf.kernels.backend import Backend, backend_for
from turboquant_hf.kernels.tables import ENDLESS, PAGE_WORDS, ROW_WORDS, SPLIT_WORDS, Extent, Geometry, Tables
from turboquant_hf.policy import allotting, pinning, refitting, schedule
from turboquant_hf.recipe import Recipe
from turboquant_hf.storage.pool import PagePool, Reserve, bookkeeping, rows_for
from turboquant_hf.storage.rows import Row, memory_of, table_of
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.tails import Form, TailShape


def listable_stretches(pages: int) -> int:
    """That a fixed table has room for. Rows that version 0.1.0 saved may have more than the planner allows."""
    return min(refitting.most_stretches(pages) + 16, pages)


class Sizes(NamedTuple):
    geometry: Geometry
    forms: tuple[Form, ...]
    settings: Settings
    max_length: int
    rows: int

    @property
    def recipe(self) -> Recipe:
        return self.settings.recipe

    @property
    def refined(self) -> int:
        """A saved row may bring the most that its recipe allows."""
        return self.settings.refined(self.geometry, ENDLESS)

    def _largest_tail(self) -> TailShape:
        """That a step can meet."""
        waiting = schedule.packing_length(self.recipe, max(form.width for form in self.forms), 0)
        capacities = (min(waiting if form.packs else self.max_length, self.max_length) for form in self.forms)
        spare = schedule.STEP_TOKENS + PAGE
        room = tuple(x + spare for x in capacities)
        return TailShape(self.forms, room, pinning.MOST_PINS, schedule.FIT_QUERIES, self.refined)

    def _reserve(self, backend: Backend) -> int:
        """In rows of the pool: every page, a segment and a tail. Until the first fit, the tail borrows the pages' room.

        Further segments get slabs of their own, unless the back end could not reach those.
        """
        held = min(self.max_length, self.geometry.sliding_window + PAGE)
        pages = -(-max(held - self.recipe.window - PAGE + 1, 0) // PAGE)
        page = segment = 0
        for side, (heads, _, _, layout) in enumerate(self.geometry.sides):
            if not layout:
                continue
            means = rows_for((heads, layout.padded), torch.bfloat16)
            page += layout.page_rows(heads) + means * layout.method.is_adaptive
            segment += means
            if layout.method.is_allotted:
                bits = self.recipe.mean_bits + self.settings.extra_key_bits * (side == KEYS)
                page += math.ceil((bits + allotting.REACH * (not backend.FOLLOWS_ADDRESSES)) * heads * len(layout.bits))
            if layout.method.is_allotted or layout.method.is_adaptive or not backend.FOLLOWS_ADDRESSES:
                basis = plain_basis(layout, self.geometry.seed, torch.device("cpu"))
                segment += sum(rows_for((heads, *part.shape[1:]), part.dtype) for part in basis)
        if not backend.FOLLOWS_ADDRESSES:
            tail = rows_for(*self._largest_tail().spec)
            return self.rows * (2 * pages * page + listable_stretches(pages + 1) * segment + 4 * tail)
        capacities = (min(self.recipe.window + PAGE, held) if form.packs else held for form in self.forms)
        shape = TailShape(self.forms, tuple(capacities), self.recipe.pinned, schedule.PIN_QUERIES, self.refined)
        tail = rows_for(*shape.spec)
        return self.rows * (pages * page + segment * bool(pages) + tail)

    def allocate(self, pool: PagePool) -> Tables:
        """Give the pool its reserve, and make the fixed tables."""
        backend = backend_for(pool.device, self.geometry.sides)
        reserves = self.settings.reserves or not backend.FOLLOWS_ADDRESSES
        pool.reserve = Reserve(self._reserve(backend) if reserves else 1, pool.device)
        if backend.FOLLOWS_ADDRESSES:
            pool.commons = self.settings.commons
            pool.commons.reserves[pool.reserve] = None
        backend.prepare(self.geometry, pool.device)
        torch._dynamo.mark_static_address(pool.reserve.words)
        return self._tables(backend, pool.device)

    def _tables(self, backend: Backend, device: torch.device) -> Tables:
        """Empty, and marked so that Inductor captures them in a CUDA graph where they are."""
        pages, tail = pages_for(self.max_length) if self.geometry.layouts else 0, self._largest_tail()
        even = -(-self.rows * pages // backend.split_pages(device, self.rows * pages * self.forms[KEYS].heads))
        splits = min(even + self.rows * listable_stretches(pages), self.rows * pages)
        key_slots, value_slots = (tail.refined + tail.slots(side) for side in (KEYS, VALUES))
        extent = Extent(self.rows, splits, pages, key_slots, value_slots, tail.refined)
        words = self.rows * (ROW_WORDS + pages * PAGE_WORDS) + splits * SPLIT_WORDS
        table = torch.zeros(words, dtype=torch.int64, device=device)
        lengths = table.new_zeros(self.rows, max(form.heads for form in self.forms))
        for tensor in (table, lengths):
            torch._dynamo.mark_static_address(tensor)
        return Tables(table, lengths, self.geometry, extent, [], True)


def new_table(
    fixed: Tables, rows: Sequence[Row], counts: Tensor, backend: Backend, split_pages: int, max_length: int
) -> np.ndarray:
    """What to `publish`. Splits get longer than the back end would like, if they would not fit."""
    geometry, extent, device = fixed.geometry, fixed.extent, fixed.table.device
    spare = extent.splits - sum(len(row.history.stretches) for row in rows)
    if extent.splits < extent.rows * extent.pages:
        split_pages = max(split_pages, -(-sum(row.history.pages for row in rows) // max(spare, 1)))
    table, _ = table_of(rows, geometry, counts, split_pages, max_length, extent)
    # A replay reads what it was recorded with, which must therefore have all that later tables will point at.
    memory = [*memory_of(rows, geometry, device), *([] if backend.FOLLOWS_ADDRESSES else geometry.constants(device))]
    fixed.memory = list({tensor.data_ptr(): tensor for tensor in memory}.values())
    return table


def publish(tables: dict[Tables, np.ndarray]) -> None:
    """Rewrite fixed tables where they are, with one upload for each device."""
    for device in {fixed.table.device for fixed in tables}:
        own = {fixed: words for fixed, words in tables.items() if fixed.table.device == device}
        with bookkeeping(device):
            joined = torch.from_numpy(np.concatenate([*own.values()])).to(device, non_blocking=True)
            targets = [fixed.table[: len(words)] for fixed, words in own.items()]
            torch._foreach_copy_(targets, joined.split([len(target) for target in targets]))
