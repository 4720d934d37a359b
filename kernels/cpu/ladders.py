"""Stated widths in bytes: each level becomes the nearest rung of an even ladder, which one shuffle looks up.

A rung is then multiplied as an allotted code of three more bits would be. The ladder's height goes into the query, or
into the result.
"""

from typing import NamedTuple

import numpy as np
import torch

from turboquant_hf.format.constants import constant
from turboquant_hf.format.layout import CHUNK, Group, Layout, plan_of

# By bits: enough that their error is lost in the code's own. Two levels are evenly spaced as they are.
RUNGS = (1, 2, 32, 64, 128)


class Ladders(NamedTuple):
    rungs: dict[int, list[int]]  # by bits, for each code
    heights: torch.Tensor  # [columns] bf16
    plan: torch.Tensor  # [chunks, 4] int32, as an allotted head's


def suit(layout: Layout) -> bool:
    """A shuffle reads a table of 16 bytes, so four bits are the most."""
    return layout.method.is_scalar and 0 < layout.bits[0] < len(RUNGS)


def _fitted(layout: Layout, group: Group) -> tuple[float, list[int]]:
    """Of the heights that bf16 has, the one whose rungs lie nearest."""
    levels, count = layout.codebook(group), RUNGS[group.bits]
    least = 2 * levels[-1] * count / (count - 1)
    heights = torch.from_numpy(least * np.linspace(1, 1.5, 128)).bfloat16().double().numpy()[:, None]
    rungs = np.floor((levels / heights + 0.5) * count).clip(0, count - 1)
    errors = (((rungs + 0.5) / count - 0.5) * heights - levels) ** 2
    best = (errors @ np.exp(-(levels**2) / 2)).argmin()
    return heights[best, 0], rungs[best].astype(int).tolist()


@constant
def of(layout: Layout) -> Ladders:
    fits = {group: _fitted(layout, group) for group in layout.groups}
    heights = [height for group, (height, _) in fits.items() for _ in range(group.chunks * CHUNK)]
    return Ladders(
        {group.bits: rungs for group, (_, rungs) in fits.items()},
        torch.tensor(heights, dtype=torch.bfloat16, device="cpu"),
        torch.from_numpy(plan_of(layout.groups)),
    )
