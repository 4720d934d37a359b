"""All that a kernel is told of a layer: one table of int64, and each row's length.

The table has a `ROW` for each sequence, then the `SPLIT`s, then a pair of `ENTRY`s for each page, for its keys and its
values. Storage rewrites it between steps. A step only reads it, so a launch can be replayed.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from turboquant_hf.format.bases import plain_basis
from turboquant_hf.format.constants import constant
from turboquant_hf.format.layout import PAGE, Layout
from turboquant_hf.format.methods import METHODS


def record(*fields: Any) -> np.dtype:
    """A field that is only named is an int64."""
    return np.dtype([(each, np.int64) if isinstance(each, str) else each for each in fields])


# One side's tokens outside its pages: refined pins, exact pins, then recent ones. A pin stands in for its packed copy.
WINDOW = record(
    "tokens",  # address of [heads, slots, width] in the model's dtype, less a slot for each refined pin, which has none
    "slots",
    "pinned",  # pins, of both kinds
    "start",  # the position in the slot after those
)
ROW = record(
    "end",  # of the packed tokens. Only the last page can be partly filled.
    "limit",  # the length that there is room for. A row that passes it gives NaN.
    "first_split",
    "splits",
    "pins",  # address of [heads, pinned] int32: positions, or -1
    "refined",  # how many of those are
    "refined_words",  # their address
    "marks",  # address of an int16 for each position from `end` on, or 0
    "log",  # address of [heads, log_size, key width] bf16
    "log_size",
    "counts",  # address of two int64 that kernels add to: the pages that they have met, and those they skipped
    ("windows", WINDOW, 2),
)
# How one side of a split decodes. Strides are from head to head in bytes, and 0 for what heads share.
FRAME = record(
    "basis",  # address of `Basis.matrix`
    "basis_stride",
    "codes_stride",  # 0 too where widths are allotted: the plan in the basis says where each head is
)
# Consecutive pages of one row, with one basis a side and one mean of values: the work of a thread or a GPU program.
SPLIT = record(
    "row",
    "page",
    "pages",  # 0 in a split that is not in use
    "entries",  # where in the table its first page's are
    ("frames", FRAME, 2),
)
ENTRY = record(
    "codes",  # address of [heads, rows, PAGE] int16
    "mean",  # address of [heads, padded] bf16
)
ROW_WORDS, SPLIT_WORDS, PAGE_WORDS = ROW.itemsize // 8, SPLIT.itemsize // 8, 2 * ENTRY.itemsize // 8
# In place of a sliding window, for a layer that has none.
ENDLESS = 2**30


class Side(NamedTuple):
    """A layer's keys, or its values."""

    heads: int
    width: int
    dtype: torch.dtype
    layout: Layout | None  # None if they stay exact


@dataclass(frozen=True, eq=False)
class Geometry:
    """What kernels are compiled for. `of` gives equal ones as one object, so that looking one up costs nothing."""

    sides: tuple[Side, ...]
    sliding_window: int
    seed: int
    skip: float  # `Recipe.skip`
    text: str  # the same, as a compiled graph can hold it

    @classmethod
    def of(cls, sides: Sequence[Side], sliding_window: int, seed: int, skip: float) -> "Geometry":
        plain = [
            (heads, width, str(dtype), layout and (layout.bits, layout.method.name, layout.sketch))
            for heads, width, dtype, layout in sides
        ]
        return cls.parse(json.dumps([plain, sliding_window, seed, skip]))

    @staticmethod
    @cache
    def parse(text: str) -> "Geometry":
        def side(heads: int, width: int, dtype: str, packing: Any) -> Side:
            layout = packing and Layout(width, tuple(packing[0]), METHODS[packing[1]], packing[2])
            return Side(heads, width, getattr(torch, dtype.removeprefix("torch.")), layout)

        sides, sliding_window, seed, skip = json.loads(text)
        return Geometry(tuple(side(*each) for each in sides), sliding_window, seed, skip, text)

    @cached_property
    def layouts(self) -> list[Layout]:
        return [side.layout for side in self.sides if side.layout]

    @cached_property
    def is_even(self) -> bool:
        """Whether both sides are packed, or neither."""
        return len(self.layouts) != 1

    @cached_property
    def is_allotted(self) -> bool:
        """Both sides are, or neither."""
        return any(layout.method.is_allotted for layout in self.layouts)

    @cached_property
    def is_adaptive(self) -> bool:
        return any(layout.method.is_adaptive for layout in self.layouts)

    @cached_property
    def width(self) -> int:
        return max(side.width for side in self.sides)

    def constants(self, device: torch.device) -> list[Tensor]:
        """What a table may point at besides its layer's own memory."""
        bases = [plain_basis(layout, self.seed, device).matrix for layout in self.layouts]
        return [*bases, *(blank_page(layout, device) for layout in self.layouts)]


