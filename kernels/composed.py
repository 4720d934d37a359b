"""Attention in separate steps, over any back end's `score`, `accumulate` and `unpack`.

This is the one place outside the fused kernels that knows how means, bases, pins and the window
combine. It serves eager attention, whose softmax the model does itself, and the reference.
"""

from types import ModuleType

import torch
from torch import Tensor

from turboquant_hf.layout import PAGE
from turboquant_hf.pages import Span, Tokens

# Enough pages for efficient matrix products, few enough that the float32 copy stays in cache.
_DEQUANTIZE_BLOCK = 16


def _grouped(x: Tensor, tokens: Tokens) -> Tensor:
    """[batch, query heads, queries, n] to [batch, heads, rows, n], in float32 or wider."""
    return x.reshape(*tokens.exact.shape[:2], -1, x.shape[-1]).to(torch.promote_types(x.dtype, torch.float32))


def _pin_columns(tokens: Tokens, span: Span) -> Tensor:
    """[batch, heads, pins]. Empty and expired pins point at a spare column just past the span."""
    return torch.where(tokens.pins >= span.offset, tokens.pins, span.length).long() - span.offset


def logits(backend: ModuleType, keys: Tokens, span: Span, query: Tensor) -> Tensor:
    """`query @ keys.mT`: [batch, query heads, queries, span], in float32 or wider."""
    rows = _grouped(query, keys)
    out = rows.new_empty(*rows.shape[:-1], span.length - span.offset + 1)
    start = max(keys.start, span.offset)
    out[..., start - span.offset : -1] = rows @ keys.window(start, span.length).to(rows.dtype).mT
    if (pages := keys.pages) and span.offset < pages.end:
        width = pages.layout.width
        coded = [rows @ pages.basis(segment).to(rows.dtype).mT for segment in range(len(pages.starts))]
        packed = backend.score(pages, torch.stack(coded, 2))
        if pages.layout.has_formula:
            means = torch.cat([pages.page_means(split) for split in pages.splits(pages.count)], 2)
            shifts = rows @ means[..., :width].to(rows.dtype).mT
            whole, rest = divmod(packed.shape[-1], PAGE)
            packed[..., : whole * PAGE].unflatten(-1, (whole, PAGE)).add_(shifts[..., :whole, None])
            packed.narrow(-1, whole * PAGE, rest).add_(shifts[..., -1:])
        out[..., : pages.end - span.offset] = packed[..., span.offset - pages.first * PAGE :]
        pinned = rows @ keys.exact[:, :, : keys.pins.shape[2]].to(rows.dtype).mT
        out.scatter_(-1, _pin_columns(keys, span)[:, :, None].expand_as(pinned), pinned)
    return out[..., :-1].reshape(*query.shape[:-1], -1)


def weighted_sum(backend: ModuleType, values: Tokens, span: Span, weights: Tensor) -> Tensor:
    """`weights @ values`, for values with a single basis: [batch, query heads, queries, width]."""
    rows = _grouped(weights, values)
    start = max(values.start, span.offset)
    out = rows[..., start - span.offset :] @ values.window(start, span.length).to(rows.dtype)
    if (pages := values.pages) and span.offset < pages.end:
        width, origin = pages.layout.width, pages.first * PAGE
        # Column 0 becomes the first packed token, and the spare column is added.
        rows = torch.nn.functional.pad(rows, (span.offset - origin, 1))
        columns = _pin_columns(values, span) + (span.offset - origin)
        columns = columns[:, :, None].expand(-1, -1, rows.shape[2], -1)
        pinned = values.exact[:, :, : columns.shape[-1]].to(rows.dtype)
        out += rows.gather(-1, columns) @ pinned.where(values.pins[..., None] >= span.offset, 0)
        packed = rows.scatter_(-1, columns, 0)[..., : pages.end - origin]
        out += backend.accumulate(pages, packed) @ pages.basis(0).to(rows.dtype)
        for split in pages.splits(pages.count):
            share = packed[..., split.page * PAGE - origin :][..., : split.pages * PAGE].sum(-1, keepdim=True)
            out += share * pages.means[:, :, split.segment, None, :width]
    return out.reshape(*weights.shape[:-1], -1)


def attend(
    backend: ModuleType, keys: Tokens, values: Tokens, span: Span, query: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """`reference.attend`, by way of the whole matrix of logits."""
    scores = logits(backend, keys, span, query) * scale
    if mask is not None:
        mask = mask[..., : scores.shape[-1]]
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -torch.inf, 0)
    return weighted_sum(backend, values, span, weights).to(query.dtype)


def dequantize(backend: ModuleType, tokens: Tokens, span: Span, heads: slice = slice(None)) -> Tensor:
    """The span as ordinary vectors: [batch, heads, span, width], in the model's dtype."""
    start = max(tokens.start, span.offset)
    window = tokens.window(start, span.length)[:, heads]
    if not (pages := tokens.pages) or span.offset >= pages.end:
        return window
    width = pages.layout.width
    out = window.new_empty(*window.shape[:2], span.length - span.offset + 1, width)
    out[:, :, start - span.offset : -1] = window
    for split in pages.splits(_DEQUANTIZE_BLOCK, span.offset // PAGE):
        basis = pages.basis(split.segment, heads).float()
        block = backend.unpack(pages.layout, pages.words(split, heads)) @ basis
        block.unflatten(2, (-1, PAGE)).add_(pages.page_means(split)[:, heads, :, None, :width])
        origin = split.page * PAGE
        low, high = max(origin, span.offset), min(origin + block.shape[2], pages.end)
        out[:, :, low - span.offset : high - span.offset] = block[:, :, low - origin : high - origin]
    columns = _pin_columns(tokens, span)[:, heads, :, None].expand(-1, -1, -1, width)
    return out.scatter_(2, columns, tokens.exact[:, heads, : columns.shape[2]])[:, :, :-1]
