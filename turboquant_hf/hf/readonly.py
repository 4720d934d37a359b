"""Dequantized tokens that refuse to be edited, since the edit would never reach the packed ones."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_IN_PLACE_OPERATORS = {
    f"__{name}__" for name in ("setitem", "iadd", "isub", "imul", "itruediv", "idiv", "ifloordiv", "imod", "ipow")
}


def refuse_writes(kind: type, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    """Raise if the call would write into a tensor of this `kind`."""
    name = getattr(func, "__name__", "")
    in_place = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
    if in_place or name in _IN_PLACE_OPERATORS or kwargs.get("inplace"):
        written = args[:1] or kwargs.get("tensor")  # as `torch.nn.init` passes it
    else:
        written = kwargs.get("out")
    if any(isinstance(x, kind) for x in tree_leaves(written)):
        raise RuntimeError(
            f"{name} would change cached keys or values in place, which packed tokens cannot follow; "
            "edit a clone(), and assign that to the layer's keys or values"
        )


class ReadOnlyTensor(Tensor):
    """Its views are read-only too, and every other result is an ordinary tensor."""

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        refuse_writes(cls, func, args, kwargs or {})
        held: list[Tensor] = []

        def plain(x: Tensor) -> Tensor:
            held.append(x.as_subclass(Tensor))
            return held[-1]

        def guarded(x: Tensor) -> Tensor:
            is_view = type(x) is Tensor and any(x.untyped_storage() is y.untyped_storage() for y in held)
            return x.as_subclass(cls) if is_view else x

        args, kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        return tree_map_only(Tensor, guarded, func(*args, **kwargs))

    def numpy(self, *, force: bool = False) -> Any:
        array = self.as_subclass(Tensor).numpy(force=force)
        array.flags.writeable = False
        return array
