"""The most bytes that one row holds in one layer, for text that brings no refits but those of growth."""

import math
from typing import NamedTuple

from turboquant_hf.format.allotted import Record
from turboquant_hf.format.layout import KEYS, PAGE, Layout, pages_for
from turboquant_hf.format.notes import LOG_SPACING
from turboquant_hf.kernels.tables import PAGE_WORDS, ROW_WORDS, SPLIT_WORDS, Geometry
from turboquant_hf.policy import schedule
from turboquant_hf.policy.refitting import GROWTH
from turboquant_hf.storage.pool import ROW_BYTES
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.tails import Form, TailShape


def _whole_rows(nbytes: int) -> int:
    return -(-nbytes // ROW_BYTES) * ROW_BYTES


def has_own_basis(layout: Layout) -> bool:
    """For each head and segment. Otherwise the whole cache shares one."""
    return layout.method.is_allotted or layout.method.is_adaptive or len(layout.method.rotated_chunks(layout)) > 1


def basis_bytes(layout: Layout) -> tuple[int, int]:
    """Of the parts of one head's `Basis`."""
    matrix = sum(Record.sizes(layout.padded)) if layout.method.is_allotted else 2 * layout.columns * layout.padded
    return matrix, 4 * layout.padded


class Bounds(NamedTuple):
    settings: Settings
    geometry: Geometry

    @property
    def first_fit(self) -> int:
        return self.settings.packing_length(self.geometry, 0)

    def _page(self) -> int:
        total, settings = 8 * (PAGE_WORDS + SPLIT_WORDS), self.settings
        for side, (heads, _, _, layout) in enumerate(self.geometry.sides):
            if layout:
                bits = (
                    settings.recipe.mean_bits + settings.extra_key_bits * (side == KEYS)
                ) * layout.method.is_allotted
                total += math.ceil((layout.page_rows(heads) + heads * bits * len(layout.bits)) * ROW_BYTES)
                total += _whole_rows(2 * heads * layout.padded) * layout.method.is_adaptive
        return total

    def _segment(self) -> int:
        total = 0
        for heads, _, _, layout in self.geometry.sides:
            if layout and not layout.method.is_adaptive:
                total += _whole_rows(2 * heads * layout.padded)
            if layout and has_own_basis(layout):
                total += sum(_whole_rows(heads * part) for part in basis_bytes(layout))
        return total

    def _segments(self, length: int, ahead: int = 0) -> int:
        """Once `ahead` more tokens are packed. Fits come soonest, and so are most, when tokens come one at a time."""
        segments, fitted_on, end = 1, self.first_fit, schedule.packing_end(self.settings.recipe, length) + ahead
        while self.geometry.is_adaptive and (fitted_on := GROWTH * fitted_on + 1) <= end:
            segments += 1
        # A window reaches over one fit at most, but for the earliest, which come faster.
        return min(segments, 2) if length > 2 * self.settings.sliding_window else segments

    def history(self, length: int) -> int:
        """Of pages and segments."""
        if length < self.first_fit:
            return 0
        recipe, window = self.settings.recipe, self.settings.sliding_window
        pages = min(schedule.packing_end(recipe, length) // PAGE, pages_for(window - recipe.window) + 1)
        return pages * self._page() + self._segments(length) * self._segment()

    def tail(self, length: int, is_decoding: bool) -> int:
        """After a long prompt, or else with the room and the queries that steps need."""
        recipe, window, is_packed = self.settings.recipe, self.settings.sliding_window, length >= self.first_fit
        forms = tuple(Form(*side[:3], bool(side.layout)) for side in self.geometry.sides)
        exact = min(length, window + schedule.slack(window, is_fixed=False))
        recent = length - schedule.packing_end(recipe, length) * is_packed
        capacities = [
            schedule.capacity(recipe, recent if form.packs else exact, form.packs, is_packed, False, not is_decoding)
            for form in forms
        ]
        is_adaptive = self.geometry.is_adaptive
        log_size = schedule.log_size(recipe, is_adaptive, length + PAGE, -math.inf if is_decoding else math.inf)
        if is_adaptive and not is_packed:
            log_size = schedule.first_log_size(recipe, self.geometry.width, max(capacities))
        pins, refined = self.settings.pins(length) * is_packed, self.settings.refined(self.geometry, length) * is_packed
        shape = TailShape(forms, tuple(capacities), pins, log_size * bool(self.geometry.layouts), refined)
        return 2 * shape.spec[0][0] + 8 * (ROW_WORDS + forms[KEYS].heads + 2)

    def _late_queries(self, length: int) -> int:
        """A short last chunk's are kept when a fit is near. Unless the earliest is, such a row has a segment fewer."""
        if length < self.first_fit or not self.geometry.is_adaptive:
            return 0
        heads, width, *_ = self.geometry.sides[KEYS]
        log, segments = 2 * heads * width * (schedule.LONG_PROMPT // LOG_SPACING + 1), self._segments(length)
        if segments < self._segments(length, LOG_SPACING * schedule.FIT_QUERIES + self.settings.recipe.window + PAGE):
            return log
        return max(log - self._segment(), 0) * (segments > 1)

    def _shared_means(self, length: int) -> int:
        """What those save at least. A long chunk packs two pages or three, and the last chunk may pack one."""
        heads, _, _, layout = self.geometry.sides[KEYS]
        if length < self.first_fit or not layout or self.settings.mean_pages(self.geometry) == 1:
            return 0
        pages = schedule.packing_end(self.settings.recipe, length) // PAGE
        return (pages - 1) // 3 * _whole_rows(2 * heads * layout.padded)

    def after_prompt(self, length: int) -> int:
        history = self.history(length) - self._shared_means(length)
        return history + self.tail(length, is_decoding=False) + self._late_queries(length)

    def while_decoding(self, start: int, length: int) -> int:
        """At any length between these two. A row is larger just before its first fit than after."""
        before = self.tail(min(length, self.first_fit - 1), is_decoding=True) if start < self.first_fit else 0
        fullest = min(length, max(start, 2 * self.settings.sliding_window))
        return max(before, max(map(self.history, (fullest, length))) + self.tail(length, is_decoding=True))