@constant
def blank_page(layout: Layout, device: torch.device) -> Tensor:
    """Its scales are zero, so each of its tokens decodes to the mean."""
    with torch.inference_mode(False):
        return torch.zeros(layout.rows + layout.method.is_allotted, PAGE, dtype=torch.int16, device=device)


class Extent(NamedTuple):
    """The sizes of a table, and so of launches. In a preallocated layer they are upper bounds, and never change."""

    rows: int
    splits: int
    pages: int  # of the row with most
    key_slots: int  # likewise
    value_slots: int
    refined: int


@dataclass(eq=False)
class Tables:
    table: Tensor
    lengths: Tensor  # [rows, heads] int64: a copy for each head, so that whoever appends can advance its own
    geometry: Geometry
    extent: Extent
    memory: list[Tensor]  # everything that the table points at
    is_fixed: bool  # launches may be replayed, so nothing may be read back to the host
    owners: Any = field(default=None, repr=False)  # what keeps that memory from being reused
    plans: dict[Any, Any] = field(default_factory=dict, repr=False)  # a back end's, for launches that recur

    def with_lengths(self, lengths: Tensor) -> Self:
        return type(self)(self.table, lengths, self.geometry, self.extent, self.memory, self.is_fixed, self)


class Queries(NamedTuple):
    """One attention call.

    In a lockstep batch, `vectors` is [rows, query heads, queries, n], and only the mask makes it causal. In a ragged
    one it is [1, query heads, all new tokens, n], `starts` says which are whose, and attention is causal.
    """

    vectors: Tensor  # queries, or for `weighted_sum` their weights
    tokens: int  # the most that a row has just appended
    origin: int  # the position of a mask's, or the weights', first column
    size: int  # their columns
    scale: float = 1.0
    mask: Tensor | None = None  # [rows, query heads, queries, size], boolean or additive; the first three may be 1
    starts: Tensor | None = None  # [rows + 1] int64
    notes: bool = False  # whether to mark the new tokens and log their queries
    softcap: float = 0.0  # if any, logits become softcap * tanh(logit / softcap), before the mask
    sinks: Tensor | None = None  # [query heads]: one more logit for each query, which has no value


def broadcast_strides(tensor: Tensor) -> tuple[int, int, int]:
    """Of the first three axes, and 0 where an axis has size 1."""
    shape, strides = tensor.shape, tensor.stride()
    return strides[0] if shape[0] > 1 else 0, strides[1] if shape[1] > 1 else 0, strides[2] if shape[2] > 1 else 0


def with_dense_vectors(tensor: Tensor) -> Tensor:
    """Kernels take any strides but the last."""
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def page_addresses(slabs: Sequence[Tensor]) -> np.ndarray:
    """Of contiguous slabs [pages, ...]."""
    return np.concatenate([slab.data_ptr() + np.arange(len(slab)) * (slab.nbytes // len(slab)) for slab in slabs])
