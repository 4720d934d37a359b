"""What `update()` returns: keys and values that hold no data, and catch the attention call.

They follow the few views that attention code takes (`repeat_kv`, a transpose), and hand SDPA and
`matmul` to their `Source`. Any other operation gets real, dequantized tensors.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._pytree import tree_map

from turboquant_hf.format.layout import KEYS, VALUES
from turboquant_hf.hf.readonly import ReadOnlyTensor, refuse_writes

_ALL = slice(None)
_wrapper: Any = Tensor._make_wrapper_subclass
_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)


class Manner(NamedTuple):
    """Of attention. `tables.Queries` explains the last two."""

    scale: float
    causal: bool
    softcap: float = 0.0
    sinks: Tensor | None = None


class Source(Protocol):
    """One layer's tokens as of one `update()`. `size` is the token count that the model was told."""

    @property
    def presumes_mask(self) -> bool:
        """Whether the size is `max_cache_len`, though the config does not say that attention can mask the rest."""

    @property
    def fuses(self) -> bool:
        """Whether `attend` runs the packed kernels, and so takes a softcap and sinks."""

    @property
    def is_served(self) -> bool:
        """Whether the tokens are several requests', which it tells apart with no mask."""

    def filled(self, size: int) -> bool:
        """Whether the first `size` tokens are all that there are."""

    def attend(self, query: Tensor, mask: Tensor | None, manner: Manner) -> Tensor: ...

    def product(self, left: Tensor, side: int, size: int) -> Tensor:
        """`left @ keys.mT` or `left @ values`."""

    def dense(self, side: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """[batch, KV heads, size, width]."""


class StandIn:
    """One side of a step, seen as [batch, heads * repeats, size, width] or a view on the way to it."""

    step: Source
    side: int
    stored: tuple[int, ...]  # [batch, KV heads, size, width]
    transposed: bool
    shape: Any
    dtype: Any
    device: Any

    @classmethod
    def of(
        cls,
        step: Source,
        side: int,
        stored: Any,
        shape: Any,
        transposed: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> Any:
        raise NotImplementedError

    def _view(self, shape: tuple[int, ...], transposed: bool = False) -> Any:
        stored = self.stored if transposed else (*self.stored[:2], *shape[-2:])
        return self.of(self.step, self.side, stored, shape, transposed, self.dtype, self.device)

    def materialize(self) -> Tensor:
        dense = self.step.dense(self.side, self.stored, self.dtype)
        repeats = self.shape[2] if len(self.shape) == 5 else self.shape[1] // self.stored[1]
        dense = dense[:, :, None].expand(-1, -1, repeats, -1, -1)
        dense = dense if len(self.shape) == 5 else dense.flatten(1, 2)
        return dense.transpose(-1, -2) if self.transposed else dense

    @property
    def _is_plain(self) -> bool:
        return len(self.shape) == 4 and not self.transposed

    def __getitem__(self, index: Any) -> Any:
        if self._is_plain and isinstance(index, tuple) and all(i is None or isinstance(i, slice) for i in index):
            if index == (_ALL, _ALL, None, _ALL, _ALL) and self.shape[1] == self.stored[1]:
                return self._view((*self.stored[:2], 1, *self.stored[2:]))
            if len(index) == 4 and index[2] is not None and index == (_ALL, _ALL, slice(index[2].stop), _ALL):
                size = index[2].stop
                if isinstance(size, int) and size <= self.stored[2] and self.step.filled(size):
                    return self._view((*self.shape[:2], size, self.shape[3]))
        return self.materialize()[index]

    def expand(self, *sizes: Any) -> Any:
        if (
            len(sizes) == len(self.shape) == 5
            and self.shape[2] == 1 <= sizes[2]
            and sizes[:2] + sizes[3:] == self.stored
        ):
            return self._view(sizes)
        return self.materialize().expand(*sizes)

    def reshape(self, *sizes: Any) -> Any:
        if len(self.shape) == 5 and sizes == (self.shape[0], self.shape[1] * self.shape[2], *self.shape[3:]):
            return self._view(sizes)
        return self.materialize().reshape(*sizes)

    def transpose(self, dim0: int, dim1: int) -> Any:
        if self._is_plain and {dim0 % 4, dim1 % 4} == {2, 3}:
            return self._view((*self.shape[:2], self.shape[3], self.shape[2]), transposed=True)
        if self._is_plain and {dim0 % 4, dim1 % 4} == {1, 2} and self.step.presumes_mask:
            # Only flash-attention's kernels take tokens before heads, and they would attend to the unused room.
            raise ValueError("with max_cache_len, flash-attention needs a cache made from the model's own model.config")
        return self.materialize().transpose(dim0, dim1)

    def contiguous(self, *args: Any, **kwargs: Any) -> Any:
        return self

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and not isinstance(args[0], Tensor) and args[0] in (self.device, self.dtype):
            return self
        return self.materialize().to(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is scaled_dot_product_attention:
            if (result := packed_attention(*args, **kwargs)) is not None:
                return result
        elif func in _PRODUCTS and not kwargs and _is_attention_product(*args):
            return args[1].step.product(args[0], args[1].side, args[1].stored[2])
        return _on_dense(func, args, kwargs)


def _on_dense(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map(lambda x: x.materialize() if isinstance(x, StandIn) else x, (args, kwargs))
    return func(*args, **kwargs)


def _matches(left: Any, right: StandIn) -> bool:
    return not isinstance(left, StandIn) and left.dim() == len(right.shape) == 4 and left.shape[0] == right.shape[0]


def _is_attention_product(left: Any, right: Any) -> bool:
    if not isinstance(right, StandIn) or right.transposed != (right.side == KEYS) or not _matches(left, right):
        return False
    return left.shape[3] == right.shape[2] and right.shape[1] in (1, left.shape[1])


def packed_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    softcap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor | None:
    """SDPA by way of the step, or None if this is not plain attention over one step's keys and values."""
    if not (isinstance(key, StandIn) and isinstance(value, StandIn)) or key.step is not value.step or dropout_p:
        return None
    if key.side != KEYS or value.side != VALUES or key.transposed or value.transposed or isinstance(query, StandIn):
        return None
    if not len(shape := query.shape) == len(key.shape) == len(value.shape) == 4:
        return None
    (rows, query_heads, _, width), (key_rows, heads, size, key_width) = shape, key.shape
    if (rows, width) != (key_rows, key_width) or (rows, heads, size, value.shape[3]) != value.shape:
        return None
    if key.stored[1] != value.stored[1] or query_heads % heads or not (enable_gqa or heads in (1, query_heads)):
        return None
    if attn_mask is not None:
        if is_causal or attn_mask.shape[-1] != size:
            return None
        if attn_mask.dim() < 4:
            attn_mask = attn_mask[(None,) * (4 - attn_mask.dim())]
        mask_rows, mask_heads, mask_queries, _ = attn_mask.shape
        if mask_rows not in (1, rows) or mask_heads not in (1, query_heads) or mask_queries not in (1, shape[2]):
            return None
    return key.step.attend(query, attn_mask, Manner(width**-0.5 if scale is None else scale, is_causal, softcap, sinks))


class LazyTensor(StandIn, Tensor):  # type: ignore[misc]
    """A stand-in that is a real `Tensor` subclass, so that every operation on it works."""

    # Plain attributes, since reading Tensor's own would go through __torch_function__.
    shape: Any = None
    dtype: Any = None
    device: Any = None

    @classmethod
    def of(
        cls,
        step: Source,
        side: int,
        stored: Any,
        shape: Any,
        transposed: bool,
        dtype: torch.dtype,
        device: torch.device,
    ) -> "LazyTensor":
        self = _wrapper(cls, shape, dtype=dtype, device=device)
        self.step, self.side, self.stored, self.shape = step, side, stored, torch.Size(shape)
        self.transposed, self.dtype, self.device = transposed, dtype, device
        return self

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return part if isinstance(part, StandIn) else part.as_subclass(ReadOnlyTensor)

    @property
    def ndim(self) -> int:  # type: ignore[override]
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:  # first, since a decode step should pay for nothing else
            result = packed_attention(*args, **(kwargs or {}))
            return _on_dense(func, args, kwargs or {}) if result is None else result
        refuse_writes(cls, func, args, kwargs or {})
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__.__name__ not in ("T", "mT", "H", "mH", "data", "real"):  # type: ignore[attr-defined]
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args)
        return super().__torch_function__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _on_dense(func, args, kwargs or {})
