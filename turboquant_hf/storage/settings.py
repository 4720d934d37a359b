"""What a layer is told and has learnt, apart from its tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from turboquant_hf.format.layout import KEYS, VALUES
from turboquant_hf.kernels.tables import ENDLESS, Geometry, Side
from turboquant_hf.policy import pinning, schedule
from turboquant_hf.policy.allotting import Account
from turboquant_hf.policy.planning import Tally
from turboquant_hf.recipe import Recipe
from turboquant_hf.storage.history import run_pages
from turboquant_hf.storage.pool import Commons


@dataclass
class Settings:
    recipe: Recipe
    sliding_window: int = ENDLESS
    max_length: int | None = None  # with it, the layer gets fixed tables at the end of its first call
    reserves: bool = True  # and room for that many tokens
    is_latent: bool = False
    is_blind: bool = False  # attention has run without showing its queries
    has_queries: bool = False  # it has shown some
    oldest: int = 0  # what is stored before this position is no token, but filler
    horizon: int | None = None  # a crop may go back to this length, however far the sliding window has moved on
    most_budget: int = ENDLESS  # for a layer that is packed anew, since others may have spent what it saved
    account: Account = field(default_factory=Account)
    commons: Commons = field(default_factory=Commons)

    def geometry(self, forms: Sequence[Sequence[Any]]) -> Geometry:
        """For keys and values of these heads, widths and dtypes, if they were to begin packing now."""
        heads, widths, dtypes, *_ = zip(*forms, strict=True)
        layouts = schedule.layouts(self.recipe, heads, widths, self.sliding_window, self.is_latent, self.extra_key_bits)
        sides = [Side(*each) for each in zip(heads, widths, dtypes, layouts, strict=True)]
        return Geometry.of(sides, self.sliding_window, self.recipe.seed, self.recipe.skipped_attention)

    @property
    def extra_key_bits(self) -> int:
        return schedule.BLIND_KEY_BITS if self.is_blind and not self.has_queries else 0

    def packing_length(self, geometry: Geometry, end: int) -> int:
        return schedule.packing_length(self.recipe, geometry.width, end) if geometry.layouts else ENDLESS

    def log_size(self, geometry: Geometry, tally: Tally, capacity: int, is_packed: bool = True) -> int:
        if not geometry.layouts or self.extra_key_bits:
            return 0
        if geometry.is_adaptive and not is_packed:
            return schedule.first_log_size(self.recipe, geometry.width, capacity)
        return schedule.log_size(self.recipe, geometry.is_adaptive, tally.real + capacity, tally.until_fit - capacity)

    def mean_pages(self, geometry: Geometry) -> int:
        """No mean serves two runs."""
        return min(schedule.mean_pages(self.recipe), run_pages(geometry)) if geometry.is_allotted else 1

    def pins(self, length: int, sinks: int = 0) -> int:
        """For a row that is packed at this length."""
        return pinning.count(self.recipe, schedule.packing_end(self.recipe, length), sinks)

    def refined(self, geometry: Geometry, length: int) -> int:
        """Likewise. A key and its value share words, so they must be of one width."""
        is_possible = geometry.is_allotted and geometry.sides[KEYS].width == geometry.sides[VALUES].width
        return pinning.refined_count(self.recipe, schedule.packing_end(self.recipe, length)) * is_possible

    def visible_from(self, length: int) -> int:
        """The first position that the token after `length` others may see."""
        return max(length - self.sliding_window + 1, 0)

    def needed_from(self, length: int) -> int:
        return self.visible_from(length if self.horizon is None else min(length, self.horizon))
