"""Opening segments: the tokens that a method is shown, and where the result is kept."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from turboquant_hf.format import allotted, byte_scales
from turboquant_hf.format.bases import Basis
from turboquant_hf.format.fitted import Spectrum, most_tokens
from turboquant_hf.format.layout import KEYS, PAGE, VALUES, pages_for
from turboquant_hf.format.method import Fit
from turboquant_hf.format.moments import Moment, Sample, covariance, keep, mean, page_covariance
from turboquant_hf.kernels import reference
from turboquant_hf.policy import allotting, queries, refitting, sensitivity
from turboquant_hf.policy.queries import Observation
from turboquant_hf.policy.schedule import STEP_TOKENS
from turboquant_hf.policy.visibility import is_same, or_all
from turboquant_hf.storage.batches import Job
from turboquant_hf.storage.history import RUN_PAGES, Frame, Segment
from turboquant_hf.storage.pool import Block
from turboquant_hf.storage.tails import Tails


def first_token(job: Job) -> int:
    """A fit reads the latest pages that a query may still see, and packed ones if the waiting tokens are too few."""
    row, start = job.row, job.row.history.end
    first = max(min(start, job.length - refitting.FEWEST_KEYS), job.layer.settings.visible_from(job.length))
    return max(first // PAGE * PAGE, min(pages_for(row.tally.typical_since) * PAGE, start), row.history.first * PAGE)


def _frame(job: Job, fit: Fit) -> Frame[Block]:
    pool = job.layer.pool
    return Frame(None if fit.mean is None else pool.store([fit.mean])[0], *(pool.store(fit.basis) if fit.basis else ()))


def _widths(job: Job, importance: list[np.ndarray], weights: np.ndarray | None) -> np.ndarray:
    """A row keeps the budget of its first fit, since only then are all layers fitted together."""
    settings, bits = job.layer.settings, job.layer.settings.recipe.mean_bits
    weights = weights if weights is not None and 0 < weights.sum() < np.inf else None
    worths = allotting.worth(importance, weights, bits, settings.extra_key_bits)
    if earlier := job.row.history.segment:
        budget = earlier.budget
    elif weights is not None:
        budget = settings.account.budget(job.place, job.length, worths, bits)
    else:
        budget = int(bits * worths[..., 0].size) + settings.extra_key_bits * importance[KEYS].size
    return allotting.widths(worths, min(budget, settings.most_budget))


class Fitting:
    """Jobs of a batch that have one geometry and one `first_token`. The flags are [jobs, waiting tokens]."""

    def __init__(
        self,
        jobs: Sequence[Job],
        tails: Tails,
        is_real: Tensor,
        is_typical: Tensor,
        queries: Sample | None,
        seen: Observation | None,
    ) -> None:
        self.seen = seen
        self.jobs, self.tails, self.queries, self.waiting_typical = jobs, tails, queries, is_typical
        self.layer, self.length = jobs[0].layer, jobs[0].length
        self.start, self.first = jobs[0].row.history.end, first_token(jobs[0])
        self.is_real, self.is_typical = (
            pad(x, (self.start - self.first, 0), value=True) for x in (is_real, is_typical)
        )

    def _tokens(self, sides: Sequence[int]) -> list[Tensor]:
        """For each side, [jobs, heads, tokens, width] from `first` on."""
        waiting = [self.tails.recent(side, max(self.start, self.first), self.length) for side in sides]
        if self.first >= self.start:
            return waiting
        both = [pad(x, (0, 0, self.start - self.first, 0)) for x in waiting]
        lengths = torch.full((1, 1), self.start, device=self.layer.device)
        # For so few tokens, a kernel would not repay its compilation in mid-generation.
        reader = self.layer.backend if self.seen and self.seen.tokens > STEP_TOKENS else reference
        for index, job in enumerate(self.jobs):
            tables = job.layer.tables_for([job.row._replace(history=job.row.history.since(self.first))], lengths)
            for side, out in zip(sides, both, strict=True):
                reader.dequantize(tables, side, self.first, 0, out[index, None, :, : self.start - self.first])
        return both

    def _pages(self, vectors: Tensor, skipped: int = 0) -> Sample:
        stop = max(vectors.shape[2] // PAGE, 1) * PAGE
        return Sample(vectors[:, :, skipped:stop], or_all(self.is_typical[:, skipped:stop]))

    def _waiting(self, side: int) -> Sample:
        vectors = self.tails.recent(side, self.start, self.length)
        latest = slice(-2 * most_tokens(vectors.shape[3]), None)
        return Sample(vectors[:, :, latest], or_all(self.waiting_typical[:, latest]))

    def _moment(self, vectors: Tensor, measure: Callable[[Sample, int], Moment]) -> Moment:
        """Packed tokens have lost what their fit dropped, so the waiting ones count for at least half."""
        most, packed = most_tokens(vectors.shape[3]), pages_for(self.start - self.first) * PAGE
        whole = measure(self._pages(vectors), most)
        if packed <= 0 or vectors.shape[2] < packed + PAGE:
            return whole
        fresh = measure(self._pages(vectors, packed), most)
        return whole._replace(matrix=(whole.matrix + fresh.matrix) / 2)

    def _at_stated_widths(self, side: int) -> Iterable[Frame[Block]]:
        heads, _, _, layout = self.layer.geometry.sides[side]
        if not layout:
            yield from (Frame() for _ in self.jobs)
            return
        tokens = self._pages(self._tokens([side])[0]) if layout.method.is_adaptive else self._waiting(side)
        for index, job in enumerate(self.jobs):
            own = slice(index, index + 1)
            shown = self.queries.rows(own) if self.queries and side == KEYS else None
            fit = layout.method.fit(layout, tokens.rows(own), shown, self.layer.geometry.seed)
            if fit.mean is None and not layout.method.is_adaptive:
                fit = fit._replace(mean=tokens.vectors.new_zeros(heads, layout.padded, dtype=torch.bfloat16))
            yield _frame(job, fit)

    def _weights(self, pair: list[Tensor], moments: list[Moment]) -> np.ndarray | None:
        if not self.queries:
            return None
        parts, settings, places = self.tails.parts, self.layer.settings, [job.observed for job in self.jobs]
        latest = queries.latest(parts.log, self.length, self.seen, places, sensitivity.QUERIES)
        if not latest[1].numel():
            return None
        own = torch.arange(self.first, self.length, dtype=torch.int32, device=self.layer.device).where(self.is_real, -1)
        pins = parts.pins.where(parts.pins < self.first, -1)
        is_held = torch.cat([pins >= 0, self.is_real[:, None].expand(-1, pins.shape[1], -1)], 2)
        held = ([*self.tails.refined(side), parts[side][:, :, : self.tails.shape.pins]] for side in (KEYS, VALUES))
        keys, values = (keep(torch.cat([*own, x], 2).float(), is_held) for own, x in zip(held, pair, strict=True))
        tokens = sensitivity.Tokens(keys, values, pins, own)
        pinned = settings.pins(self.length) + settings.refined(self.layer.geometry, self.length)
        exact = (settings.sliding_window, settings.recipe.window, pinned)
        return sensitivity.weights(tokens, *latest, [x.matrix for x in moments], *exact).cpu().numpy()

    def _allotted(self) -> Iterable[Segment[Block]]:
        pair, centre = self._tokens((KEYS, VALUES)), mean(*self._waiting(VALUES))
        together = self.layer.settings.mean_pages(self.layer.geometry)
        measures = partial(page_covariance, together=together), partial(covariance, centre)
        moments = [self._moment(*each) for each in zip(pair, measures, strict=True)]
        metrics = (self.queries and Moment.of(self.queries), None)
        spectra = [Spectrum.of(*each, allotted.TRUST) for each in zip(moments, metrics, strict=True)]
        importance, weights = [x.chunk_importance.cpu().numpy() for x in spectra], self._weights(pair, moments)
        both = [
            _widths(job, [x[index] for x in importance], None if weights is None else weights[index])
            for index, job in enumerate(self.jobs)
        ]
        widths = np.split(np.stack(both), [importance[KEYS].shape[2]], 2)
        sized = spectra[VALUES].basis * byte_scales.unit(moments[VALUES].matrix, centre)
        spectra[VALUES] = spectra[VALUES]._replace(basis=sized)
        sides = [*zip(allotted.METHODS, spectra, widths, strict=True)]
        bases = [method.fitted_basis(spectrum, own, self.layer.geometry.seed) for method, spectrum, own in sides]
        for index, job in enumerate(self.jobs):
            keys, values = (Basis(*(part[index] for part in basis)) for basis in bases)
            frames = _frame(job, Fit(None, keys)), _frame(job, Fit(centre[index], values))
            yield Segment(frames, page_rows=tuple(method.page_rows(own[index]) for method, _, own in sides))

    def segments(self) -> list[Segment[Block]]:
        if self.layer.geometry.is_allotted:
            return list(self._allotted())
        return [Segment(frames) for frames in zip(*map(self._at_stated_widths, (KEYS, VALUES)), strict=True)]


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
