"""The default method: both sides in fitted bases, with a width of 0 to 8 bits for each chunk of each head.

Widths are data, so one kernel serves every allotment. Levels are evenly spaced, so that no width needs a table:
code c of b bits has the level (c + 1/2) / 2^b - 1/2.

A page holds the heads one after another. Each has its chunks' rows, then its row of scales, so a kernel may always read
the row after the one that a code starts in.
"""

from functools import cache
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from turboquant_hf.format.bases import Basis, Encoder, inverse, rotation
from turboquant_hf.format.codebooks import EVEN_STEPS
from turboquant_hf.format.fitted import Spectrum
from turboquant_hf.format.layout import CHUNK, Layout
from turboquant_hf.format.method import Method

# The columns of a plan. Rows count from the start of the page, and a table is a place in `Layout.levels`.
BITS, ROW, SCALE_ROW, TABLE = range(4)
# For `Spectrum.of`.
TRUST = 0.9
# Of a stored basis. Its factors are rounded too, which may add one.
_LARGEST_ENTRY = 126


class Record(NamedTuple):
    """A head's basis and widths. Stored, they are one run of bytes in this order, which is `Basis.matrix`."""

    entries: Tensor  # [..., padded, padded] int8
    coordinates: Tensor  # [..., padded] bf16: a factor for each row of those
    channels: Tensor  # [..., padded] bf16: and for each column
    plan: Tensor  # [..., chunks, 4] int32

    @staticmethod
    def sizes(padded: int) -> tuple[int, int, int, int]:
        """Of each part, in bytes."""
        return padded * padded, 2 * padded, 2 * padded, 16 * padded // CHUNK

    @classmethod
    def of(cls, stored: Tensor, padded: int) -> Self:
        entries, coordinates, channels, plan = stored.split(cls.sizes(padded), -1)
        entries, plan = entries.unflatten(-1, (padded, padded)), plan.view(torch.int32).unflatten(-1, (-1, 4))
        return cls(entries, coordinates.view(torch.bfloat16), channels.view(torch.bfloat16), plan)

    @property
    def stored(self) -> Tensor:
        heads = self.channels.shape[:-1]
        return torch.cat([part.reshape(*heads, -1).view(torch.int8) for part in self], -1)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.entries * self.coordinates[..., None].to(dtype) * self.channels[..., None, :].to(dtype)


class Allotted(Method):
    """For values, which have one mean a segment."""

    name = "allotted"
    is_allotted = True

    def plain_basis(self, layout: Layout, seed: int, device: torch.device) -> Basis:
        """Every chunk is dropped, which is all that a blank page needs."""
        stored = torch.zeros(1, sum(Record.sizes(layout.padded)), dtype=torch.int8, device=device)
        return Basis(stored, stored.new_ones(1, layout.padded, dtype=torch.float32))

    def encoder(self, layout: Layout, basis: Basis, page_rows: int) -> Encoder:
        record = Record.of(basis.matrix, layout.padded)
        ranges = _ranges(basis.matrix.device)[record.plan[..., BITS], None]
        back = (record.matrix(torch.float32).unflatten(2, (-1, CHUNK)) / ranges[..., None]).flatten(2, 3)
        return Encoder(inverse(back), basis.importance, None, record.plan.contiguous(), page_rows, back)

    def quantize(self, layout: Layout, z: Tensor, encoder: Encoder) -> Tensor:
        """Words come as [batch, 1, tokens, rows of all heads]."""
        assert encoder.plan is not None
        bits, rows, places = (x[:, :, None] for x in _coordinates(encoder.plan))
        z, steps, midpoints = z.where(bits > 0, 0), _ranges(z.device)[bits] / 2**bits, (2**bits - 1) / 2
        spread = (z.square().sum(3, keepdim=True) / (bits > 0).sum(3, keepdim=True)).sqrt().clamp_min(1e-30)
        codes = (z / (spread * steps) + midpoints - 0.5).ceil().nan_to_num().clamp_min(0).minimum(2 * midpoints)
        weighted = z * encoder.importance[:, :, None]
        scales = (weighted * z).sum(3) / (weighted * (codes - midpoints) * steps).sum(3).clamp_min(1e-30)

        shifted, scales = codes.int() << places, scales.bfloat16().view(torch.int16).int()[..., None]
        words = shifted.new_zeros(len(z), z.shape[2], encoder.page_rows)
        scale_rows = encoder.plan[:, :, None, :1, SCALE_ROW]
        for index, part in ((rows, shifted & 0xFFFF), (rows + 1, shifted >> 16), (scale_rows, scales)):
            words.scatter_add_(2, *(x.transpose(1, 2).flatten(2) for x in (index.long().expand_as(part), part)))
        return words[:, None].to(torch.int16)


