"""Attention over one layer's tokens, by the best route for the call at hand."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as sdpa

from turboquant_hf.kernels import composed, reference
from turboquant_hf.kernels.dispatch import backend_of
from turboquant_hf.pages import Span, Tokens

# Beyond this many query rows a KV head, attention is bound by arithmetic and not by memory, and
# dequantizing each head once for the device's own SDPA usually costs less than the packed kernels.
MOST_PACKED_ROWS = 64


def backend(tokens: Tokens) -> Any:
    if tokens.pages and tokens.exact.dtype == torch.float64:
        return reference
    return backend_of(tokens.pages.layout, tokens.exact.device) if tokens.pages else None


def dequantize(tokens: Tokens, span: Span, heads: slice = slice(None)) -> Tensor:
    with torch.autocast(tokens.exact.device.type, enabled=False):
        return composed.dequantize(backend(tokens), tokens, span, heads)


def _is_many(x: Tensor, tokens: Tokens) -> bool:
    return x.shape[1] // tokens.exact.shape[1] * x.shape[2] > MOST_PACKED_ROWS


def _dense_attention(query: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scale: float) -> Tensor:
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


def _attend_by_head(
    keys: Tokens, values: Tokens, span: Span, query: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """For many queries. Only one KV head is ever dense, so chunked prefill keeps the memory saved."""
    heads = keys.exact.shape[1]
    if mask is not None and mask.dtype == torch.bool:
        mask = query.new_full((), -torch.inf).where(~mask, 0)  # once, not inside each call
    masks = mask.chunk(heads, 1) if mask is not None and mask.shape[1] > 1 else [mask] * heads
    outputs = []
    for head, (group, group_mask) in enumerate(zip(query.chunk(heads, 1), masks, strict=True)):
        dense_keys, dense_values = (dequantize(side, span, slice(head, head + 1)) for side in (keys, values))
        outputs.append(_dense_attention(group, dense_keys, dense_values, group_mask, scale))
    return torch.cat(outputs, 1)


def attend(
    keys: Tokens, values: Tokens, span: Span, query: Tensor, mask: Tensor | None, scale: float
) -> tuple[Tensor, str]:
    """Attention as `reference.attend` defines it, and the name of the route taken."""
    if not keys.pages and not values.pages:
        dense_keys, dense_values = (side.window(*span) for side in (keys, values))
        return _dense_attention(query, dense_keys, dense_values, mask, scale), "exact"
    kernels = backend(keys) or backend(values)
    if _is_many(query, keys):
        if keys.pages and values.pages and kernels.NAME == "numba" and kernels.outruns_sdpa(keys, span):
            # A few queries at a time, which bounds the partial results.
            blocks = query.split(MOST_PACKED_ROWS, 2)
            masks = mask.split(MOST_PACKED_ROWS, 2) if mask is not None and mask.shape[2] > 1 else [mask] * len(blocks)
            parts = [kernels.attend(keys, values, span, *pair, scale) for pair in zip(blocks, masks, strict=True)]
            return torch.cat(parts, 2), "fused (numba)"
        return _attend_by_head(keys, values, span, query, mask, scale), "dequantized by head (many queries)"
    if keys.pages and values.pages and kernels.NAME != "torch":
        return kernels.attend(keys, values, span, query, mask, scale), f"fused ({kernels.NAME})"
    return composed.attend(kernels, keys, values, span, query, mask, scale), f"packed, in steps ({kernels.NAME})"


def product(tokens: Tokens, span: Span, left: Tensor, transposed: bool) -> tuple[Tensor, str]:
    """`left @ tokens.mT` or `left @ tokens`, for eager attention, and the name of the route taken."""
    if tokens.pages and not _is_many(left, tokens):
        step = composed.logits if transposed else composed.weighted_sum
        return step(backend(tokens), tokens, span, left).to(left.dtype), f"packed, in steps ({backend(tokens).NAME})"
    dense = dequantize(tokens, span).to(left.dtype)
    folded = left.reshape(*dense.shape[:2], -1, left.shape[3]) @ (dense.mT if transposed else dense)
    return folded.reshape(*left.shape[:3], -1), "dequantized (many queries)" if tokens.pages else "exact"
