"""Attention over one layer's tokens, by the best route for the call at hand. Each function also names its route."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from turboquant_hf.format.layout import KEYS, VALUES
from turboquant_hf.kernels.backend import Backend
from turboquant_hf.kernels.reference.softmax import masked, softened, weights_of
from turboquant_hf.kernels.tables import ENDLESS, Queries, Tables
from turboquant_hf.storage.pool import PagePool

# Beyond this many queries a KV head, attention is bound by arithmetic and not by memory, and
# dequantizing each head once for the device's own SDPA usually costs less than the packed kernels.
MOST_PACKED_QUERIES = 64
# Enough for a CPU's SDPA to run at full speed.
_BLOCK_QUERIES = 256


def _asked(tables: Tables, side: int, vectors: Tensor) -> int:
    """Queries a KV head."""
    _, heads, count, _ = vectors.shape
    return heads * count // tables.geometry.sides[side].heads


def is_many(tables: Tables, side: int, vectors: Tensor) -> bool:
    """Fixed tables serve steps, which always take the kernels."""
    return _asked(tables, side, vectors) > MOST_PACKED_QUERIES and not tables.is_fixed


def dequantize(backend: Backend, tables: Tables, side: int, origin: int, size: int, is_full: bool) -> Tensor:
    """[rows, heads, size, width] in the model's dtype. Unless every row `is_full`, what it does not hold is zero."""
    heads, width, dtype, _ = tables.geometry.sides[side]
    make = tables.table.new_empty if is_full else tables.table.new_zeros
    if (out := make(tables.extent.rows, heads, size, width, dtype=dtype)).numel():
        backend.dequantize(tables, side, origin, 0, out)
    return out


