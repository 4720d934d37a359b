"""The GPU back end: launchers for the Triton kernels, with the signatures of `reference`."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from turboquant_hf.kernels import reference, triton_attend, triton_encode, triton_products
from turboquant_hf.kernels.triton_attend import Exact, Packed, Queries, Shape
from turboquant_hf.kernels.triton_codes import Codebooks
from turboquant_hf.kernels.triton_encode import Format, Strided
from turboquant_hf.layout import CHUNK, PAGE, Group, Layout
from turboquant_hf.pages import Encoder, Pages, Span, Tokens, broadcast_strides

NAME = "triton"
# Plain vectors can be wider than any tile of the fused encode.
quantize = reference.quantize

# Three tensor-core passes give float32's accuracy. AMD has no such mode.
PRECISION = "ieee" if torch.version.hip else "tf32x3"
# Pages are found through a table, which the software pipeliner cannot follow.
OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}
# A tensor-core tile's N, and the query group of most models.
_ROWS = 8
# Six or so programs are resident on each of about 130 multiprocessors; this is two waves of them.
_PROGRAMS = 1536
# A split pays for two changes of basis, which read as much as four pages.
_FEWEST_PAGES = 4


def launch(kernel: Any, grid: tuple[int, ...], device: torch.device, *args: Any, warps: int) -> None:
    """Every launch goes through here, onto the tensors' device and not the current one."""
    with torch.cuda.device(device if device.type == "cuda" else -1):
        kernel[grid](*args, num_warps=warps, **OPTIONS)


def warps_for(layouts: tuple[Layout, ...], masked: bool = False) -> int:
    """Two warps spend the fewest instructions on barriers and reductions, if their registers suffice."""
    if any(layout.padded > 256 or not layout.has_formula for layout in layouts):
        return 8
    simple = all(layout.padded <= 128 and not layout.sketch for layout in layouts)
    return 2 if simple and not masked and sum(layout.rows for layout in layouts) <= 60 else 4


class _Piece(tl.constexpr):
    """A group that the compiler passes between functions, and whose fields the interpreter can read."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


@dataclass(frozen=True)
class Pieces:
    """A layout's groups, cut to sizes that Triton allows. Triton 3.6 cannot take them as a tuple."""

    cut: tuple[Group, ...]

    def __len__(self) -> int:
        return len(self.cut)

    def __getitem__(self, index: int) -> _Piece:
        return _Piece(self.cut[index])


@cache
def pieces(layout: Layout, warps: int) -> Pieces:
    """At two chunks a warp, each thread loads 16 bytes at a time."""
    cut = []
    for group in layout.groups:
        done = 0
        while done < group.chunks:
            chunks = min(1 << ((group.chunks - done).bit_length() - 1), 2 * warps, 8)
            cut.append(
                replace(group, column=group.column + done * CHUNK, chunks=chunks, row=group.row + done * group.bits)
            )
            done += chunks
    return Pieces(tuple(cut))


@cache
def _books(layout: Layout, device: torch.device) -> Codebooks:
    return Codebooks(torch.from_numpy(layout.levels).to(device, torch.float16))


@cache
def _encoding_tables(layout: Layout, device: torch.device) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(layout.chunk_plan).to(device), torch.from_numpy(layout.levels).to(device)


def _strided(tensor: Tensor) -> Strided:
    tensor = tensor if tensor.stride(-1) == 1 else tensor.contiguous()
    return Strided(tensor, broadcast_strides(tensor))


def _splits(pages: Pages, rows: int) -> tuple[Tensor, tuple[int, int, int]]:
    """The table of splits, and the grid that goes with it."""
    heads, blocks = pages.means.shape[0] * pages.means.shape[1], cdiv(rows, _ROWS)

    def build() -> Tensor:
        most = max(cdiv(pages.count * heads * blocks, _PROGRAMS), _FEWEST_PAGES)
        return torch.tensor(pages.splits(most), dtype=torch.int32).to(pages.means.device, non_blocking=True)

    splits = pages.memo(("splits", blocks), build)
    return splits, (heads, len(splits), blocks)


def _packed(pages: Pages) -> Packed:
    def build() -> Packed:
        books, basis_strides = _books(pages.layout, pages.means.device), broadcast_strides(pages.bases)[:2]
        return Packed(
            pages.table,
            books,
            pages.means,
            pages.mean_strides(),
            pages.bases,
            basis_strides,
            pages.choices,
            len(pages.starts),
        )

    return pages.memo("packed", build)


@cache
def _shape(key_width: int, value_width: int, pins: int, one_mask_row: bool, precision: str) -> Shape:
    key_tile, value_tile = (max(next_power_of_2(width), CHUNK) for width in (key_width, value_width))
    pin_tile, tokens = next_power_of_2(max(pins, 1)), 32 if max(key_tile, value_tile) <= 128 else 16
    return Shape(key_width, value_width, key_tile, value_tile, pins, pin_tile, _ROWS, tokens, one_mask_row, precision)


