"""The kernels in plain PyTorch: the specification, and the back end of devices that have no other.

Every back end offers these functions with these signatures. Given float64 operands, these compute
in float64. None of them unpacks more than `BLOCK` pages at a time.
"""

import math
import sys

import torch
from torch import Tensor

from turboquant_hf import polar
from turboquant_hf.kernels import composed
from turboquant_hf.layout import CHUNK, PAGE, Group, Layout
from turboquant_hf.pages import Encoder, Pages, Span, Tokens, pages_for

NAME = "torch"
BLOCK = 8


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Codes [..., chunks * 16] to words [..., chunks * bits] of int16."""
    places = torch.arange(CHUNK, device=codes.device) * bits
    shifted = codes.int().unflatten(-1, (-1, CHUNK)) << (places % 16).int()
    words = shifted.new_zeros(*shifted.shape[:-1], bits + 1)
    words.index_add_(-1, places // 16, shifted & 0xFFFF).index_add_(-1, places // 16 + 1, shifted >> 16)
    return words[..., :bits].flatten(-2).to(torch.int16)


def unpack_codes(words: Tensor, bits: int) -> Tensor:
    """The inverse of `pack_codes`."""
    places = torch.arange(CHUNK, device=words.device) * bits
    low = words.unflatten(-1, (-1, bits)).int() & 0xFFFF
    pairs = low | (low.roll(-1, -1) << 16)
    return ((pairs[..., places // 16] >> (places % 16).int()) & (2**bits - 1)).flatten(-2)


def _code_rows(group: Group) -> slice:
    return slice(group.row, group.row + group.chunks * group.bits)


def _quantize_scalar(layout: Layout, z: Tensor, encoder: Encoder, out: Tensor) -> None:
    """Write the words [batch, heads, tokens, rows] of transformed vectors."""
    decoded = torch.empty_like(z)
    for scale_row in sorted({group.scale_row for group in layout.index_groups}):
        groups = [group for group in layout.index_groups if group.scale_row == scale_row]
        columns = slice(groups[0].column, groups[-1].columns.stop)
        scale = z[..., columns].square().mean(-1, keepdim=True).sqrt()
        for group in groups:
            levels = torch.from_numpy(layout.codebook(group)).to(z)
            unit = z[..., group.columns] / scale.clamp_min(1e-30)
            codes = torch.bucketize(unit, (levels[1:] + levels[:-1]) / 2)
            out[..., _code_rows(group)] = pack_codes(codes, group.bits)
            decoded[..., group.columns] = levels[codes]
        if layout.unbiased:
            weighted = z * encoder.importance[..., None, :]
            overlap = (weighted * decoded).sum(-1, keepdim=True)
            scale = (weighted * z).sum(-1, keepdim=True) / overlap.clamp_min(1e-30)
        scale = scale.bfloat16()
        out[..., scale_row, None] = scale.view(torch.int16)
        decoded[..., columns] *= scale
    if encoder.projection is not None:
        residual, sketch = z - decoded, layout.groups[-1]
        out[..., _code_rows(sketch)] = pack_codes(residual @ encoder.projection.to(z) > 0, 1)
        scale = residual.norm(dim=-1) * math.sqrt(math.pi / 2) / layout.padded
        out[..., sketch.scale_row] = scale.bfloat16().view(torch.int16)


def _quantize_polar(layout: Layout, z: Tensor, out: Tensor) -> None:
    angles = layout.groups[0]
    codes, radius = polar.angle_codes(z, angles.bits), z.norm(dim=-1, keepdim=True)
    out[..., _code_rows(angles)] = pack_codes(codes, angles.bits)
    out[..., angles.scale_row :] = radius.float().view(torch.int16)
    if layout.sketch:
        too_low = z > radius * polar.directions(codes, angles.bits, z.dtype)
        out[..., _code_rows(layout.groups[-1])] = pack_codes(too_low, 1)


def quantize(layout: Layout, z: Tensor, encoder: Encoder, words: Tensor, offset: int) -> None:
    """`encode`, for vectors [batch, heads, tokens, padded] that are transformed already."""
    out = words.new_empty(*z.shape[:-1], layout.rows)
    if layout.method == "polar":
        _quantize_polar(layout, z, out)
    else:
        _quantize_scalar(layout, z, encoder, out)
    slots = torch.arange(offset, offset + z.shape[2], device=z.device)
    words[slots // PAGE, :, :, :, slots % PAGE] = out.permute(2, 0, 1, 3)


def transform(vectors: Tensor, means: Tensor, encoder: Encoder, offset: int) -> Tensor:
    """`(vectors - means) @ encoder.matrix`, the first step of `encode`."""
    batch, heads, tokens, width = vectors.shape
    centred = encoder.matrix.new_empty(batch, heads, pages_for(offset + tokens), PAGE, width)
    used = centred.flatten(2, 3).narrow(2, offset, tokens).copy_(vectors)
    centred -= means[..., None, :width].to(centred.dtype)
    return used @ encoder.matrix[..., :width, :]


def encode(layout: Layout, vectors: Tensor, means: Tensor, encoder: Encoder, words: Tensor, offset: int) -> None:
    """Pack vectors [batch, heads, tokens, width] into pages, from slot `offset` of the first.

    `words` is [pages, batch, heads, rows, PAGE] and `means` is [batch, heads, pages, padded].
    """
    quantize(layout, transform(vectors, means, encoder, offset), encoder, words, offset)


def unpack(layout: Layout, words: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """Pages [pages, batch, heads, rows, PAGE] to scaled levels [batch, heads, pages * PAGE, columns]."""
    words = words.permute(1, 2, 0, 4, 3).contiguous().flatten(2, 3)
    codes = [unpack_codes(words[..., _code_rows(group)], group.bits) for group in layout.groups]
    if layout.method == "polar":
        angles = layout.groups[0]
        parts = [polar.directions(codes[0], angles.bits, dtype)]
        parts += [(2 * signs - 1).to(dtype) * polar.error_size(layout.padded, angles.bits) for signs in codes[1:]]
        radius = words[..., angles.scale_row :].clone(memory_format=torch.contiguous_format)
        return torch.cat(parts, -1) * radius.view(torch.float32)
    levels = torch.from_numpy(layout.levels).to(words.device, dtype)
    scales = words.view(torch.bfloat16)
    return torch.cat(
        [
            levels[group_codes + group.table] * scales[..., group.scale_row, None]
            for group, group_codes in zip(layout.groups, codes, strict=True)
        ],
        -1,
    )


def score(pages: Pages, coded: Tensor) -> Tensor:
    """Products of the scaled levels with each segment's queries, [batch, heads, segments, rows, columns].

    Returns [batch, heads, rows, packed tokens].
    """
    parts = [
        coded[:, :, split.segment] @ unpack(pages.layout, pages.words(split), coded.dtype).mT
        for split in pages.splits(BLOCK)
    ]
    return torch.cat(parts, -1)[..., : pages.end - pages.first * PAGE]


def accumulate(pages: Pages, weights: Tensor) -> Tensor:
    """Sums of the scaled levels under weights [batch, heads, rows, packed tokens].

    Returns [batch, heads, rows, columns].
    """
    total = weights.new_zeros(*weights.shape[:-1], pages.layout.columns)
    for split in pages.splits(BLOCK):
        part = weights[..., (split.page - pages.first) * PAGE :][..., : split.pages * PAGE]
        total += part @ unpack(pages.layout, pages.words(split), weights.dtype)[:, :, : part.shape[-1]]
    return total


def append(keys: Tokens, values: Tokens, new_keys: Tensor, new_values: Tensor, position: int) -> None:
    """Write tokens [batch, heads, tokens, width] into both windows."""
    stop = position + new_keys.shape[2]
    keys.window(position, stop).copy_(new_keys)
    values.window(position, stop).copy_(new_values)


def attend(keys: Tokens, values: Tokens, span: Span, query: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Attention for queries [batch, query heads, queries, width], as SDPA with `enable_gqa` has it.

    The mask, boolean or additive, is [batch, query heads, queries, at least the span], with any
    strides. A query that may see nothing gets zeros.
    """
    return composed.attend(sys.modules[__name__], keys, values, span, query, mask, scale)
