"""Scales of one byte, which allotted values have. Two heads' share a word.

A byte is an fp16 number without its sign and its last seven bits, so it decodes by a shift, and may be NaN.
Its error is small beside the codes' own. A key's would not be, since it multiplies the whole logit.
"""

import torch
from torch import Tensor

# The bits that a byte lacks of an fp16 number, and of a float32's mantissa.
DROPPED_OF_HALF, DROPPED_OF_FLOAT = 7, 20
NAN = 0xFC
# A greater scale is cut to this. No fit sees sinks or padding, and infinity times their weight of zero would be NaN.
LARGEST = 61440.0
# A basis is sized so that its tokens' scales are about this. That leaves 2^20 above it, and 2^13 below.
_TYPICAL = 2.0**-4
# A head that hardly varies may do so later. So its spread is taken for at least this share of its layer's size.
_LEAST_SPREAD = 2.0**-7


def unit(covariance: Tensor, mean: Tensor) -> Tensor:
    """[rows, heads, 1, 1]: what to multiply a basis by, if it was made for values of unit variance."""
    variance = covariance.diagonal(dim1=2, dim2=3).mean(2)
    layer = (variance + mean.float().square().mean(2)).nan_to_num(0, 0).mean(1, keepdim=True)
    variance = variance.maximum(layer * _LEAST_SPREAD**2)
    return variance.where((variance > 1e-30) & (variance < torch.inf), 1).sqrt()[..., None, None] / _TYPICAL


def coarse(x: Tensor) -> Tensor:
    """Rounded to a byte's precision. Codes that are chosen against this make up for the rounding of their scale."""
    bits = x.float().view(torch.int32) + (1 << DROPPED_OF_FLOAT - 1)
    return (bits & -(1 << DROPPED_OF_FLOAT)).view(torch.float32)


def encoded(scales: Tensor) -> Tensor:
    """As int32."""
    bits = scales.clamp_max(LARGEST).half().view(torch.int16).int() + (1 << DROPPED_OF_HALF - 1)
    return (bits >> DROPPED_OF_HALF).where(scales < torch.inf, NAN)


def decoded(scales: Tensor) -> Tensor:
    """From the low bytes of integers."""
    return ((scales & 0xFF) << DROPPED_OF_HALF).to(torch.int16).view(torch.float16)