def attend(keys: Tokens, values: Tokens, span: Span, query: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    assert keys.pages and values.pages
    batch, query_heads, count, key_width = query.shape
    heads, width, device = values.exact.shape[1], values.exact.shape[3], query.device
    queries = Queries(*_strided(query), heads, query_heads // heads, count)
    masking: tuple[Any, ...] = (None, (0, 0, 0))
    if mask is not None:
        masking = _strided(mask.view(torch.uint8) if mask.dtype == torch.bool else mask)
    shape = _shape(key_width, width, keys.pins.shape[2], not any(masking[1][1:]), PRECISION)
    layouts = (keys.pages.layout, values.pages.layout)
    splits, grid = _splits(keys.pages, queries.group * count)
    partials = query.new_empty(*grid[:2], width + 2, queries.group * count, dtype=torch.float32)
    out = query.new_empty(batch, query_heads, count, width)

    inputs: tuple[Any, ...] = (queries, _packed(keys.pages), _packed(values.pages), keys.pins, splits, *masking)
    bounds = (keys.pages.first, keys.pages.end, span.offset)
    warps = warps_for(layouts, mask is not None)
    constants = (pieces(layouts[0], warps), pieces(layouts[1], warps), shape)
    launch(triton_attend.attend_splits, grid, device, *inputs, partials, *bounds, scale, *constants, warps=warps)

    exact = [Exact(tokens.exact, tokens.exact.shape[2]) for tokens in (keys, values)]
    inputs = (queries, *exact, keys.pins, *masking, partials)
    extent = (len(splits), keys.start, span.length, span.offset)
    grid = (grid[0], 1, grid[2])
    launch(triton_attend.attend_finish, grid, device, *inputs, *_strided(out), *extent, scale, shape, warps=4)
    return out


def _launch_product(kernel: Any, pages: Pages, rows: int, *args: Any) -> None:
    layout, device = pages.layout, pages.means.device
    splits, grid = _splits(pages, rows)
    warps = min(warps_for((layout,)), 4)  # half of attention needs half the registers
    extent = (pages.first, pages.end - pages.first * PAGE)
    inputs, constants = ((pages.table, _books(layout, device), splits), (pieces(layout, warps), layout.columns, _ROWS))
    launch(kernel, grid, device, *inputs, *args, *extent, *constants, warps=warps)


def score(pages: Pages, coded: Tensor) -> Tensor:
    batch, heads, segments, rows, _ = coded.shape
    coded = coded.float().contiguous()
    out = coded.new_empty(batch, heads, rows, pages.end - pages.first * PAGE)
    _launch_product(triton_products.score, pages, rows, coded, out, rows, segments)
    return out


def accumulate(pages: Pages, weights: Tensor) -> Tensor:
    batch, heads, rows, _ = weights.shape
    largest = weights.abs().amax(-1, keepdim=True).float().clamp_min(1e-30)
    out = largest.new_empty(batch, heads, len(_splits(pages, rows)[0]), rows, pages.layout.columns)
    _launch_product(triton_products.accumulate, pages, rows, (weights / largest).contiguous(), out, rows)
    return out.sum(2) * largest


def unpack(layout: Layout, words: Tensor) -> Tensor:
    count, batch, heads = words.shape[:3]
    out = words.new_empty(batch, heads, layout.columns, count * PAGE, dtype=torch.float32)
    args = (words.contiguous(), _books(layout, words.device), out, pieces(layout, 4), layout.columns, layout.rows)
    launch(triton_products.unpack, (batch * heads, count), words.device, *args, warps=4)
    return out.mT


def encode(layout: Layout, vectors: Tensor, means: Tensor, encoder: Encoder, words: Tensor, offset: int) -> None:
    if layout.sketch and layout.padded > 256:  # the projection's operands would pass 64 KB of shared memory
        return reference.encode(layout, vectors, means, encoder, words, offset)
    batch, heads, tokens, _ = vectors.shape
    scale_rows = {group.scale_row for group in layout.index_groups}
    sizes = (layout.width, layout.padded, next_power_of_2(layout.padded), layout.rows, max(layout.bits))
    form = Format(*sizes, min(scale_rows), len(scale_rows), layout.groups[-1].row, layout.unbiased, PRECISION)
    dense = (vectors, means, encoder.matrix.contiguous(), encoder.importance[:, :, None])
    projection = None if encoder.projection is None else _strided(encoder.projection.contiguous())
    tables = _encoding_tables(layout, words.device)
    args = (*map(_strided, dense), projection, *tables, words, heads, tokens, offset, form)
    grid = (batch * heads, cdiv(offset + tokens, triton_encode.TOKENS.value))
    launch(triton_encode.encode, grid, words.device, *args, warps=4 if layout.padded <= 128 else 8)


def append(keys: Tokens, values: Tokens, new_keys: Tensor, new_values: Tensor, position: int) -> None:
    batch, heads, tokens, key_width = new_keys.shape
    if not 0 < tokens <= PAGE or new_values.shape[1] != heads:
        return reference.append(keys, values, new_keys, new_values, position)
    tensors = map(_strided, (new_keys, new_values, keys.exact, values.exact))
    args = (*tensors, heads, keys.slot(position), values.slot(position), key_width, new_values.shape[3])
    launch(triton_encode.append, (batch * heads, tokens), new_keys.device, *args, warps=1)
