"""Opening a segment: what each method measures, and on which tokens."""

from dataclasses import replace

import torch
from torch import Tensor

from turboquant_hf import attention, fitting
from turboquant_hf.layout import PAGE, Layout
from turboquant_hf.pages import Pages, Span, Tokens
from turboquant_hf.queries import Sample
from turboquant_hf.visibility import or_all

# Keys that a fit rests on. Reading packed history for the fewest spares keeping running sums.
_FEWEST_KEYS, _MOST_KEYS = 1024, 4096


def _covariance(side: Tokens, layout: Layout, span: Span, typical: Tensor) -> Tensor:
    """Of recent keys around their pages' means."""
    start = max(min(side.start, span.length - _FEWEST_KEYS), span.offset) // PAGE * PAGE
    count = max((span.length - start) // PAGE, 1) * PAGE
    vectors = attention.dequantize(side, Span(start, span.length))[:, :, :count]
    return fitting.page_covariance(vectors, or_all(typical[:, start : start + count]), layout, _MOST_KEYS).conditioned()


def _with_bases(pages: Pages, fitted: tuple[Tensor, Tensor], rows: Tensor) -> Pages:
    """Add one basis for each of `rows`, or one for them all, and make it their last segment's."""
    bases, importance = fitted
    choices = pages.choices.clone()
    choices[rows, -1] = len(pages.bases) + torch.arange(len(bases), dtype=torch.int32, device=rows.device)
    if len(pages.bases):
        bases, importance = torch.cat([pages.bases, bases]), torch.cat([pages.importance, importance])
    return replace(pages, choices=choices, bases=bases.contiguous(), importance=importance.contiguous())


def open_segment(
    side: Tokens, pages: Pages, rows: Tensor, span: Span, typical: Tensor, queries: Sample | None, seed: int
) -> Pages:
    """`pages` with a new segment at their end.

    The `rows` listed are fitted to their `typical` [batch, length] tokens in `span`, and the others
    go on as they were. In a first segment every row must be listed.
    """
    layout, is_first = pages.layout, not pages.starts
    carried = pages.choices.new_zeros(len(typical), 1) if is_first else pages.choices[:, -1:]
    pages = replace(pages, starts=(*pages.starts, pages.end // PAGE), choices=torch.cat([pages.choices, carried], 1))
    if layout.method == "fitted":
        query_moment = (
            fitting.Moment.of(queries.vectors, or_all(queries.valid)).conditioned()[rows] if queries else None
        )
        key_moment = _covariance(side, layout, span, typical)[rows]
        return _with_bases(pages, fitting.fitted_basis(layout, key_moment, query_moment, seed), rows)

    start = max(pages.end, span.length - _MOST_KEYS)
    vectors, valid = side.window(start, span.length), or_all(typical[:, start:])
    # The published methods subtract nothing.
    means = fitting.mean(vectors, valid & (layout.method == "centred"), layout)[:, :, None]
    if not is_first:
        means = pages.means[:, :, -1:].index_copy(0, rows, means[rows])
    pages = replace(pages, means=torch.cat([pages.means, means], 2))
    if layout.method == "published" and len(layout.index_groups) > 1:
        moment = fitting.Moment.of(vectors, valid).conditioned()
        return _with_bases(pages, fitting.outlier_basis(layout, moment, seed), rows)
    return _with_bases(pages, fitting.shared_basis(layout, seed, rows.device), rows) if is_first else pages
