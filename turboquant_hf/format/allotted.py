"""The default method: both sides in fitted bases, with a width of 0 to 8 bits for each chunk of each head.

Widths are data, so one kernel serves every allotment. Levels are evenly spaced, so that no width needs a table:
code c of b bits has the level (c + 1/2) / 2^b - 1/2.

A page holds the heads one after another. In one of keys, each has its chunks' rows and then its row of scales. Values
have `byte_scales`, whose rows follow all heads' codes. So a kernel may always read the row after a code's first.
"""

from functools import cache
from itertools import groupby
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from turboquant_hf.format import byte_scales
from turboquant_hf.format.bases import Basis, Encoder, inverse, rotation
from turboquant_hf.format.codebooks import EVEN_STEPS
from turboquant_hf.format.fitted import Spectrum
from turboquant_hf.format.layout import CHUNK, Layout
from turboquant_hf.format.method import Method

# The columns of a plan. Rows count from the start of the page, and a table is a place in `Layout.levels`.
# Scales of a byte have twice their row there, plus one if they are the high bytes.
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

    @classmethod
    def rounded(cls, matrix: Tensor, plan: Tensor) -> Self:
        """From [rows, heads, padded, padded]."""
        # Channels differ in size by orders of magnitude, and so do groups. Without both, 8 bits nearly always do.
        coordinates = (matrix / matrix.abs().amax(2, keepdim=True)).abs().amax(3).bfloat16()
        matrix = matrix / coordinates[..., None]
        sizes = matrix.abs().amax(2, keepdim=True) / _LARGEST_ENTRY
        matrix = _invertible(matrix / sizes) * sizes
        channels = (matrix.abs().amax(2) / _LARGEST_ENTRY).bfloat16()
        return cls((matrix / channels[:, :, None]).round().to(torch.int8), coordinates, channels, plan)

    @property
    def stored(self) -> Tensor:
        heads = self.channels.shape[:-1]
        return torch.cat([part.reshape(*heads, -1).view(torch.int8) for part in self], -1)

    def matrix(self, dtype: torch.dtype) -> Tensor:
        return self.entries * self.coordinates[..., None].to(dtype) * self.channels[..., None, :].to(dtype)


class Allotted(Method):
    """For values, which have one mean a segment."""

    name = "allotted"
    is_allotted = has_byte_scales = True

    def page_rows(self, widths: np.ndarray) -> int:
        """For [heads, chunks] of bits."""
        return int(widths.sum()) + self.scale_rows(len(widths))

    def plan(self, widths: np.ndarray) -> Tensor:
        """From [..., heads, chunks] of bits, widest first. A dropped chunk points at its head's last row of codes."""
        sizes = np.concatenate([widths, np.full_like(widths[..., :1], not self.has_byte_scales)], -1)
        starts = sizes.reshape(*sizes.shape[:-2], -1).cumsum(-1).reshape(sizes.shape) - sizes
        rows, scale_rows = starts[..., :-1] - (widths == 0), starts[..., -1:]
        if self.has_byte_scales:
            scale_rows = 2 * scale_rows[..., -1:, :] + np.arange(widths.shape[-2])[:, None]
        columns = np.broadcast_arrays(widths, rows, scale_rows, np.maximum(2**widths - 2, 0))
        return torch.from_numpy(np.stack(columns, -1).astype(np.int32))

    def _scale_places(self, plan: Tensor) -> tuple[Tensor, Tensor]:
        """[..., 1]: the row of a head's scales, and the bit of each word that they start at."""
        place = plan[..., :1, SCALE_ROW]
        return place >> self.has_byte_scales, 8 * (place & self.has_byte_scales)

    def code_rows(self, plan: Tensor) -> Tensor:
        """[..., 2 * padded + 1]: the rows that `scaled_levels` reads."""
        rows = _coordinates(plan)[1]
        return torch.cat([rows, rows + 1, self._scale_places(plan)[0]], -1)

    def scaled_levels(self, plan: Tensor, words: Tensor, dtype: torch.dtype) -> Tensor:
        """A head's `code_rows`, [..., 2 * padded + 1, PAGE], to [..., PAGE, padded]."""
        bits, _, places = (x[..., None] for x in _coordinates(plan))
        low, high, scales = words.split(bits.shape[-2], -2)
        codes = (((low.int() & 0xFFFF) | (high.int() << 16)) >> places) & ((count := 2**bits) - 1)
        if self.has_byte_scales:
            scales = byte_scales.decoded(scales >> self._scale_places(plan)[1][..., None])
        else:
            scales = scales.view(torch.bfloat16)
        return (((codes.to(dtype) + 0.5) / count - 0.5) * scales).mT

    def fitted_basis(self, spectrum: Spectrum, widths: np.ndarray, seed: int) -> Basis:
        """For widths [rows, heads, chunks]. Chunks of one width are a group, which is rotated together."""
        device, heads = spectrum.basis.device, widths.reshape(-1, widths.shape[2]).tolist()
        bits = torch.from_numpy(widths).to(device).repeat_interleave(CHUNK, 2)
        matrix, importance = spectrum.levelled(bits)
        rotations = torch.stack([rotation([len(list(group)) for _, group in groupby(own)], seed) for own in heads])
        matrix = rotations.to(device).view(matrix.shape) @ matrix * _ranges(device)[bits, None]
        return Basis(Record.rounded(matrix, self.plan(widths).to(device)).stored, importance)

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
        spread = (z.square().sum(3, keepdim=True) / (bits > 0).sum(3, keepdim=True)).sqrt()
        spread = (byte_scales.coarse(spread) if self.has_byte_scales else spread).clamp_min(1e-30)
        codes = (z / (spread * steps) + midpoints - 0.5).ceil().nan_to_num().clamp_min(0).minimum(2 * midpoints)
        weighted = z * encoder.importance[:, :, None]
        scales = (weighted * z).sum(3) / (weighted * (codes - midpoints) * steps).sum(3).clamp_min(1e-30)

        scale_rows, scale_places = self._scale_places(encoder.plan[:, :, None])
        scales = byte_scales.encoded(scales) if self.has_byte_scales else scales.bfloat16().view(torch.int16).int()
        shifted, scales = codes.int() << places, scales[..., None] << scale_places
        words = shifted.new_zeros(len(z), z.shape[2], encoder.page_rows)
        for index, part in ((rows, shifted & 0xFFFF), (rows + 1, shifted >> 16), (scale_rows, scales)):
            words.scatter_add_(2, *(x.transpose(1, 2).flatten(2) for x in (index.long().expand_as(part), part)))
        return words[:, None].to(torch.int16)


class AllottedKeys(Allotted):
    name = "allotted keys"
    is_adaptive, has_byte_scales = True, False


# For keys and for values.
METHODS = (AllottedKeys(), Allotted())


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
