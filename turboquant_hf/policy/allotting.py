"""Where a row's bits go: each to the chunk whose error in attention's output it lowers most.

Budgets count rows of a page, which is one bit for each coordinate of one chunk.
"""

from dataclasses import dataclass, field

import numpy as np

from turboquant_hf.format.codebooks import EVEN_ERRORS, MAX_BITS

# By bits, an unbiased code's error over the variance. A dropped chunk counts for more than 1: it never averages out.
_ERRORS = np.array([1.5, *(error / (1 - error) for error in EVEN_ERRORS[1:])])
_SAVINGS = np.log(-np.diff(_ERRORS))
# Samples miss the rare queries that a key matters most to.
_KEY_WEIGHT = 2
# The prompt may mislead. So each weight is raised by this share of the layer's median,
_IDLE_WEIGHT = 0.1
# and each side of each head is sure of this share of the bits that the recipe has above that many.
_SURE_SHARE, _SURE_ABOVE = 0.75, 1.5
# Bits a coordinate that a layer may have more, or fewer, than the recipe.
REACH = 1


def _with_sure_bits(worths: np.ndarray, bits: float) -> np.ndarray:
    """Of one side. If those bits go round, no chunk is dropped, and with it what a rare token may have there."""
    heads, chunks, _ = worths.shape
    sure = max(int(_SURE_SHARE * (bits - _SURE_ABOVE) * chunks), 1)
    own = np.where((np.arange(MAX_BITS) == 0) & (sure >= chunks), np.inf, worths).reshape(heads, -1)
    np.put_along_axis(own, np.argsort(-own, 1, kind="stable")[:, :sure], np.inf, 1)
    return own.reshape(worths.shape)


def worth(importance: list[np.ndarray], weights: np.ndarray | None, bits: float, extra_key_bits: int) -> np.ndarray:
    """[heads, both sides' chunks, MAX_BITS]: the logarithm of the error that each further bit removes.

    `importance` has each side's [heads, chunks], and `weights` is [2, heads], or None if no query was seen.
    """
    keys, values = (np.log(side + 1e-30) for side in importance)
    if weights is None:
        # Queries often look where keys hardly vary, so the keys' own spectrum is only half believed.
        keys = (keys - keys.mean(1, keepdims=True)) / 2 + values.mean() + np.log(4) * (1 + extra_key_bits)
    else:
        weights = weights * [[_KEY_WEIGHT], [1]]
        key_weights, value_weights = np.log(weights + _IDLE_WEIGHT * np.median(weights) + 1e-30)[..., None]
        keys, values = keys + key_weights, values + value_weights
    return np.concatenate([_with_sure_bits(side[..., None] + _SAVINGS, bits) for side in (keys, values)], 1)


def widths(worths: np.ndarray, budget: int) -> np.ndarray:
    """[heads, both sides' chunks]. Each side's come widest first, since its chunks are in order of importance."""
    best = np.argsort(-worths, axis=None, kind="stable")[: max(budget, int(np.isposinf(worths).sum()))]
    return np.bincount(best // MAX_BITS, minlength=worths[..., 0].size).reshape(worths.shape[:2])


def _demand(worths: list[np.ndarray], later: int, funds: float) -> int:
    """The last layer's, at the price that would use up the funds if so many later layers were like these."""
    seen = np.concatenate(worths)
    is_own = np.argsort(-seen, kind="stable") >= len(seen) - len(worths[-1])
    return int(is_own[np.cumsum(is_own + later / len(worths)) <= funds + 1e-6].sum())


@dataclass
class _Pass:
    """One row's first fit, on its way through the layers."""

    facts: tuple[object, ...]
    last: int = -1
    saved: float = 0
    worths: list[np.ndarray] = field(default_factory=list)


@dataclass
class Account:
    """A layer's place among those with its recipe, which pass on the bits that they have no good use for.

    Layers are packed one after another, so none knows what later ones will want. It spends only what earlier ones
    have saved, and the total holds even if the later ones never run.
    """

    index: int = 0
    layers: int = 1
    passes: dict[int, _Pass] = field(default_factory=dict)  # by row, and shared with the other layers

    def budget(self, row: int, length: int, worths: np.ndarray, bits: float) -> int:
        chunks, later, facts = worths[..., 0].size, self.layers - self.index - 1, (length, worths.shape)
        current, fair = self.passes.pop(row, None), bits * chunks
        if not current or current.facts != facts or current.last >= self.index:
            current = _Pass(facts)
        current.worths.append(worths.ravel())
        wanted = _demand(current.worths, later, current.saved + fair * (later + 1))
        least = max(fair - REACH * chunks, int(np.isposinf(worths).sum()))
        budget = int(min(max(wanted, least), fair + min(current.saved, REACH * chunks)) + 1e-6)
        current.last, current.saved = self.index, current.saved + fair - budget
        if later:
            self.passes[row] = current
        return budget


def link(accounts: list[Account]) -> None:
    for index, account in enumerate(accounts):
        account.index, account.layers, account.passes = index, len(accounts), accounts[0].passes