def _dense(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """SDPA in its fastest form: with each query group folded into the query axis, if the mask allows."""
    batch, query_heads, queries, _ = query.shape
    heads = keys.shape[1]
    keys, values = keys.to(query.dtype), values.to(query.dtype)
    if mask is not None and mask.storage_offset():  # CUDA's kernels need it aligned
        mask = mask.clone()
    if mask is None or mask.shape[1:3] == (1, 1):
        folded = query.reshape(batch, heads, -1, query.shape[3])
        return sdpa(folded, keys, values, mask, scale=scale).reshape(batch, query_heads, queries, -1)
    # `enable_gqa` with a mask would fall back to the kernel that builds every logit.
    keys, values = (x[:, :, None].expand(-1, -1, query_heads // heads, -1, -1).flatten(1, 2) for x in (keys, values))
    return sdpa(query, keys, values, mask, scale=scale)


def _blocks(mask: Tensor | None, dtype: torch.dtype, is_cut: bool) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Queries, the keys up to the last that they see, and their additive mask. Cutting spares what causality hides."""
    if mask is None or mask.dtype != torch.bool:
        yield slice(None), slice(None), mask
        return
    step = _BLOCK_QUERIES if (is_cut := is_cut and mask.shape[2] > 1) else ENDLESS
    for start in range(0, mask.shape[2], step):
        sees = mask.view(torch.uint8)[:, :, start : start + step]
        seen = slice(sees.shape[3] - int(sees.amax(2).amax((0, 1)).flip(0).argmax()) if is_cut else None)
        # -1 and -inf, which vector instructions make in a fifth of the time that SDPA would take for 0 and -inf
        yield slice(start, start + step), seen, sees[..., seen].to(dtype).reciprocal_().neg_()


def _by_head(backend: Backend, tables: Tables, queries: Queries) -> Tensor:
    """Of packed tokens only one KV head is ever dense, so chunked prefill keeps the memory saved.

    Its keys and values come from a pool, since a CPU's heap would keep one set of them for each layer.
    """
    query, sides = queries.vectors, tables.geometry.sides
    heads, blocks = sides[KEYS].heads, [*_blocks(queries.mask, query.dtype, not backend.IS_ASYNCHRONOUS)]
    parts, out = heads if tables.extent.splits else 1, query.new_empty(*query.shape[:3], sides[VALUES].width)
    specs = [((len(query), heads // parts, queries.size, side.width), side.dtype) for side in sides]
    keys, values = (block.tensor for block in PagePool(query.device).allocate(specs))
    for part, (group, result) in enumerate(zip(query.chunk(parts, 1), out.chunk(parts, 1), strict=True)):
        for side, dense in ((KEYS, keys), (VALUES, values)):
            backend.dequantize(tables, side, queries.origin, part * heads // parts, dense)
        for own, seen, mask in blocks:
            bias = mask.chunk(parts, 1)[part] if mask is not None and mask.shape[1] > 1 else mask
            result[:, :, own] = _dense(group[:, :, own], keys[:, :, seen], values[:, :, seen], bias, queries.scale)
    return out


def _in_steps(backend: Backend, tables: Tables, queries: Queries) -> Tensor:
    """Where only one side is packed."""
    query, mask = queries.vectors, queries.mask
    wide = query.to(torch.promote_types(query.dtype, torch.float32))
    scores = softened(
        backend.logits(tables, queries._replace(vectors=wide, mask=None)) * queries.scale, queries.softcap
    )
    weights = weights_of(scores if mask is None else masked(scores, mask), queries.sinks)
    return backend.weighted_sum(tables, queries._replace(vectors=weights, mask=None, notes=False)).to(query.dtype)


def is_direct(tables: Tables, query: Tensor) -> bool:
    """Whether a lockstep call is one for `Backend.attend` as it is."""
    return tables.geometry.is_even and not is_many(tables, KEYS, query)


def direct_route(backend: Backend) -> str:
    return f"{'fused' if backend.FOLLOWS_ADDRESSES else 'packed, in steps'} ({backend.NAME})"


def attend(backend: Backend, tables: Tables, queries: Queries) -> tuple[Tensor, str]:
    """`Backend.attend`. Only few queries are noted."""
    query, mask, is_fused = queries.vectors, queries.mask, tables.geometry.is_even
    if queries.starts is not None or is_direct(tables, query):
        return backend.attend(tables, queries), direct_route(backend)
    is_plain, exact = not queries.softcap and queries.sinks is None, tables.extent.key_slots  # as SDPA needs
    if not is_fused and not (is_plain and is_many(tables, KEYS, query)):
        return _in_steps(backend, tables, queries), f"packed, in steps ({backend.NAME})"
    asked = _asked(tables, KEYS, query)
    if is_fused and (not is_plain or backend.outruns_sdpa(tables, queries.size - exact, exact, asked)):
        blocks = query.split(backend.MOST_TOKENS, 2)
        masks = mask.split(backend.MOST_TOKENS, 2) if mask is not None and mask.shape[2] > 1 else [mask] * len(blocks)
        calls = (
            queries._replace(vectors=block, mask=own, notes=False) for block, own in zip(blocks, masks, strict=True)
        )
        return torch.cat([backend.attend(tables, call) for call in calls], 2), direct_route(backend)
    return _by_head(backend, tables, queries), "dequantized by head (many queries)"


def product(backend: Backend, tables: Tables, side: int, left: Queries) -> tuple[Tensor, str]:
    """`left @ keys.mT` or `left @ values`, for eager attention."""
    vectors = left.vectors
    if not is_many(tables, side, vectors):
        half = backend.logits if side == KEYS else backend.weighted_sum
        return half(tables, left), f"packed, in steps ({backend.NAME})"
    dense = dequantize(backend, tables, side, left.origin, left.size, True).to(vectors.dtype)
    folded = vectors.reshape(*dense.shape[:2], -1, vectors.shape[3]) @ (dense.mT if side == KEYS else dense)
    return folded.reshape(*vectors.shape[:3], -1), "dequantized (many queries)"
