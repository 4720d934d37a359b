"""When a row's basis is renewed: once the row has outgrown it, or on evidence that it no longer fits."""

import math

from torch import Tensor

from turboquant_hf.format.bases import Encoder
from turboquant_hf.format.layout import PAGE, Layout
from turboquant_hf.format.moments import SHRINKAGE, Moment, Sample, centred, page_covariance, toward_diagonal

# RoPE turns keys with position, so a fit is renewed each time a row has grown this much.
GROWTH = 4
# A fit reads packed history to reach so many keys, which spares keeping running sums.
FEWEST_KEYS = 1024
# Growth alone is no reason for a fit on fewer query vectors than these.
_FEWEST_QUERIES = 128
# A basis is renewed when its misfit is so many times what its fit foresaw. Ordinary text hardly ever gets there.
_WORSENING = 2.25
# Tokens that a basis is judged by.
_MOST_TOKENS = 256
# The share of their energy around a segment's mean that values may have in common.
_MOST_COMMON = 0.6
# Of a page's tokens on average, where scales are bytes. Those end near 2^16.
_LARGEST_SCALE = 2.0**8


def most_stretches(pages: int, has_grown: bool = False) -> int:
    """A row that holds so many pages, in so many stretches, opens no further segment."""
    return 6 + pages * PAGE // 8192 + has_grown * (1 + int(math.log(max(pages, 1), GROWTH)))


def are_scarce(queries: Sample) -> Tensor:
    """[batch]. Where there are none at all, none will come."""
    count = queries.valid.sum(1)
    return (count > 0) & (count < _FEWEST_QUERIES)


def _misfit(layout: Layout, encoder: Encoder, tokens: Tensor, queries: Tensor | None) -> tuple[Tensor, Tensor]:
    """[batch, heads]: the variance that rounding in a basis would add to logits, over the variance that they have.

    Every coordinate is taken at one width, and the unit is the codes' relative squared error, so bits do not enter.
    `tokens` is a covariance, and `queries` the second moment of scaled queries. Without it, directions matter alike.
    The second result is about the square of the scales that such tokens would get.
    """
    assert encoder.back is not None
    into, back = encoder.matrix[..., : layout.width, :], encoder.back[..., : layout.width]
    variances = encoder.importance.sqrt()  # which the basis has taken out of each group
    size = ((tokens @ into * into).sum(2) * variances).mean(2)
    noise = size * (((back if queries is None else back @ queries) * back).sum(3) / variances).sum(2)
    if queries is None:
        return noise / tokens.diagonal(dim1=2, dim2=3).sum(2), size
    # No fit trusts moments further than this. And noise well under one nat is harmless, however flat the logits.
    return noise / (1 + (toward_diagonal(tokens, SHRINKAGE) * toward_diagonal(queries, SHRINKAGE)).sum((2, 3))), size


def _have_left(centre: Tensor, offsets: Tensor, spread: Moment) -> Tensor:
    """[batch]. Values that are alike are rounded alike, and attention adds up such errors where others would cancel.

    A few tokens always seem alike, and no mean is nearer than bf16 allows.
    """
    common = (offsets.sum(2) / spread.samples[..., 0]).square().sum(2)
    energy = spread.matrix.diagonal(dim1=2, dim2=3).sum(2) + 1e-4 * centre.float().square().sum(2)
    return ((common / energy).nan_to_num().mean(1) > _MOST_COMMON) & (spread.samples.flatten() >= PAGE // 4)


def misfits(layout: Layout, encoder: Encoder, tokens: Sample, queries: Sample | None, centre: Tensor | None) -> Tensor:
    """[batch]: the rows whose bases do not suit their next pages. `centre` is their mean, unless each page has one."""
    if centre is None:
        spread = page_covariance(tokens, _MOST_TOKENS)
    else:
        spread = Moment.consuming(*(tokens := centred(centre, tokens, _MOST_TOKENS)))
    found, size = _misfit(layout, encoder, spread.matrix, Moment.of(queries).matrix if queries else None)
    is_worse = found.mean(1) > _WORSENING * encoder.importance.sqrt().mean(2).square().mean(1)
    if layout.method.has_byte_scales:
        is_worse |= size.amax(1) > _LARGEST_SCALE**2
    return is_worse if centre is None else is_worse | _have_left(centre, tokens.vectors, spread)
