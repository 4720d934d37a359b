"""When a row's basis is renewed: once the row has outgrown it, or on evidence that it no longer fits."""

import torch
from torch import Tensor

from turboquant_hf.fitting import SHRINKAGE, Moment, page_covariance, toward_diagonal
from turboquant_hf.layout import CHUNK, PAGE
from turboquant_hf.pages import Encoder, Pages
from turboquant_hf.queries import Sample

# RoPE turns keys with position, so a fit is renewed each time a row has grown this much.
GROWTH = 4
# A basis is renewed when its `misfit` is so many times what it was when fresh, but within these bounds.
# No fresh fit has more than 1, and ordinary text stays under the lower bound.
_WORSENING, _LEAST_MISFIT, _MOST_MISFIT = 3, 0.7, 2
# Evidence adds no basis to a row that holds this many, and one more for each so many packed tokens.
_FREE_BASES, _TOKENS_A_BASIS = 6, 2048
# Keys that a basis is judged by.
_MOST_KEYS = 512


def misfit(pages: Pages, encoder: Encoder, keys: Tensor, queries: Tensor | None) -> Tensor:
    """[batch, heads]: the variance that the last basis would add to logits, over the variance that they have.

    The unit is the codes' relative squared error, so bits do not enter. `keys` is a covariance, and
    `queries` the second moment of scaled queries. Without it, every direction matters alike.
    """
    layout = pages.layout
    into, back = encoder.matrix[..., : layout.width, :], pages.basis(-1)[:, :, : layout.padded].float()
    size = (keys @ into * into).mean(3).sum(2)  # of a coded coordinate, which sets the error of them all
    reach = ((back if queries is None else back @ queries) * back).sum(3).unflatten(2, (-1, CHUNK)).sum(3)
    errors = [4.0**-bits for bits in layout.bits]
    noise = size * (reach @ torch.tensor(errors, device=size.device)) * (len(errors) / sum(errors))
    if queries is None:
        return noise / keys.diagonal(dim1=2, dim2=3).sum(2)
    # No fit trusts moments further than this. And noise well under one nat is harmless, however flat the logits.
    return noise / (1 + (toward_diagonal(keys, SHRINKAGE) * toward_diagonal(queries, SHRINKAGE)).sum((2, 3)))


def misfit_rows(
    pages: Pages, encoder: Encoder, keys: Tensor, valid: Tensor, queries: Sample | None, scale: float
) -> Tensor:
    """[batch]: the rows that need, and may have, a new basis for their next pages.

    `keys` [batch, heads, tokens, width] are those pages, of which `valid` [batch, tokens] count.
    """
    key_moment = page_covariance(keys, valid, pages.layout, _MOST_KEYS).matrix
    query_moment = Moment.of(*queries).matrix * scale**2 if queries else None
    bases = 1 + pages.choices.diff().count_nonzero(1)
    has_room = bases < _FREE_BASES + pages.count * PAGE // _TOKENS_A_BASIS
    fresh = encoder.importance.sqrt().mean(2).square().mean(1)
    most = (_WORSENING * fresh).clamp(_LEAST_MISFIT, _MOST_MISFIT)
    return has_room & (misfit(pages, encoder, key_moment, query_moment).mean(1) > most)
