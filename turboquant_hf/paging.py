"""Operations on one side's snapshots: each returns a new one, and leaves what the old one shows."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from turboquant_hf.fitting import encoder_for
from turboquant_hf.kernels.dispatch import backend_of
from turboquant_hf.layout import PAGE, Layout
from turboquant_hf.pages import Pages, Split, Tokens, pages_for

# Pages encoded at once, which bounds the float32 copy that a long prompt needs.
_ENCODE_BLOCK = 16


def mean(vectors: Tensor, valid: Tensor, layout: Layout) -> Tensor:
    """[batch, heads, ..., padded] in bf16, of vectors [batch, heads, ..., n, width] that are `valid`."""
    shares = (valid / valid.sum(-1, keepdim=True).clamp_min(1))[:, None, ..., None, :]
    # A NaN stays in its own token's scale, where it cannot spoil other tokens.
    means = (shares @ vectors.float())[..., 0, :].nan_to_num(0, 0, 0)
    return torch.nn.functional.pad(means, (0, layout.padded - layout.width)).bfloat16()


def _page_means(vectors: Tensor, valid: Tensor, layout: Layout) -> Tensor:
    blocks = zip(vectors.split(_ENCODE_BLOCK * PAGE, 2), valid.split(_ENCODE_BLOCK * PAGE, 1), strict=True)
    return torch.cat(
        [mean(x.unflatten(2, (-1, PAGE)), counted.unflatten(1, (-1, PAGE)), layout) for x, counted in blocks],
        2,
    )


def _slab(layout: Layout, like: Tensor, pages: int) -> Tensor:
    return like.new_zeros(pages, *like.shape[:2], layout.rows, PAGE, dtype=torch.int16)


def no_pages(layout: Layout, like: Tensor, reserve: int) -> Pages:
    """Pages that hold nothing yet, with room for `reserve` tokens."""
    slabs = (_slab(layout, like, pages_for(reserve)),) if reserve else ()
    nothing = like.new_zeros(*like.shape[:2], 0, layout.padded, dtype=torch.bfloat16)
    return Pages(layout, slabs, 0, 0, (), nothing, nothing[:, :, :, None], nothing)


def extended(old: Tensor, new: Tensor) -> Tensor:
    """Join along the segment axis. Rows that shared a basis until now each get their copy."""
    return (
        torch.cat([old.expand(*new.shape[:2], *old.shape[2:]), new], 2) if old.shape[2] else new.contiguous()
    )


def encode(pages: Pages, vectors: Tensor, valid: Tensor, slab_pages: int) -> Pages:
    """Pack vectors [batch, heads, tokens, width] that follow the last token and end a page."""
    layout, start, end = pages.layout, pages.end, pages.end + vectors.shape[2]
    missing, opened = pages_for(end) - pages.slab_starts[-1], -start % PAGE
    slabs = [
        _slab(layout, vectors, min(slab_pages, missing - done)) for done in range(0, missing, slab_pages)
    ]
    pages = replace(pages, slabs=(*pages.slabs, *slabs), end=end)
    if layout.method == "fitted" and opened < end - start:
        pages = replace(
            pages,
            means=extended(pages.means, _page_means(vectors[:, :, opened:], valid[:, opened:], layout)),
        )

    encoder = encoder_for(layout, pages.bases[:, :, -1], pages.importance[:, :, -1])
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
        slabs = tuple(
            words if words.nbytes == words.untyped_storage().nbytes() else words.clone() for words in parts
        )
    low = sum(start <= first for start in pages.starts) - 1
    segments = slice(low, max(sum(start < stop for start in pages.starts), low + 1))

    def trim(tensor: Tensor, part: slice) -> Tensor:
        kept = tensor[:, :, part]
        return tensor if kept.shape == tensor.shape else kept.clone(memory_format=torch.contiguous_format)

    fitted = pages.layout.method == "fitted"
    means = trim(pages.means, slice(first - pages.first, stop - pages.first) if fitted else segments)
    bases, importance = (trim(x, segments) if x.shape[2] > 1 else x for x in (pages.bases, pages.importance))
    return Pages(pages.layout, slabs, first, end, pages.starts[segments], means, bases, importance)


def rewindow(tokens: Tokens, start: int, length: int, capacity: int) -> Tokens:
    """The same pins, and the window's tokens from `start` on, in a new buffer with room for `capacity`."""
    batch, heads, pins = tokens.pins.shape
    moved = replace(
        tokens,
        exact=tokens.exact.new_empty(batch, heads, pins + capacity, tokens.exact.shape[3]),
        start=start,
    )
    moved.exact[:, :, :pins] = tokens.exact[:, :, :pins]
    if length > start:
        moved.window(start, length).copy_(tokens.window(start, length))
    return moved


def map_tensors(tokens: Tokens, change: Callable[[Tensor, int | None], Tensor]) -> Tokens:
    """Apply `change(tensor, batch axis)` to everything held. The axis is None where rows share a tensor."""
    if pages := tokens.pages:
        bases, importance = (change(x, 0 if len(x) > 1 else None) for x in (pages.bases, pages.importance))
        slabs = tuple(change(slab, 1) for slab in pages.slabs)
        pages = replace(pages, slabs=slabs, means=change(pages.means, 0), bases=bases, importance=importance)
    return Tokens(change(tokens.exact, 0), change(tokens.pins, 0), tokens.start, pages)


def tensors(tokens: Tokens) -> Iterator[Tensor]:
    yield from (tokens.exact, tokens.pins)
    if pages := tokens.pages:
        yield from (*pages.slabs, pages.means, pages.bases, pages.importance)
        yield from (item for item in pages.derived.values() if isinstance(item, Tensor))
