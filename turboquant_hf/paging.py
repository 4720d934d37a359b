"""Operations on one side's snapshots: each returns a new one, and leaves what the old one shows."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from turboquant_hf.fitting import encoder_for, mean
from turboquant_hf.heap import lasting_zeros
from turboquant_hf.kernels.dispatch import backend_of
from turboquant_hf.layout import PAGE, Layout
from turboquant_hf.pages import Encoder, Pages, Split, Tokens, pages_for
from turboquant_hf.visibility import or_all

# Pages encoded at once, which bounds the float32 copy that a long prompt needs.
_ENCODE_BLOCK = 16


def _page_means(vectors: Tensor, valid: Tensor, layout: Layout) -> Tensor:
    blocks = zip(vectors.split(_ENCODE_BLOCK * PAGE, 2), valid.split(_ENCODE_BLOCK * PAGE, 1), strict=True)
    return torch.cat(
        [mean(x.unflatten(2, (-1, PAGE)), or_all(seen.unflatten(1, (-1, PAGE))), layout) for x, seen in blocks], 2
    )


def _slab(layout: Layout, like: Tensor, pages: int) -> Tensor:
    return lasting_zeros((pages, *like.shape[:2], layout.rows, PAGE), torch.int16, like.device)


def no_pages(layout: Layout, like: Tensor, reserve: int) -> Pages:
    """Pages that hold nothing yet, with room for `reserve` tokens."""
    slabs = (_slab(layout, like, pages_for(reserve)),) if reserve else ()
    means = like.new_zeros(*like.shape[:2], 0, layout.padded, dtype=torch.bfloat16)
    choices, nothing = like.new_zeros(len(like), 0, dtype=torch.int32), means.new_zeros(0)
    return Pages(layout, slabs, 0, 0, (), means, choices, nothing, nothing)


def encode(pages: Pages, vectors: Tensor, valid: Tensor, slab_pages: int, encoder: Encoder | None = None) -> Pages:
    """Pack vectors [batch, heads, tokens, width] that follow the last token and end a page.

    `encoder` is the last segment's, if the caller has it already.
    """
    layout, start, end = pages.layout, pages.end, pages.end + vectors.shape[2]
    missing, opened = pages_for(end) - pages.slab_starts[-1], -start % PAGE
    slabs = [_slab(layout, vectors, min(slab_pages, missing - done)) for done in range(0, missing, slab_pages)]
    pages = replace(pages, slabs=(*pages.slabs, *slabs), end=end)
    if layout.method == "fitted" and opened < end - start:
        means = _page_means(vectors[:, :, opened:], valid[:, opened:], layout)
        pages = replace(pages, means=torch.cat([pages.means, means], 2))

    encoder = encoder or encoder_for(pages, -1)
    for block in range(start // PAGE, pages_for(end), _ENCODE_BLOCK):
        for page, words in pages.stretches(block, min(block + _ENCODE_BLOCK, pages_for(end))):
            low, high = max(page * PAGE, start), (page + len(words)) * PAGE
            means = pages.page_means(Split(page, len(words), len(pages.starts) - 1))
            part = vectors[:, :, low - start : high - start]
            backend_of(layout, vectors.device).encode(layout, part, means, encoder, words, low % PAGE)
    return pages


def keep(pages: Pages, first: int, end: int, reserved: bool) -> Pages:
    """Only the tokens from page `first` up to position `end`, with the rest freed unless `reserved`."""
    stop = pages_for(end)
    slabs = pages.slabs
    if not reserved:
        # Part of a slab would keep all of it alive, so it is copied.
        parts = (words for _, words in pages.stretches(first, stop))
        slabs = tuple(words if words.nbytes == words.untyped_storage().nbytes() else words.clone() for words in parts)
    low = sum(start <= first for start in pages.starts) - 1
    segments = slice(low, max(sum(start < stop for start in pages.starts), low + 1))
    kept = slice(first - pages.first, stop - pages.first) if pages.layout.method == "fitted" else segments
    means = pages.means[:, :, kept].clone(memory_format=torch.contiguous_format)
    starts, choices = pages.starts[segments], pages.choices[:, segments].contiguous()
    smaller = Pages(pages.layout, slabs, first, end, starts, means, choices, pages.bases, pages.importance)
    return smaller if starts == pages.starts else without_unused_bases(smaller)


def without_unused_bases(pages: Pages) -> Pages:
    used, choices = pages.choices.unique(return_inverse=True)
    if len(used) == len(pages.bases):
        return pages
    return replace(pages, choices=choices.int(), bases=pages.bases[used], importance=pages.importance[used])


def rewindow(tokens: Tokens, start: int, length: int, capacity: int) -> Tokens:
    """The same pins, and the window's tokens from `start` on, in a new buffer with room for `capacity`."""
    batch, heads, pins = tokens.pins.shape
    moved = replace(
        tokens, exact=tokens.exact.new_empty(batch, heads, pins + capacity, tokens.exact.shape[3]), start=start
    )
    moved.exact[:, :, :pins] = tokens.exact[:, :, :pins]
    if length > start:
        moved.window(start, length).copy_(tokens.window(start, length))
    return moved


def map_tensors(tokens: Tokens, change: Callable[[Tensor, int | None], Tensor]) -> Tokens:
    """Apply `change(tensor, batch axis)` to everything held. The axis is None where rows share a tensor."""
    if pages := tokens.pages:
        bases, importance = (change(x, None) for x in (pages.bases, pages.importance))
        slabs = tuple(change(slab, 1) for slab in pages.slabs)
        means, choices = change(pages.means, 0), change(pages.choices, 0)
        pages = replace(pages, slabs=slabs, means=means, choices=choices, bases=bases, importance=importance)
    return Tokens(change(tokens.exact, 0), change(tokens.pins, 0), tokens.start, pages)


def tensors(tokens: Tokens) -> Iterator[Tensor]:
    yield from (tokens.exact, tokens.pins)
    if pages := tokens.pages:
        yield from (*pages.slabs, pages.means, pages.choices, pages.bases, pages.importance)
        yield from (item for item in pages.derived.values() if isinstance(item, Tensor))
