"""One layer's rows: their lengths, and the tables that kernels find them by.

A step appends and attends on the device, and the host only counts its tokens. Whatever else happens to a row happens
between steps, and ends in `changed()`.
"""

import copy
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Self
from weakref import WeakSet

import torch
from torch import Tensor

from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.format.notes import UNSEEN
from turboquant_hf.format.refined import GRID_ROWS
from turboquant_hf.kernels.backend import backend_for
from turboquant_hf.kernels.tables import ENDLESS, Geometry, Tables
from turboquant_hf.policy import schedule
from turboquant_hf.storage import cropping, reserving
from turboquant_hf.storage.contents import Contents, contents_of, rows_of
from turboquant_hf.storage.history import mapped
from turboquant_hf.storage.pool import PagePool, bookkeeping, write
from turboquant_hf.storage.rows import Row, memory_of, slabs_of, table_of
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.tails import Form, Tail, Tails, TailShape

_CPU = torch.device("cpu")


class Sequences:
    def __init__(self, settings: Settings, geometry: Geometry, device: torch.device) -> None:
        self.settings, self.pool = settings, PagePool(device)
        self.rows: list[Row] = []
        self.length = 0  # of the longest row
        self._behind: list[int] = []  # how much shorter each row is
        self._limit = self._due = 0  # the `length` that there is room for, and that at which upkeep is due
        self.revision = 0  # counts the changes of rows that their length does not show
        self.fixed: Tables | None = None
        self._tables: Tables | None = None
        self._lengths: Tensor | None = None
        with bookkeeping(device):
            self._counts = torch.zeros(2, dtype=torch.int64, device=device)  # see `tables.ROW`
        self._published: WeakSet[Tables] = WeakSet()
        self._use(geometry)

    @classmethod
    def like(cls, settings: Settings, keys: Tensor, values: Tensor) -> Self:
        """With an empty row for each of these tokens'."""
        geometry = settings.geometry([(x.shape[1], x.shape[3], x.dtype) for x in (keys, values)])
        layer = cls(settings, geometry, keys.device)
        layer.join(len(keys))
        return layer

    def _use(self, geometry: Geometry) -> None:
        self.geometry, self.backend = geometry, backend_for(self.device, geometry.sides)
        self.device_type = self.device.type
        self._counts = self._counts.to(self.device, non_blocking=self.device != _CPU)
        self.forms = tuple(Form(*side[:3], bool(side.layout)) for side in geometry.sides)

    @property
    def device(self) -> torch.device:
        return self.pool.device

    @property
    def lengths(self) -> list[int]:
        return [self.length - behind for behind in self._behind]

    @property
    def is_packed(self) -> bool:
        return any(row.history.runs for row in self.rows)

    @property
    def oldest(self) -> int:
        """The first position that every row still holds."""
        return max(self.settings.oldest, *(row.oldest for row in self.rows))

    @property
    def skipped_share(self) -> float:
        """Of the pages that fused attention has met since the layer was empty. It waits for the device."""
        met, skipped = self._counts.tolist()
        return skipped / max(met, 1)

    # What kernels are given

    @property
    def device_lengths(self) -> Tensor:
        if self._lengths is None:
            with bookkeeping(self.device):
                self._lengths = self._host_lengths().to(self.device, non_blocking=True)
        return self._lengths

    def _host_lengths(self) -> Tensor:
        heads = max(form.heads for form in self.forms)
        return torch.tensor([[length] * heads for length in self.lengths], device="cpu")

    def _split_pages(self, rows: Sequence[Row], tokens: int = 1) -> int:
        head_pages = self.forms[KEYS].heads * sum(row.history.pages for row in rows)
        return self.backend.split_pages(self.device, head_pages, tokens)

    def tables_for(self, rows: Sequence[Row], lengths: Tensor, tokens: int = 1) -> Tables:
        with bookkeeping(self.device):
            table, extent = table_of(rows, self.geometry, self._counts, self._split_pages(rows, tokens), ENDLESS)
            memory = memory_of(rows, self.geometry, self.device)
            words = torch.from_numpy(table).to(self.device, non_blocking=True)
            return Tables(words, lengths, self.geometry, extent, memory, False, [*rows, self._counts])

    def call_tables(self, tokens: int) -> Tables:
        """Of just the size needed. They go on showing these rows, whatever happens to the layer later."""
        self._published.add(tables := self.tables_for(self.rows, self.device_lengths, tokens))
        return tables

    @property
    def tables(self) -> Tables:
        """Those for steps."""
        if self._tables is None:
            self._tables = self.call_tables(1)
        return self._tables

    def may_overwrite_tails(self) -> bool:
        """Unless some call still attends through earlier tables."""
        self._tables = None
        return not self._published

    def changed(self, lengths: Sequence[int] | None = None) -> None:
        """Follow a change of `rows`, or of their lengths."""
        if lengths is not None and list(lengths) != self.lengths:
            self._set_lengths(lengths)
        self.all_changed([self])

    @staticmethod
    def all_changed(layers: Sequence["Sequences"]) -> None:
        tables = {}
        for layer in layers:
            layer._tables = None
            layer._schedule()
            if layer.fixed:
                limits = (layer._split_pages(layer.rows), layer.settings.max_length or 0)
                table = reserving.new_table(layer.fixed, layer.rows, layer._counts, layer.backend, *limits)
                tables[layer.fixed] = table
        reserving.publish(tables)

    def _set_lengths(self, lengths: Sequence[int]) -> None:
        self.count(lengths)
        if self._lengths is not None and len(self._lengths) == len(lengths):
            if any(self._behind):
                self._lengths.copy_(self._host_lengths(), non_blocking=True)
            else:
                self._lengths.fill_(self.length)
        else:
            self._lengths = None

    def count(self, lengths: Sequence[int]) -> None:
        """Record lengths that the device has reached."""
        self.length = max(lengths, default=0)
        self._behind = [self.length - length for length in lengths]

    # When upkeep is due

    def packing_length(self, row: Row) -> int:
        return self.settings.packing_length(self.geometry, row.history.end)

    def _eviction_length(self, row: Row, length: int) -> int:
        """When a page, or as many exact tokens as a window has slack, will have left the sliding window."""
        settings, (_, shape, starts), history = self.settings, row.tail, row.history
        firsts = [(history.first + history.runs[0].pages) * PAGE] if len(history.runs) > 1 else []
        spare = schedule.slack(settings.sliding_window, bool(self.fixed)) + 1
        firsts += [start + spare for form, start in zip(shape.forms, starts, strict=True) if not form.packs]
        first = min(firsts, default=ENDLESS)
        if settings.horizon is not None:
            return length if settings.needed_from(length) >= first else ENDLESS
        return first + settings.sliding_window - 1

    def _schedule(self) -> None:
        own = list(zip(self.rows, self._behind, strict=True))
        self._limit = min((row.tail.limit + behind for row, behind in own), default=0)
        dues = (min(self.packing_length(row), self._eviction_length(row, self.length - x)) + x for row, x in own)
        self._due = min(dues, default=ENDLESS)

    def needs_upkeep(self, tokens: int) -> bool:
        """Before so many more tokens in each row."""
        return self.length >= self._due or self.length + tokens > self._limit

    @property
    def due(self) -> int:
        """The length at which a step of one token next needs upkeep."""
        return min(self._due, self._limit)

    # Tokens

    def append(self, keys: Tensor, values: Tensor, counts: Sequence[int] | None = None) -> Tensor | None:
        """Add tokens, for which upkeep has made room. With each row's count they are ragged, which gives `starts`."""
        starts, tokens = None, keys.shape[2] if counts is None else max(counts)
        if counts is not None:
            if not self.geometry.is_even:
                raise ValueError("a ragged batch needs a recipe that packs both keys and values, or neither")
            starts = torch.tensor([*accumulate(counts, initial=0)], device="cpu").to(self.device, non_blocking=True)
        if torch.is_grad_enabled():
            keys, values = keys.detach(), values.detach()
        if tokens > schedule.STEP_TOKENS:
            self._append_prompts(keys, values, counts)
        elif tokens:
            self.backend.append(self.fixed or self.tables, keys, values, starts)
            if counts is None:
                self.length += tokens
            else:
                self.count([length + count for length, count in zip(self.lengths, counts, strict=True)])
        if counts is not None:
            self._schedule()
        return starts

    def _append_prompts(self, keys: Tensor, values: Tensor, counts: Sequence[int] | None) -> None:
        lengths, pair = [], [x.split(1) if counts is None else x.split([*counts], 2) for x in (keys, values)]
        with bookkeeping(self.device):
            for row, length, *new in zip(self.rows, self.lengths, *pair, strict=True):
                lengths.append(stop := length + new[KEYS].shape[2])
                tail = Tails.of([row.tail], stop)
                for side in (KEYS, VALUES):
                    tail.recent(side, length, stop).copy_(new[side])
                if tail.shape.marks:
                    tail.marks(length, stop).fill_(UNSEEN)
            self._set_lengths(lengths)

    def check_crop(self, lengths: Sequence[int]) -> None:
        for row, length in zip(self.rows, lengths, strict=True):
            if length and self.settings.visible_from(length) < (oldest := max(row.oldest, self.settings.oldest)):
                raise ValueError(
                    f"cannot crop to {length} tokens: the sliding window has dropped those before {oldest}; "
                    "call activate_past_recording() before feeding tokens that may be taken back"
                )

    def crop(self, lengths: Sequence[int]) -> None:
        """Forget each row's tokens from its new length on."""
        self.check_crop(lengths)
        if (before := self.lengths) != list(lengths):
            self.revision += 1
            with bookkeeping(self.device):
                rows = [self._cropped(*each) for each in zip(self.rows, lengths, before, strict=True)]
                for row, length, old_length in zip(rows, lengths, before, strict=True):
                    cropping.forget_queries(row.tail, length, old_length)
                self._set_lengths(lengths)
            if any(new is not old for new, old in zip(rows, self.rows, strict=True)):
                self.rows = rows
                self.changed()
            else:
                self._schedule()

    def set_horizon(self, length: int | None) -> None:
        self.settings.horizon = length
        if self.settings.sliding_window < ENDLESS:
            self._schedule()

    def clear(self) -> None:
        """Empty every row."""
        with bookkeeping(self.device):
            self.rows, self.settings.horizon = [self._empty_row() for _ in self.rows], self.settings.horizon and 0
            self.settings.oldest, self.settings.most_budget, self.revision = 0, ENDLESS, self.revision + 1
            self._set_lengths([0] * len(self.rows))
            self._counts.zero_()
            self.changed()

    def _cropped(self, row: Row, length: int, old_length: int) -> Row:
        if not length:
            return self._empty_row()
        return cropping.into_pages(row, self.pool, length, old_length) if length < row.history.end else row

    # Rows

    def _empty_row(self) -> Row:
        shape = TailShape(self.forms)
        return Row(Tail(self.pool.tail(shape.spec), shape, (0, 0)))

    def join(self, count: int) -> None:
        """Add so many empty rows."""
        with bookkeeping(self.device):
            self._replace_rows([*self.rows, *(self._empty_row() for _ in range(count))], self.lengths + [0] * count)

    def _forked(self, rows: Sequence[Row]) -> list[Row]:
        """Rows with the same pages, and tails of their own."""
        blocks = [self.pool.tail(row.tail.shape.spec, is_brief=True) for row in rows]
        write(blocks, [row.tail.block.tensor for row in rows])
        return [row._replace(tail=row.tail._replace(block=block)) for row, block in zip(rows, blocks, strict=True)]

    def share(self, other: "Sequences") -> None:
        """Hold the same tokens as a growing layer of this geometry, in the same pages."""
        self.pool, other.pool.is_shared = other.pool, True
        with bookkeeping(self.device):
            self._replace_rows(self._forked(other.rows), other.lengths)

    def select(self, indices: Sequence[int]) -> None:
        """Keep, repeat or reorder rows."""
        rows, lengths, firsts = [self.rows[i] for i in indices], self.lengths, dict[int, int]()
        repeats = [place for place, index in enumerate(indices) if firsts.setdefault(index, place) != place]
        with bookkeeping(self.device):
            for place, row in zip(repeats, self._forked([rows[place] for place in repeats]), strict=True):
                rows[place] = row
            self._replace_rows(rows, [lengths[index] for index in indices])

    def _replace_rows(self, rows: list[Row], lengths: list[int]) -> None:
        self.revision += 1
        if self.fixed and len(rows) != len(self.rows):
            return self.fill(contents_of(rows, lengths, self.device), self.device)
        self.rows = rows
        self.changed(lengths)

    # Whole layers

    def learn(self, has_queries: bool = False, is_blind: bool = False) -> None:
        """What attention has shown. Until a row is packed or the tables are fixed, the layouts depend on it."""
        self.settings.has_queries |= has_queries
        self.settings.is_blind |= is_blind
        if not self.fixed and not self.is_packed:
            self._use(self.settings.geometry(self.forms))
            self._tables = None

    def fix(self, rows: int, pool: PagePool) -> Tables | None:
        """Fixed tables for so many rows, and a reserve in `pool`, if the layer has a `max_length`."""
        if not self.settings.max_length or not rows:
            return None
        return reserving.Sizes(self.geometry, self.forms, self.settings, self.settings.max_length, rows).allocate(pool)

    def adopt_fixed(self, fixed: Tables | None) -> None:
        if fixed:
            self._lengths = fixed.lengths.copy_(self._host_lengths(), non_blocking=True)
        if self.fixed:
            self.fixed.table.zero_()  # no row has room, so a graph that is replayed all the same gives NaN
            self.fixed.memory = []
        self.fixed = fixed
        self.changed()

    def contents(self, device: torch.device = _CPU, borrows: bool = False) -> list[Contents]:
        with bookkeeping(self.device):
            return contents_of(self.rows, self.lengths, device, borrows)

    def fill(self, contents: Sequence[Contents], device: torch.device) -> None:
        """Hold these rows in place of its own, in a new pool."""

        def shape_for(row: Contents) -> TailShape:
            recipe, state = self.settings.recipe, (bool(row.history.runs), bool(self.fixed))
            sides = zip(row.starts, self.forms, strict=True)
            capacities = (schedule.capacity(recipe, row.length - start, form.packs, *state) for start, form in sides)
            pins, refined = row.parts.pins.shape[1], row.parts.refined[:, GRID_ROWS:].shape[1]
            return TailShape(self.forms, tuple(capacities), pins - refined, row.parts.log.shape[1], refined)

        with bookkeeping(device):
            fixed = self.fix(len(contents), pool := PagePool(device))
            self.rows, self.pool, self._lengths = rows_of(contents, pool, shape_for), pool, None
            self._use(self.geometry)
            self.count([row.length for row in contents])
            self.adopt_fixed(fixed)

    def move(self, device: torch.device, is_offloading: bool = False) -> None:
        """An offloaded layer moves twice a step, so its slabs move as they are."""
        if not is_offloading or self.fixed or self.pool.is_shared:
            return self.fill(self.contents(device), device)
        slabs = list(slabs_of(self.rows))
        with bookkeeping(device):
            moved = [slab.words.to(device, non_blocking=device.type == "cuda") for slab in slabs]
        for slab, words in zip(slabs, moved, strict=True):
            slab.memory = words
        histories = mapped([row.history for row in self.rows], list)  # which forgets their addresses
        self.rows = [row._replace(history=history) for row, history in zip(self.rows, histories, strict=True)]
        self.pool.device, self._lengths = device, None
        with bookkeeping(device):
            self._use(self.geometry)
        self.changed()

    def tensors(self) -> list[Tensor]:
        """All that is held."""
        tables = [each.table for each in (self._tables, self.fixed) if each]
        others = [self._lengths, self._counts, self.pool.reserve.words if self.pool.reserve else None]
        return [*memory_of(self.rows, self.geometry, self.device), *tables, *(x for x in others if x is not None)]

    @property
    def reserved_nbytes(self) -> int:
        """The part of that which waits for tokens to come."""
        if not (self.pool.reserve and self.fixed):
            return 0
        return self.pool.reserve.free_bytes + self.fixed.table.nbytes + self.fixed.lengths.nbytes

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        twin = type(self)(copy.deepcopy(self.settings, memo), self.geometry, self.device)
        if self.settings.max_length:
            twin.fill(self.contents(self.device), self.device)
        else:
            twin.share(self)
        return twin

    def __getstate__(self) -> tuple[Any, ...]:
        return self.settings, self.geometry.text, self.device, self.contents(self.device)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        settings, geometry, device, contents = state
        # `torch.load` may have mapped the tensors to another device.
        device = contents[0].parts.keys.device if contents else device
        Sequences.__init__(self, settings, Geometry.parse(geometry), device)
        self.fill(contents, device)
