"""Opening a segment for one row of a batch: the tokens that its method is shown, and where the result is kept."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from turboquant_hf.format import allotted
from turboquant_hf.format.fitted import MOST_TOKENS, Spectrum
from turboquant_hf.format.layout import KEYS, PAGE, VALUES, pages_for
from turboquant_hf.format.method import Fit
from turboquant_hf.format.moments import Moment, Sample, covariance, mean, page_covariance
from turboquant_hf.kernels import reference
from turboquant_hf.policy import allotting, pinning, queries, refitting, schedule, sensitivity
from turboquant_hf.policy.queries import Observation
from turboquant_hf.policy.visibility import is_same, or_all
from turboquant_hf.storage.batches import Job
from turboquant_hf.storage.history import RUN_PAGES, Frame, Segment
from turboquant_hf.storage.pool import Block
from turboquant_hf.storage.tails import Tails


class Fitting:
    """One job of a batch. `is_real` and `is_typical` are [1, waiting tokens]."""

    def __init__(self, job: Job, tails: Tails, is_real: Tensor, is_typical: Tensor, queries: Sample | None) -> None:
        self.job, self.layer, self.tails, self.queries = job, job.layer, tails, queries
        row, start = job.row, job.row.history.end
        # The latest pages that a query may still see, with packed ones if the waiting tokens are too few.
        first = max(min(start, job.length - refitting.FEWEST_KEYS), job.layer.settings.visible_from(job.length))
        first = max(first // PAGE * PAGE, min(pages_for(row.tally.typical_since) * PAGE, start))
        self.start, self.first = start, max(first, row.history.first * PAGE)
        self.waiting_typical = is_typical
        self.is_real, self.is_typical = (pad(x, (start - self.first, 0), value=True) for x in (is_real, is_typical))

    def _tokens(self, side: int) -> Tensor:
        """[1, heads, tokens, width], from `first` on."""
        row, vectors = self.job.row, self.tails.recent(side, max(self.start, self.first), self.job.length)
        if self.first >= self.start:
            return vectors
        past = vectors.new_zeros(1, vectors.shape[1], self.start - self.first, vectors.shape[3])
        lengths = torch.full((1, 1), self.start, device=self.layer.device)
        tables = self.layer.tables_for([row._replace(history=row.history.since(self.first))], lengths)
        # By the reference: for so few tokens, a kernel would not repay its compilation in mid-generation.
        reference.dequantize(tables, side, self.first, 0, past)
        return torch.cat([past, vectors], 2)

    def _pages(self, vectors: Tensor, skipped: int = 0) -> Sample:
        stop = max(vectors.shape[2] // PAGE, 1) * PAGE
        return Sample(vectors[:, :, skipped:stop], or_all(self.is_typical[:, skipped:stop]))

    def _waiting(self, side: int) -> Sample:
        vectors = self.tails.recent(side, self.start, self.job.length)
        return Sample(vectors[:, :, -MOST_TOKENS:], or_all(self.waiting_typical[:, -MOST_TOKENS:]))

    def _moment(self, vectors: Tensor, measure: Callable[[Sample, int], Moment]) -> Moment:
        """Packed tokens have lost what their fit dropped, so the waiting ones count for at least half."""
        whole, packed = measure(self._pages(vectors), MOST_TOKENS), pages_for(self.start - self.first) * PAGE
        if packed <= 0 or vectors.shape[2] < packed + PAGE:
            return whole
        fresh = measure(self._pages(vectors, packed), MOST_TOKENS)
        return whole._replace(matrix=(whole.matrix + fresh.matrix) / 2)

    def _frame(self, fit: Fit) -> Frame[Block]:
        pool = self.layer.pool
        return Frame(
            None if fit.mean is None else pool.store([fit.mean])[0], *(pool.store(fit.basis) if fit.basis else ())
        )

    def _at_stated_widths(self, side: int) -> Frame[Block]:
        heads, _, _, layout = self.layer.geometry.sides[side]
        if not layout:
            return Frame()
        tokens = self._pages(self._tokens(side)) if layout.method.is_adaptive else self._waiting(side)
        fit = layout.method.fit(layout, tokens, self.queries if side == KEYS else None, self.layer.geometry.seed)
        if fit.mean is None and not layout.method.is_adaptive:
            fit = fit._replace(mean=tokens.vectors.new_zeros(heads, layout.padded, dtype=torch.bfloat16))
        return self._frame(fit)

    def _weights(self, pair: list[Tensor], moments: list[Moment], seen: Observation | None) -> np.ndarray | None:
        parts, job, settings = self.tails.parts, self.job, self.layer.settings
        latest = queries.latest(parts.log[0], job.length, seen, job.place, sensitivity.QUERIES)
        if not (self.queries and len(latest[1])):
            return None
        own = torch.arange(self.first, job.length, dtype=torch.int32, device=self.layer.device).where(self.is_real, -1)
        pins = parts.pins[0].where(parts.pins[0] < self.first, -1)
        positions = torch.cat([pins, own.expand(len(pins), -1)], 1)
        keys, values = (torch.cat([parts[side][0, :, : pins.shape[1]], x[0]], 1) for side, x in enumerate(pair))
        is_held = (positions >= 0)[..., None]
        tokens = sensitivity.Tokens(keys.where(is_held, 0), values.where(is_held, 0), positions)
        pinned = pinning.count(settings.recipe, schedule.packing_end(settings.recipe, job.length), 0)
        exact = (settings.sliding_window, settings.recipe.window, pinned)
        return sensitivity.weights(tokens, *latest, [x.matrix[0] for x in moments], *exact).cpu().numpy()

    def _budget(self, worths: np.ndarray, is_weighed: bool, key_chunks: int) -> int:
        """A row keeps the budget of its first fit, since only then are all layers fitted together."""
        settings, heads = self.layer.settings, len(worths)
        if earlier := self.job.row.history.segment:
            return sum(earlier.page_rows) - 2 * heads
        if is_weighed:
            return settings.account.budget(self.job.place, self.job.length, worths, settings.recipe.mean_bits)
        return int(settings.recipe.mean_bits * worths[..., 0].size) + settings.extra_key_bits * heads * key_chunks

    def _allotted(self, seen: Observation | None) -> Segment[Block]:
        settings, pair = self.layer.settings, [self._tokens(side) for side in (KEYS, VALUES)]
        centre = mean(*self._waiting(VALUES))
        moments = [self._moment(pair[KEYS], page_covariance), self._moment(pair[VALUES], partial(covariance, centre))]
        metrics = (self.queries and Moment.of(self.queries), None)
        spectra = [Spectrum.of(*each, allotted.TRUST) for each in zip(moments, metrics, strict=True)]
        importance, weights = [x.chunk_importance.cpu().numpy() for x in spectra], self._weights(pair, moments, seen)
        worths = allotting.worth(importance, weights, settings.recipe.mean_bits, settings.extra_key_bits)
        key_chunks = importance[KEYS].shape[1]
        widths = np.hsplit(
            allotting.widths(worths, self._budget(worths, weights is not None, key_chunks)), [key_chunks]
        )
        bases = (allotted.fitted_basis(*each, self.layer.geometry.seed) for each in zip(spectra, widths, strict=True))
        frames = (self._frame(Fit(*each)) for each in zip((None, centre[0]), bases, strict=True))
        return Segment(tuple(frames), page_rows=tuple(map(allotted.page_rows, widths)))

    def segment(self, seen: Observation | None) -> Segment[Block]:
        if self.layer.geometry.is_allotted:
            return self._allotted(seen)
        return Segment(tuple(map(self._at_stated_widths, (KEYS, VALUES))))


def blank_segments(job: Job, tails: Tails, index: int, hidden: Iterable[range]) -> dict[range, Segment[Block]]:
    """Of each run of hidden pages, those at its start that repeat one token, and that token as a segment."""
    layer, history, found = job.layer, job.row.history, {}
    layouts = {side: layout for side, (*_, layout) in enumerate(layer.geometry.sides) if layout}
    for pages in hidden:
        vectors = {side: tails.recent(side, pages[0] * PAGE, pages.stop * PAGE)[index] for side in layouts}
        # Padding that comes in chunks goes on in one segment.
        if history.runs and history.end == pages[0] * PAGE and history.runs[-1].segment.is_blank:
            segment = history.runs[-1].segment
        else:
            means = {
                side: pad(x[:, 0], (0, layouts[side].padded - x.shape[2])).bfloat16() for side, x in vectors.items()
            }
            frames = (Frame(*layer.pool.store([means[side]])) if side in means else Frame() for side in range(2))
            segment = Segment(tuple(frames), is_blank=True)
        same = []
        for side, x in vectors.items():
            mean = segment.frames[side].mean
            assert mean
            token = mean.tensor[:, None, : x.shape[2]]
            same.append(torch.cat([is_same(part, token).all(0) for part in x.split(RUN_PAGES * PAGE, 1)]))
        if count := int(torch.stack(same).all(0).cumprod(0).sum()) // PAGE:
            found[pages[:count]] = segment
    return found