class AllottedKeys(Allotted):
    name = "allotted keys"
    is_adaptive = True


@cache
def _ranges(device: torch.device) -> Tensor:
    """By bits: what the levels are multiplied by, to suit a coordinate of unit variance."""
    ranges = np.array([step * 2**bits for bits, step in enumerate(EVEN_STEPS)], np.float32)
    with torch.inference_mode(False):
        return torch.from_numpy(ranges).to(device)


def _coordinates(plan: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[..., padded]: each coordinate's bits, the row that its code starts in, and the bit that it starts at."""
    bits = plan[..., BITS, None]
    places = bits * torch.arange(CHUNK, dtype=torch.int32, device=plan.device)
    return (
        bits.expand_as(places).flatten(-2),
        (plan[..., ROW, None] + (places >> 4)).flatten(-2),
        (places & 15).flatten(-2),
    )


def code_rows(plan: Tensor) -> Tensor:
    """[..., 2 * padded + 1]: the rows that `scaled_levels` reads."""
    rows = _coordinates(plan)[1]
    return torch.cat([rows, rows + 1, plan[..., :1, SCALE_ROW]], -1)


def scaled_levels(plan: Tensor, words: Tensor, dtype: torch.dtype) -> Tensor:
    """A head's `code_rows`, [..., 2 * padded + 1, PAGE], to [..., PAGE, padded]."""
    bits, _, places = (x[..., None] for x in _coordinates(plan))
    low, high, scales = words.split(bits.shape[-2], -2)
    codes = (((low.int() & 0xFFFF) | (high.int() << 16)) >> places) & ((count := 2**bits) - 1)
    return (((codes.to(dtype) + 0.5) / count - 0.5) * scales.view(torch.bfloat16)).mT


def page_rows(widths: np.ndarray) -> int:
    return int(widths.sum()) + len(widths)


def plan_for(widths: np.ndarray) -> Tensor:
    """From [..., heads, chunks] of bits, widest first. A dropped chunk points at its head's last row of codes."""
    sizes = np.concatenate([widths, np.ones_like(widths[..., :1])], -1)
    starts = sizes.reshape(*sizes.shape[:-2], -1).cumsum(-1).reshape(sizes.shape) - sizes
    rows, scale_rows = starts[..., :-1] - (widths == 0), np.broadcast_to(starts[..., -1:], widths.shape)
    return torch.from_numpy(np.stack([widths, rows, scale_rows, np.maximum(2**widths - 2, 0)], -1).astype(np.int32))


def _invertible(matrices: Tensor) -> Tensor:
    """Changed as little as will let them survive rounding to integers. Those fitted to one repeated token would not.

    Rounding moves a singular value by up to about 0.6 times the root of the size, so none may be under twice that.
    """
    least = 1.2 * (size := matrices.shape[-1]) ** 0.5
    margin = matrices.mT @ matrices - least**2 * torch.eye(size, device=matrices.device, dtype=matrices.dtype)
    if len(frail := matrices[is_frail := torch.linalg.cholesky_ex(margin).info > 0]):
        left, values, right = torch.linalg.svd(frail)
        matrices[is_frail] = left * values.clamp_min(least)[:, None] @ right
    return matrices


def fitted_basis(spectrum: Spectrum, widths: np.ndarray, seed: int) -> Basis:
    """For widths [rows, heads, chunks]. Chunks of one width are a group, which is rotated together."""
    device, heads = spectrum.basis.device, widths.reshape(-1, widths.shape[2]).tolist()
    bits = torch.from_numpy(widths).to(device).repeat_interleave(CHUNK, 2)
    matrix, importance = spectrum.levelled(bits)
    rotations = torch.stack([rotation([len(list(group)) for _, group in groupby(own)], seed) for own in heads])
    matrix = rotations.to(device).view(matrix.shape) @ matrix * _ranges(device)[bits, None]
    # Channels differ in size by orders of magnitude, and so do groups. Without both, 8 bits are nearly always plenty.
    coordinates = (matrix / matrix.abs().amax(2, keepdim=True)).abs().amax(3).bfloat16()
    matrix /= coordinates[..., None]
    sizes = matrix.abs().amax(2, keepdim=True) / _LARGEST_ENTRY
    matrix = _invertible(matrix / sizes) * sizes
    channels = (matrix.abs().amax(2) / _LARGEST_ENTRY).bfloat16()
    entries = (matrix / channels[:, :, None]).round().to(torch.int8)
    return Basis(Record(entries, coordinates, channels, plan_for(widths).to(device)).stored, importance)
