"""What kernels are given: the packed pages and exact tokens of one layer's keys, or of its values.

Both classes are snapshots. Storage replaces them when it packs, and otherwise writes only past
their end, so addresses derived from one stay valid for as long as it lives.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from turboquant_hf.layout import PAGE, Layout

T = TypeVar("T")


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def broadcast_strides(tensor: Tensor, unit: int = 1) -> tuple[int, int, int]:
    """Of the first three axes, times `unit`, and 0 where an axis has size 1."""
    (a, b, c, *_), (i, j, k, *_) = tensor.shape, tensor.stride()
    return i * unit * (a > 1), j * unit * (b > 1), k * unit * (c > 1)


class Split(NamedTuple):
    """Consecutive pages of one segment: the unit of work of a thread or a GPU program."""

    page: int
    pages: int
    segment: int


class Encoder(NamedTuple):
    """The way into a segment's coordinates, in float32. Leading axes are [batch or 1, heads or 1]."""

    matrix: Tensor  # [..., padded, padded]
    importance: Tensor  # [..., padded]: how much the scale cares about each coordinate
    projection: Tensor | None  # [..., padded, padded]: residual @ projection is what QJL takes signs of


@dataclass(frozen=True, eq=False)
class Snapshot:
    @cached_property
    def derived(self) -> dict[Any, Any]:
        return {}

    def memo(self, key: Any, build: Callable[[], T]) -> T:
        """Launch data that is worth keeping from one decode step to the next."""
        if key not in self.derived:
            self.derived[key] = build()
        return self.derived[key]

    def __getstate__(self) -> dict[str, Any]:
        # Derived data holds addresses, which a copy must not inherit.
        return {field.name: getattr(self, field.name) for field in fields(self)}


@dataclass(frozen=True, eq=False)
class Pages(Snapshot):
    """Packed tokens from position `first * PAGE` up to `end`.

    Pages are numbered from position 0. A segment is a run of pages in which each row has one basis.
    Rows are refitted at different times and beams share their past, so bases are pooled, and a row
    only chooses from the pool. Every tensor is contiguous.
    """

    layout: Layout
    slabs: tuple[Tensor, ...]  # each [pages, batch, heads, rows, PAGE] int16; growing adds one
    first: int
    end: int
    starts: tuple[int, ...]  # each segment's first page
    means: Tensor  # [batch, heads, pages if fitted else segments, padded] bf16
    choices: Tensor  # [batch, segments] int32: indices into the next two
    bases: Tensor  # [pool, heads or 1, columns, padded] bf16
    importance: Tensor  # [pool, heads or 1, padded] float32

    @property
    def count(self) -> int:
        """Pages in use."""
        return pages_for(self.end) - self.first

    @cached_property
    def slab_starts(self) -> list[int]:
        """Each slab's first page, then the first page that has no room yet."""
        return list(accumulate((len(slab) for slab in self.slabs), initial=self.first))

    @property
    def table(self) -> Tensor:
        """[pages] int64: where each page starts in memory."""

        def build() -> Tensor:
            addresses: list[int] = []
            for slab in self.slabs:
                start = slab.data_ptr()
                addresses += range(start, start + slab.nbytes, slab.nbytes // len(slab))
            return torch.tensor(addresses).to(self.means.device, non_blocking=True)

        return self.memo("table", build)

    def splits(self, most: int, start: int = 0) -> list[Split]:
        """The pages in use from page `start` on, cut evenly into runs of at most `most`."""
        splits = []
        for segment, (page, stop) in enumerate(zip(self.starts, (*self.starts[1:], pages_for(self.end)), strict=True)):
            page = max(page, self.first, start)
            for remaining in range(-(-(stop - page) // most), 0, -1):
                splits.append(Split(page, (stop - page) // remaining, segment))
                page += splits[-1].pages
        return splits

    def stretches(self, page: int, stop: int) -> Iterator[tuple[int, Tensor]]:
        """Views of the slabs that hold pages [page, stop), each with the number of its first page."""
        while page < stop:
            index = bisect_right(self.slab_starts, page) - 1
            start = self.slab_starts[index]
            words = self.slabs[index][page - start : stop - start]
            yield page, words
            page += len(words)

    def words(self, split: Split, heads: slice = slice(None)) -> Tensor:
        """A split's pages as one tensor, which is a copy if they lie in several slabs."""
        parts = [words[:, :, heads] for _, words in self.stretches(split.page, split.page + split.pages)]
        return parts[0] if len(parts) == 1 else torch.cat(parts)

    def page_means(self, split: Split) -> Tensor:
        """[batch, heads, pages, padded]."""
        if self.layout.method == "fitted":
            return self.means.narrow(2, split.page - self.first, split.pages)
        return self.means[:, :, split.segment, None].expand(-1, -1, split.pages, -1)

    def mean_strides(self, unit: int = 1) -> tuple[int, int, int]:
        """From one head's mean to the next, one segment's and one page's, times `unit`."""
        step, fitted = self.layout.padded * unit, self.layout.method == "fitted"
        return self.means.shape[2] * step, 0 if fitted else step, step if fitted else 0

    def chosen(self, pool: Tensor, segment: int, heads: slice = slice(None)) -> Tensor:
        """A segment's `bases` or `importance`, as [batch or 1, heads or 1, ...]."""
        pool = pool[:, heads] if pool.shape[1] > 1 else pool
        return pool if len(pool) == 1 else pool[self.choices[:, segment]]

    def basis(self, segment: int, heads: slice = slice(None)) -> Tensor:
        """[batch or 1, heads or 1, columns, width]."""
        return self.chosen(self.bases, segment, heads)[..., : self.layout.width]


@dataclass(frozen=True, eq=False)
class Tokens(Snapshot):
    """All of a layer's keys, or all of its values.

    `exact` holds the pinned tokens, then the window: the tokens from position `start` on, as many
    as the caller's `length` says. A pinned token stands in for its packed copy.
    """

    exact: Tensor  # [batch, heads, pins + capacity, width], in the model's dtype
    pins: Tensor  # [batch, heads, pins] int32: the pinned tokens' positions, or -1
    start: int
    pages: Pages | None = None

    def slot(self, position: int) -> int:
        """Where in `exact` a position of the window is."""
        return self.pins.shape[2] + position - self.start

    def window(self, start: int, stop: int) -> Tensor:
        return self.exact.narrow(2, self.slot(start), stop - start)


class Span(NamedTuple):
    """The positions that an attention call sees. Column 0 of its mask is position `offset`."""

    offset: int
    length: int
