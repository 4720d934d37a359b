"""How much smaller than bf16 a cache is, whatever dtype it was filled in: as it stands, and at a long context."""

from typing import Any, NamedTuple

from turboquant_hf.format.layout import PAGE
from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.hf.report import held_tensors, storage_bytes
from turboquant_hf.kernels.tables import ENDLESS, PAGE_WORDS
from turboquant_hf.policy.refitting import GROWTH
from turboquant_hf.storage.sequences import Sequences

LONG_CONTEXT = 32768


class Sizes(NamedTuple):
    """In bytes, with every exact token in bf16."""

    held: float
    dense: float


def _packed(layer: Sequences, held: int, tokens: int) -> Sizes:
    """Further pages are like the last and come in a prompt. So are the bases that growth would add."""
    row, window = layer.rows[0], layer.settings.sliding_window
    more = min(tokens, window) - min(layer.length, window)
    for side, form in enumerate(layer.forms):
        elements = form.heads * form.width
        held += elements * (2 * more * (not form.packs) - (form.dtype.itemsize - 2) * row.tail.shape.slots(side))
    if more and (segment := row.history.segment):
        run, fitted_on = row.history.runs[-1], max(row.tally.fitted_on, PAGE)
        means = sum(x.nbytes // x.shape[0] for x in run.means if x) // layer.settings.mean_pages(layer.geometry)
        held += more * (sum(x.nbytes for x in run.codes if x) // run.pages + means + 8 * PAGE_WORDS) // PAGE
        shape = row.tail.shape._replace(refined=layer.settings.refined(layer.geometry, tokens))
        held += 2 * shape.spec[0][0] - row.tail.block.nbytes
        while layer.geometry.is_adaptive and window == ENDLESS and (fitted_on := fitted_on * GROWTH) < tokens:
            held += sum(part.nbytes for frame in segment.frames for part in frame if part)
    elif layer.geometry.layouts:
        held += 2 * more * sum(form.heads * form.width for form in layer.forms if form.packs)
    return Sizes(held, 2 * min(tokens, window) * sum(form.heads * form.width for form in layer.forms))


def _in_bf16(value: Any, dtype: Any) -> float:
    return sum(x.nbytes * (2 / x.itemsize if x.dtype == dtype else 1) for x in held_tensors(value))


def _other(layer: Any, exact: Any, length: int, tokens: int) -> Sizes:
    """transformers' own layers grow evenly, but for the recent tokens that a quantized one keeps."""
    dtype, window = (
        next(x.dtype for x in held_tensors(vars(exact)) if x.dim()),
        getattr(exact, "sliding_window", None) or ENDLESS,
    )
    growth = min(tokens, window) / min(length, window) if hasattr(exact, "keys") else 1
    held = _in_bf16(vars(layer), dtype)
    recent = _in_bf16([layer.keys, layer.values], dtype) if hasattr(layer, "residual_length") else 0
    dense = _in_bf16(vars(exact), dtype)
    return Sizes(recent + (held - recent) * (dense * growth - recent) / max(dense - recent, 1), dense * growth)


def sizes(cache: Any, exact: Any, tokens: int | None = None) -> Sizes:
    """For a cache of one row, beside the exact cache of the same text. More `tokens` than it holds are projected."""
    length, seen, parts = int(cache.get_seq_length()), set[tuple[Any, int]](), []
    for layer, twin in zip(cache.layers, exact.layers, strict=True):
        if isinstance(layer, PackedLayer) and layer.sequences:
            parts.append(_packed(layer.sequences, storage_bytes(layer, seen), tokens or length))
        elif any(x.dim() for x in held_tensors(vars(twin))):
            parts.append(_other(layer, twin, length, tokens or length))
    return Sizes(*map(sum, zip(*parts, strict=True)))


def ratios(cache: Any, exact: Any) -> dict[str, float]:
    here, later = sizes(cache, exact), sizes(cache, exact, LONG_CONTEXT)
    return {"smaller_here": here.dense / here.held, f"smaller_at_{LONG_CONTEXT}": later.dense / later.held}
