"""Opening a segment for one row of a batch: the tokens that its method is shown, and where the result is kept."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn.functional import pad

from turboquant_hf.format.fitted import MOST_TOKENS
from turboquant_hf.format.layout import KEYS, PAGE, pages_for
from turboquant_hf.format.moments import Sample
from turboquant_hf.kernels import reference
from turboquant_hf.policy import refitting
from turboquant_hf.policy.visibility import is_same, or_all
from turboquant_hf.storage.batches import Job
from turboquant_hf.storage.history import RUN_PAGES, Frame, Segment
from turboquant_hf.storage.pool import Block
from turboquant_hf.storage.tails import Tails


def _pages(job: Job, side: int, recent: Sample) -> Sample:
    """Whole pages of the latest tokens that a query may still see, with packed ones if the recent are too few."""
    layer, row, start = job.layer, job.row, job.row.history.end
    first = max(min(start, job.length - refitting.FEWEST_KEYS), layer.settings.visible_from(job.length)) // PAGE * PAGE
    first = max(first, min(pages_for(row.tally.typical_since) * PAGE, start), row.history.first * PAGE)
    vectors, valid = recent.vectors[:, :, max(first - start, 0) :], recent.valid[:, max(first - start, 0) :]
    if first < start:
        past = vectors.new_zeros(1, vectors.shape[1], start - first, vectors.shape[3])
        lengths = torch.full((1, 1), start, device=layer.device)
        # By the reference: for so few tokens, a kernel would not repay its compilation in mid-generation.
        reference.dequantize(
            layer.tables_for([row._replace(history=row.history.since(first))], lengths), side, first, 0, past
        )
        vectors, valid = torch.cat([past, vectors], 2), pad(valid, (start - first, 0), value=True)
    count = max(valid.shape[1] // PAGE, 1) * PAGE
    return Sample(vectors[:, :, :count], or_all(valid[:, :count]))


def fitted_segment(job: Job, tails: Tails, index: int, is_typical: Tensor, queries: Sample | None) -> Segment[Block]:
    """`tails`, `is_typical` and `queries` are the batch's, in which the job has this index."""
    layer, own, frames = job.layer, slice(index, index + 1), list[Frame[Block]]()
    for side, (heads, _, _, layout) in enumerate(layer.geometry.sides):
        if not layout:
            frames.append(Frame())
            continue
        tokens = Sample(tails.recent(side, job.row.history.end, job.length)[own], is_typical[own])
        if layout.method.is_adaptive:
            tokens = _pages(job, side, tokens)
        else:
            tokens = Sample(tokens.vectors[:, :, -MOST_TOKENS:], or_all(tokens.valid[:, -MOST_TOKENS:]))
        seen = Sample(queries.vectors[own], queries.valid[own]) if queries and side == KEYS else None
        mean, basis = layout.method.fit(layout, tokens, seen, layer.geometry.seed)
        if mean is None and not layout.method.is_adaptive:
            mean = tokens.vectors.new_zeros(heads, layout.padded, dtype=torch.bfloat16)
        frames.append(
            Frame(None if mean is None else layer.pool.store([mean])[0], *(layer.pool.store(basis) if basis else ()))
        )
    return Segment(tuple(frames))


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
