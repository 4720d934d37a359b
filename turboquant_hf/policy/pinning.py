"""Which packed tokens also stay exact, and which next ones are refined.

A few tokens draw most of a head's attention, and not only the first ones. Their rounding error
averages with no other's, so it is most of a cache's loss.

The candidates are the refined pins, the exact ones, and then those that are about to be packed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from turboquant_hf.format.moments import Sample, keep
from turboquant_hf.format.refined import MOST_PAGE_BITS
from turboquant_hf.recipe import Recipe

# A sequence's first tokens are attention sinks in most models, and are always pinned.
FIRST_TOKENS = 4
# Each further document in a row has sinks of its own, and brings as many pins, up to this total.
MOST_PINS = 256
# Where bits are allotted, pins beyond the early ones come with length, or they would outweigh what packing saves.
_EARLY_PINS, _TOKENS_A_PIN = 16, 32
# Refined ones take half the bytes, and so come twice as fast, in batches of so many.
_REFINED_AT_ONCE = 16
# Query vectors a head that pins are chosen by.
QUERIES = 96
# Logits computed at once, since a long prompt has many candidates.
MOST_LOGITS = 2**23


class Pins(NamedTuple):
    """Each is [batch, heads, pins]."""

    positions: Tensor  # -1 where there were too few tokens to pin
    sources: Tensor  # where each was among the candidates
    scores: Tensor


def count(recipe: Recipe, packed: int, sinks: int) -> int:
    """The pins of a row with so many sinks. Growing by powers of two keeps rows alike, and so in one batch."""
    pinned = min(recipe.pinned, max(packed // _TOKENS_A_PIN, _EARLY_PINS)) if recipe.is_allotted else recipe.pinned
    if not pinned or sinks <= FIRST_TOKENS:
        return pinned
    return min(1 << (pinned + FIRST_TOKENS * (sinks - FIRST_TOKENS) - 1).bit_length(), MOST_PINS)


def refined_count(recipe: Recipe, packed: int) -> int:
    """For a row whose bits are allotted."""
    earned = 2 * max(packed // _TOKENS_A_PIN - _EARLY_PINS, 0) // _REFINED_AT_ONCE * _REFINED_AT_ONCE
    return min(earned, recipe.refined) * (recipe.mean_bits <= MOST_PAGE_BITS)


def attention(keys: Sequence[Tensor], usable: Tensor, queries: Sample) -> Tensor:
    """The mean weight that each candidate gets, if the scaled queries attend to those that are `usable` alone.

    The keys come in parts, which are joined a few heads at a time.
    """
    shares = queries.valid[:, None, None].float() / queries.valid.shape[1]
    step = max(MOST_LOGITS // (queries.valid.numel() * usable.shape[2]), 1)
    parts = zip(*(x.split(step, 1) for x in (queries.vectors, usable, *keys)), strict=True)
    weights = (
        (q @ keep(torch.cat(k, 2).float(), own).mT).add_(torch.where(own, 0, -1e30)[:, :, None]).softmax(-1)
        for q, own, *k in parts
    )
    return torch.cat([shares @ each for each in weights], 1)[:, :, 0].nan_to_num()


def quietness(values: Tensor) -> Tensor:
    """A stand-in for `attention` without queries: heads park attention on tokens with small values."""
    return (1 / (1 + values.norm(dim=-1).float())).nan_to_num()


def running(scores: Tensor, earlier: Tensor, is_sink: Tensor) -> Tensor:
    """Averaged with the pins' `earlier` ones. `is_sink` [batch, new candidates] marks those that always win."""
    held = earlier.shape[2]
    fresh = scores[..., held:].masked_fill(is_sink[:, None], torch.inf)
    return torch.cat([(scores[..., :held] + earlier) / 2, fresh], 2)


def best(positions: Tensor, usable: Tensor, scores: Tensor, count: int) -> Pins:
    scores, sources = scores.masked_fill(~usable, -torch.inf).topk(min(count, scores.shape[2]))
    return Pins(positions.gather(2, sources).masked_fill(scores < 0, -1), sources, scores.clamp_min(0))


def gather(vectors: Tensor, index: Tensor) -> Tensor:
    return vectors.gather(2, index[..., None].expand(-1, -1, -1, vectors.shape[3]))
