"""The attention call that follows an `update()`: serve it, then let the layer pack."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from turboquant_hf import attention
from turboquant_hf.hf.lazy import KEYS, VALUES
from turboquant_hf.pages import Span
from turboquant_hf.visibility import Sight

if TYPE_CHECKING:
    from turboquant_hf.hf.layer import PackedLayer


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, and stops a backward pass that would be wrong."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor | None) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            "gradients cannot flow through the packed or cached tokens of a TurboQuantCache; "
            "train without a cache, or with DynamicCache"
        )


class EagerStep:
    """A `lazy.Step`. It keeps its own snapshot, so layers that share these tokens may use it later."""

    def __init__(self, layer: "PackedLayer", new_keys: Tensor, new_values: Tensor) -> None:
        store = layer.store
        self.layer, self.sides, self.tokens = layer, store.sides, new_keys.shape[2]
        self.span = Span(store.visible_from(store.length - self.tokens), store.length)
        self.is_fixed = layer.is_compileable  # the model is shown `max_cache_len` tokens
        # Columns of the model's mask before the span. Only a sliding layer of fixed size has any.
        self.skipped = self.span.offset if self.is_fixed else 0
        self.is_first = store.length == self.tokens
        tracked = torch.is_grad_enabled() and (new_keys.requires_grad or new_values.requires_grad)
        self.tracked = (new_keys, new_values) if tracked else ()
        self.query: Tensor | None = None
        self.ticket = layer.unsettled = object()

    def __del__(self) -> None:
        """Once the stand-ins are dropped no attention can come, as when a cache is filled by hand."""
        if self.layer.unsettled is self.ticket and not sys.is_finalizing():
            self.layer.settle()

    @property
    def presumes_mask(self) -> bool:
        return self.is_fixed and self.layer.model.config._attn_implementation is None

    def filled(self, size: int) -> bool:
        return size >= self.skipped + self.span.length - self.span.offset

    def _narrow(self, x: Tensor) -> Tensor:
        return x.narrow(-1, self.skipped, self.span.length - self.span.offset) if self.is_fixed else x

    def _widen(self, x: Tensor, axis: int, size: int) -> Tensor:
        if x.shape[axis] == size:
            return x
        return pad(x, (0, 0) * (3 - axis) + (self.skipped, size - self.skipped - x.shape[axis]))

    def _exact(self, side: int) -> Tensor:
        if self.tracked and self.is_first:
            return self.tracked[side]
        return self._run(
            lambda: (
                attention.dequantize(self.sides[side], self.span),
                "dequantized" if self.sides[side].pages else "exact",
            )
        )

    def _run(self, operation: Callable[..., tuple[Tensor, str]], *inputs: Tensor | None) -> Tensor:
        """An operation on the cache, which runs outside autograd and autocast."""
        device = self.sides[KEYS].exact.device.type
        if torch.is_autocast_enabled(device):
            dtype = torch.get_autocast_dtype(device)
            with torch.autocast(device, enabled=False):
                return self._run(
                    operation, *(x.to(dtype) if x is not None and x.is_floating_point() else x for x in inputs)
                )
        if torch.is_grad_enabled() and (self.tracked or any(x is not None and x.requires_grad for x in inputs)):
            with torch.no_grad():
                result = self._run(operation, *(None if x is None else x.detach() for x in inputs))
            return _NoGradient.apply(result, *inputs, *self.tracked)
        result, path = operation(*inputs)
        if path != "exact":  # of a layer with one exact side, the other's path is reported
            self.layer.path = path
        return result

    def _settle(self, query: Tensor | None, scale: float, look: Callable[[], Sight] | None) -> None:
        """`look` says what the queries saw. It costs a pass over the mask, so a decode step calls it only to pack."""
        if self.layer.unsettled is not self.ticket:
            return
        store, grouped = self.layer.store, None
        if query is not None:
            batch, query_heads, count, width = query.shape
            heads = self.sides[KEYS].exact.shape[1]
            group, rest = divmod(query_heads * count, heads * max(self.tokens, 1))
            if group and not rest and self.tokens and store.wants_queries(self.tokens, group):
                grouped, store.queries.scale = (query.detach().reshape(batch, heads, group, self.tokens, width), scale)

        sight = None
        if look and self.tokens > 1 and store.first_fit < torch.inf:
            store.note(sight := look(), self.tokens)

        def visible() -> Tensor:
            assert look
            return pad((sight or look()).seen, (self.span.offset, 0)).expand(len(self.sides[KEYS].exact), -1)

        self.layer.settle(grouped, visible if look else None)

    def attend(self, query: Tensor, mask: Tensor | None, scale: float, causal: bool) -> Tensor:
        mask = None if mask is None else self._narrow(mask)
        if self.is_first:
            # The model's own call on its own tokens: the same numbers, and the same gradients.
            keys, values = self._exact(KEYS), self._exact(VALUES)
            if mask is not None and query.shape[1] != keys.shape[1]:
                keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
            grouped = query.shape[1] != keys.shape[1]
            out = scaled_dot_product_attention(
                query, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=grouped
            )
        else:
            if causal:
                shape = (1, 1, query.shape[2], self.span.length - self.span.offset)
                mask = torch.ones(shape, dtype=torch.bool, device=query.device).tril()
            out = self._run(
                lambda q, m: attention.attend(self.sides[KEYS], self.sides[VALUES], self.span, q, m, scale), query, mask
            )
        if mask is None or causal:
            self.layer.store.visibility.unmasked = self.span.length
        self._settle(query, scale, None if mask is None or causal else lambda: Sight.from_mask(mask))
        return out

    def product(self, left: Tensor, side: int, size: int) -> Tensor:
        narrow = left if side == KEYS else self._narrow(left)
        if self.is_first:
            exact = self._exact(side)
            exact = exact.repeat_interleave(left.shape[1] // exact.shape[1], 1)
            out = narrow @ (exact.mT if side == KEYS else exact)
        else:
            out = self._run(lambda x: attention.product(self.sides[side], self.span, x, side == KEYS), narrow)
        if side == KEYS:
            self.query = left
            return self._widen(out, 3, size)
        # The model scales logits out of sight; nearly all use this factor, and it only ranks pins.
        self._settle(self.query, self.sides[KEYS].exact.shape[3] ** -0.5, lambda: Sight.from_weights(narrow))
        return out

    def dense(self, side: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        out = self._widen(self._exact(side), 2, shape[2])
        if self.layer.unsettled is self.ticket:
            self.layer.store.blind |= side == KEYS
            if side == VALUES:
                self._settle(self.query, self.sides[KEYS].exact.shape[3] ** -0.5, None)
        return out
