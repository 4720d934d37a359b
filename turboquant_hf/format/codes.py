"""The scalar codec in plain PyTorch, which defines it. Given float64 operands, it computes in float64."""

import math
from functools import cache

import torch
from torch import Tensor

from turboquant_hf.format.bases import Encoder
from turboquant_hf.format.layout import CHUNK, Layout


@cache
def _levels(layout: Layout, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kept, since an upload could not be replayed in a CUDA graph."""
    return torch.from_numpy(layout.levels).to(device, dtype)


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
    starts = pairs.gather(-1, (places // 16).expand(*pairs.shape[:-1], CHUNK))
    return starts.bitwise_right_shift_((places % 16).int()).bitwise_and_(2**bits - 1).flatten(-2)


def quantize(layout: Layout, z: Tensor, encoder: Encoder) -> Tensor:
    decoded, out = torch.empty_like(z), z.new_empty(*z.shape[:-1], layout.rows, dtype=torch.int16)
    for scale_row in sorted({group.scale_row for group in layout.index_groups}):
        groups = [group for group in layout.index_groups if group.scale_row == scale_row]
        columns = slice(groups[0].column, groups[-1].columns.stop)
        scale = z[..., columns].square().mean(-1, keepdim=True).sqrt()
        for group in groups:
            levels = torch.from_numpy(layout.codebook(group)).to(z)
            unit = z[..., group.columns] / scale.clamp_min(1e-30)
            codes = torch.bucketize(unit, (levels[1:] + levels[:-1]) / 2)
            out[..., group.code_rows] = pack_codes(codes, group.bits)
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
        out[..., sketch.code_rows] = pack_codes(residual @ encoder.projection.to(z) > 0, 1)
        scale = residual.norm(dim=-1) * math.sqrt(math.pi / 2) / layout.padded
        out[..., sketch.scale_row] = scale.bfloat16().view(torch.int16)
    return out


def scaled_levels(layout: Layout, words: Tensor, dtype: torch.dtype) -> Tensor:
    levels, scales = _levels(layout, dtype, words.device), words.view(torch.bfloat16)
    return torch.cat(
        [
            levels[unpack_codes(words[..., group.code_rows], group.bits) + group.table]
            * scales[..., group.scale_row, None]
            for group in layout.groups
        ],
        -1,
    )
