"""Opening a segment: what each method measures, and on which tokens."""

from dataclasses import replace

from torch import Tensor

from turboquant_hf import attention, fitting, paging
from turboquant_hf.layout import PAGE, Layout
from turboquant_hf.pages import Pages, Span, Tokens
from turboquant_hf.queries import Sample

# Keys that a fit rests on. Reading packed history for the fewest spares keeping running sums.
_FEWEST_KEYS, _MOST_KEYS = 1024, 4096


def _covariance(side: Tokens, layout: Layout, span: Span, typical: Tensor) -> Tensor:
    """Of recent keys around their pages' means."""
    start = max(min(side.start, span.length - _FEWEST_KEYS), span.offset) // PAGE * PAGE
    count = max((span.length - start) // PAGE, 1)
    stride = -(-count * PAGE // _MOST_KEYS)
    vectors = attention.dequantize(side, Span(start, span.length))[:, :, : count * PAGE]
    vectors = vectors.unflatten(2, (count, -1))[:, :, ::stride].float()
    valid = typical[:, start : start + count * PAGE].unflatten(1, (count, -1))[:, ::stride]
    centred = vectors - paging.mean(vectors, valid, layout)[..., None, : layout.width].float()
    return fitting.second_moment(centred.flatten(2, 3), valid.flatten(1))


def open_segment(
    side: Tokens, pages: Pages, span: Span, typical: Tensor, queries: Sample | None, seed: int
) -> Pages:
    """`pages` with a new segment at their end, fitted to the `typical` [batch, length] tokens of `span`."""
    layout, basis, mean = pages.layout, None, None
    if layout.method == "fitted":
        query_moment = fitting.second_moment(*queries) if queries else None
        basis = fitting.fitted_basis(layout, _covariance(side, layout, span, typical), query_moment, seed)
    else:
        start = max(pages.end, span.length - _MOST_KEYS)
        vectors, valid = side.window(start, span.length), typical[:, start:]
        # The published methods subtract nothing.
        mean = paging.mean(vectors, valid & (layout.method == "centred"), layout)[:, :, None]
        if layout.method == "published" and len(layout.index_groups) > 1:
            basis = fitting.outlier_basis(layout, fitting.second_moment(vectors, valid), seed)
        elif not pages.starts:
            basis = fitting.shared_basis(layout, seed, vectors.device)

    pages = replace(pages, starts=(*pages.starts, pages.end // PAGE))
    if basis:
        bases, importance = (
            paging.extended(pages.bases, basis[0]),
            paging.extended(pages.importance, basis[1]),
        )
        pages = replace(pages, bases=bases, importance=importance)
    return pages if mean is None else replace(pages, means=paging.extended(pages.means, mean))
