"""When a row's basis is renewed: once the row has outgrown it, or on evidence that it no longer fits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from turboquant_hf.format.bases import Basis, Encoder
from turboquant_hf.format.layout import CHUNK, PAGE, Layout
from turboquant_hf.format.moments import SHRINKAGE, Moment, Sample, page_covariance, toward_diagonal

# RoPE turns keys with position, so a fit is renewed each time a row has grown this much.
GROWTH = 4
# A fit reads packed history to reach so many keys, which spares keeping running sums.
FEWEST_KEYS = 1024
# A basis is renewed when its misfit is so many times what its fit foresaw. Ordinary text hardly ever gets there.
_WORSENING = 1.75
# Keys that a basis is judged by.
_MOST_KEYS = 512
# What growth alone can add to `most_stretches`, in a row of any length.
GROWTH_STRETCHES = 16


def most_stretches(pages: int) -> int:
    """A row that holds so many opens no further segment, unless it has outgrown its basis."""
    return 6 + pages * PAGE // 2048


def _misfit(layouts: Sequence[Layout], basis: Basis, encoder: Encoder, keys: Tensor, queries: Tensor | None) -> Tensor:
    """[batch, heads]: the variance that a basis would add to logits, over the variance that they have.

    The unit is the codes' relative squared error, so bits do not enter. `keys` is a covariance, and
    `queries` the second moment of scaled queries. Without it, every direction matters alike.
    """
    width, padded = layouts[0].width, layouts[0].padded
    into, back = encoder.matrix[..., :width, :], basis.matrix[:, :, :padded, :width].float()
    size = (keys @ into * into).mean(3).sum(2)  # of a coded coordinate, which sets the error of them all
    reach = ((back if queries is None else back @ queries) * back).sum(3).unflatten(2, (-1, CHUNK)).sum(3)
    errors = 4.0 ** -torch.tensor([[layout.bits] for layout in layouts], dtype=torch.float32, device="cpu")
    shares = (errors / errors.mean(2, keepdim=True)).to(size.device, non_blocking=True)
    noise = size * (reach * shares).sum(2)
    if queries is None:
        return noise / keys.diagonal(dim1=2, dim2=3).sum(2)
    # No fit trusts moments further than this. And noise well under one nat is harmless, however flat the logits.
    return noise / (1 + (toward_diagonal(keys, SHRINKAGE) * toward_diagonal(queries, SHRINKAGE)).sum((2, 3)))


def misfits(layouts: Sequence[Layout], basis: Basis, encoder: Encoder, keys: Sample, queries: Sample | None) -> Tensor:
    """[batch]: the rows whose bases do not suit their next pages of keys. Layouts may differ in their bits."""
    key_moment, query_moment = page_covariance(keys, _MOST_KEYS).matrix, Moment.of(queries).matrix if queries else None
    fresh = basis.importance.sqrt().mean(2).square().mean(1)
    return _misfit(layouts, basis, encoder, key_moment, query_moment).mean(1) > _WORSENING * fresh
