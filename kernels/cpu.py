"""The CPU back end: launchers for the Numba kernels, with the signatures of `reference`."""

import math

import numpy as np
import torch
from torch import Tensor

from turboquant_hf.kernels import cpu_attend, cpu_encode, cpu_simd, reference
from turboquant_hf.kernels.cpu_threads import launch
from turboquant_hf.layout import PAGE, Layout
from turboquant_hf.pages import Encoder, Pages, Span, Tokens, broadcast_strides

NAME = "numba"
append = reference.append

_MOST_ROWS = 4  # 16 accumulators, which is half the registers
_MOST_PAGES = 32  # a split's scores stay in L2


def outruns_sdpa(keys: Tokens, span: Span) -> bool:
    """Whether `attend` beats SDPA even for many queries: it does on packed tokens, given wide vectors alone."""
    mostly_packed = keys.start - span.offset >= 4 * (span.length - keys.start)
    return mostly_packed and cpu_simd.host_lanes() == 16 and not cpu_simd.host_has_matrix_units()


def _row_block(rows: int) -> int:
    """The smallest block that covers `rows` in the fewest passes over the pages."""
    return -(-rows // -(-rows // _MOST_ROWS))


def _splits(pages: Pages, threads: int) -> np.ndarray:
    """Long splits, since each pays for a change of basis, but enough to keep the threads level."""
    heads = math.prod(pages.means.shape[:2])
    most = min(max(pages.count * heads // (4 * threads), 4), _MOST_PAGES)
    return np.array(pages.splits(most), dtype=np.int64)


def _packed_record(pages: Pages, block: int, scoring: bool) -> tuple[int, ...]:
    """In the order of `cpu_attend.PACKED`."""
    layout, lanes = pages.layout, cpu_simd.host_lanes()
    on_page = (cpu_simd.score_page if scoring else cpu_simd.sum_page)(layout, block, lanes)
    dense = (cpu_simd.dense_dots if scoring else cpu_simd.dense_sums)(torch.bfloat16, layout.padded, block)
    extent = (2 * layout.rows * PAGE, pages.first, pages.end, layout.columns, layout.padded)
    means = (pages.means.data_ptr(), *pages.mean_strides(2))
    bases = (pages.bases.data_ptr(), *broadcast_strides(pages.bases, 2)[:2])
    choices = (pages.choices.data_ptr(), len(pages.starts))
    return on_page, dense, lanes, pages.table.data_ptr(), *extent, *means, *bases, *choices


def _exact_record(tokens: Tokens, block: int, scoring: bool) -> tuple[int, ...]:
    """In the order of `cpu_attend.EXACT`."""
    exact, dense = tokens.exact, cpu_simd.dense_dots if scoring else cpu_simd.dense_sums
    slots, width = exact.shape[2:]
    return (
        *(dense(exact.dtype, width, block), exact.data_ptr(), slots * width * exact.itemsize, width),
        *(tokens.pins.data_ptr(), tokens.pins.shape[2], tokens.start),
    )


def attend(keys: Tokens, values: Tokens, span: Span, query: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    batch, query_heads, queries, _ = query.shape
    _, heads, _, width = values.exact.shape
    rows, threads = query_heads // heads * queries, torch.get_num_threads()
    block = _row_block(rows)

    def describe() -> tuple[np.ndarray, ...]:
        assert keys.pages and values.pages
        packed = [_packed_record(keys.pages, block, True), _packed_record(values.pages, block, False)]
        exact = [_exact_record(keys, block, True), _exact_record(values, block, False)]
        return (np.array(packed, cpu_attend.PACKED), np.array(exact, cpu_attend.EXACT), _splits(keys.pages, threads))

    masking = [0] * 6
    if mask is not None:
        is_bool = mask.dtype == torch.bool
        mask = mask if is_bool else mask.float()
        mask = mask if mask.stride(3) == 1 else mask.contiguous()
        masking = [mask.data_ptr(), is_bool, *broadcast_strides(mask, mask.itemsize), mask.itemsize]
    floats = query.float().contiguous()
    out = floats.new_empty(batch, query_heads, queries, width)
    call = (floats.data_ptr(), out.data_ptr(), batch, heads, rows, queries, block, *span, *masking)
    packed, exact, splits = keys.memo((values, block, threads), describe)
    tasks = batch * heads * -(-rows // block)
    scratch = np.zeros((tasks, len(splits) + 1, block, width + 2), np.float32), np.zeros(tasks, np.int64)
    launch(cpu_attend.attend, np.array([call], cpu_attend.CALL), packed, exact, splits, float(scale), *scratch)
    return out.to(query.dtype)


def _products(pages: Pages, operand: Tensor, scoring: bool) -> Tensor:
    """[batch, heads, parts, rows, n] in and out, as `cpu_attend.products` defines the parts."""
    batch, heads, parts, rows, size = operand.shape
    block, threads = _row_block(rows), torch.get_num_threads()
    blocks, tokens = -(-rows // block), pages.count * PAGE
    side, splits = pages.memo(
        (block, scoring, threads),
        lambda: (np.array([_packed_record(pages, block, scoring)], cpu_attend.PACKED), _splits(pages, threads)),
    )
    operand = torch.nn.functional.pad(operand.float(), (0, 0 if scoring else tokens - size, 0, -rows % block))
    operand = operand.reshape(batch * heads, parts, blocks, block, -1).transpose(1, 2).contiguous()
    shape = (1, block, tokens) if scoring else (len(splits), block, pages.layout.columns)
    result = operand.new_empty(batch * heads, blocks, *shape)
    launch(cpu_attend.products, side, splits, operand.numpy(), result.numpy(), scoring)
    return result.transpose(1, 2).reshape(batch, heads, shape[0], blocks * block, -1)[:, :, :, :rows]


def score(pages: Pages, coded: Tensor) -> Tensor:
    return _products(pages, coded, scoring=True)[:, :, 0, :, : pages.end - pages.first * PAGE]


def accumulate(pages: Pages, weights: Tensor) -> Tensor:
    return _products(pages, weights[:, :, None], scoring=False).sum(2)


def unpack(layout: Layout, words: Tensor) -> Tensor:
    count, batch, heads = words.shape[:3]
    out = words.new_empty(batch, heads, layout.columns, count * PAGE, dtype=torch.float32)
    cpu_attend.unpack(cpu_simd.unpack_page(layout, cpu_simd.host_lanes()), words.numpy(), out.numpy())
    return out.mT


def quantize(layout: Layout, z: Tensor, encoder: Encoder, words: Tensor, offset: int) -> None:
    """Unlike the reference, this may overwrite `z`."""
    z, pages = z.contiguous(), words.flatten(1, 2).numpy()
    importance = encoder.importance.expand(*z.shape[:2], -1).flatten(0, 1).contiguous().numpy()

    def pack(source: Tensor, plan: np.ndarray, gain: float) -> None:
        launch(cpu_encode.quantize, source.flatten(0, 1).numpy(), plan, layout.levels, importance, gain, pages, offset)

    pack(z, layout.chunk_plan, 0.0 if layout.unbiased else 1.0)
    if encoder.projection is not None:
        # A sketch is a one-bit quantization of the projected residual, once that has the residual's norm.
        sketch, projected = layout.groups[-1], z @ encoder.projection
        projected *= z.norm(dim=-1, keepdim=True) / projected.norm(dim=-1, keepdim=True).clamp_min(1e-30)
        plan = [(1, sketch.row + chunk, sketch.scale_row, sketch.table) for chunk in range(sketch.chunks)]
        pack(projected, np.array(plan, dtype=np.int32), math.sqrt(math.pi / 2 / layout.padded))


def encode(layout: Layout, vectors: Tensor, means: Tensor, encoder: Encoder, words: Tensor, offset: int) -> None:
    # The transform is a plain matrix product, which BLAS does best.
    quantize(layout, reference.transform(vectors, means, encoder, offset), encoder, words, offset)
