"""A row's packed tokens. Nothing here ever changes, so rows, beams and copies of a cache share it freely.

Parts are held as blocks of a pool, or as plain tensors on their way to or from one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from turboquant_hf.format import allotted
from turboquant_hf.format.layout import KEYS, PAGE, VALUES, Layout, pages_for
from turboquant_hf.kernels.tables import ENDLESS, ENTRY, Geometry
from turboquant_hf.storage.pool import Block, Slab

# The most pages that live and die together.
RUN_PAGES = 8


def run_pages(geometry: Geometry) -> int:
    """A sliding layer's pages go one at a time."""
    return RUN_PAGES if geometry.sliding_window == ENDLESS else 1


class Frame[T](NamedTuple):
    """One side of a segment. A side that stays exact has nothing."""

    mean: T | None = None  # [heads, padded] bf16, unless each page has its own
    basis: T | None = None  # `Basis.matrix`, unless it is the plain one
    importance: T | None = None  # [heads or 1, padded] float32, with a basis


@dataclass(frozen=True, eq=False)
class Segment[T]:
    """What one fit has measured. A blank one stands for a single token, its mean, however often it is repeated."""

    frames: tuple[Frame[T], ...]
    is_blank: bool = False
    page_rows: tuple[int, ...] = (0, 0)  # for each side, of all heads together, where widths are allotted

    def code_rows(self, side: int) -> int:
        """Those that are not rows of scales."""
        basis = self.frames[side].basis
        return self.page_rows[side] - allotted.METHODS[side].scale_rows(basis.shape[0])  # type: ignore[union-attr]

    @property
    def budget(self) -> int:
        """The bits that it was allotted, as `policy.allotting` counts them."""
        return self.code_rows(KEYS) + self.code_rows(VALUES)

    def page_shape(self, side: int, heads: int, layout: Layout) -> tuple[int, int, int]:
        return (1, self.page_rows[side], PAGE) if layout.method.is_allotted else (heads, layout.rows, PAGE)


@dataclass(frozen=True, eq=False)
class Run[T]:
    """Consecutive pages of one segment. A page that is partly filled is a run of its own."""

    segment: Segment[T]
    pages: int
    codes: tuple[T | None, ...] = (None, None)  # for each side, [pages, *page_shape] int16
    means: tuple[T | None, ...] = (None, None)  # [pages or pairs of them, heads, padded] bf16

    def index(self, part: Any, page: Any) -> Any:
        """Where a page's share of one of its parts is, on that part's first axis."""
        return page // -(-self.pages // part.shape[0])

    def with_parts[U](self, change: Callable[[list[T]], Sequence[U]], segment: Segment[U], pages: int) -> "Run[U]":
        """`change` is given all its parts at once, so that they can share a slab."""
        held = [part for part in (*self.codes, *self.means) if part is not None]
        changed = iter(change(held) if held else ())
        codes, means = (
            tuple(None if part is None else next(changed) for part in pair) for pair in (self.codes, self.means)
        )
        return Run(segment, pages, codes, means)

    @cached_property
    def entries(self: "Run[Block]") -> bytes:
        """[pages, 2] of ENTRY, in an object that stays off the C heap. Codes that are not stored have the address 0."""
        entries = np.zeros((self.pages, 2), ENTRY)
        for side, frame in enumerate(self.segment.frames):
            for name, block in (("codes", self.codes[side]), ("mean", self.means[side])):
                if block:
                    places = self.index(block, np.arange(self.pages))
                    entries[name][:, side] = block.address + places * (block.nbytes // block.shape[0])
            if frame.mean:
                entries["mean"][:, side] = frame.mean.address
        return entries.tobytes()


@dataclass(frozen=True, eq=False)
class History[T]:
    """The tokens from position `first * PAGE` up to `end`."""

    runs: tuple[Run[T], ...] = ()
    first: int = 0
    end: int = 0

    @property
    def pages(self) -> int:
        return pages_for(self.end) - self.first

    @cached_property
    def stretches(self) -> list[tuple[Segment[T], int]]:
        """Segments in order, each with its count of pages."""
        return [(segment, sum(run.pages for run in runs)) for segment, runs in groupby(self.runs, lambda x: x.segment)]

    @property
    def segment(self) -> Segment[T] | None:
        """The last that was fitted."""
        return next((segment for segment, _ in reversed(self.stretches) if not segment.is_blank), None)

    @cached_property
    def entries(self: "History[Block]") -> np.ndarray:
        return np.frombuffer(b"".join(run.entries for run in self.runs), ENTRY).reshape(-1, 2)

    @cached_property
    def slabs(self: "History[Block]") -> set[Slab]:
        frames = (block for segment, _ in self.stretches for frame in segment.frames for block in frame)
        return {block.slab for block in (*frames, *(run.codes[0] or run.codes[1] for run in self.runs)) if block}

    def placed(self) -> Iterator[tuple[int, Run[T]]]:
        """Each run, after the number of its first page."""
        page = self.first
        for run in self.runs:
            yield page, run
            page += run.pages

    def since(self, position: int) -> "History[T]":
        """Without the runs that lie wholly before it. The last always stays."""
        first, runs, position = self.first, self.runs, min(position, self.end - 1)
        for index, run in enumerate(runs):
            if (first + run.pages) * PAGE > position:
                return replace(self, runs=runs[index:], first=first) if index else self
            first += run.pages
        return self


def mapped[T, U](histories: Sequence[History[T]], change: Callable[[list[T]], Sequence[U]]) -> list[History[U]]:
    """The same histories with their parts changed, each once, so that what was shared stays shared."""
    done: dict[int, Any] = {}

    def once(item: Any, make: Callable[[], Any]) -> Any:
        if item is not None and id(item) not in done:
            done[id(item)] = make()
        return done.get(id(item))

    def frame(old: Frame[T]) -> Frame[U]:
        return Frame(*(once(part, lambda part=part: change([part])[0]) for part in old))  # type: ignore[misc]

    def run(old: Run[T]) -> Run[U]:
        own = old.segment
        segment = once(own, lambda: Segment(tuple(map(frame, own.frames)), own.is_blank, own.page_rows))
        return once(old, lambda: old.with_parts(change, segment, old.pages))

    return [History(tuple(map(run, history.runs)), history.first, history.end) for history in histories]
