"""Tensors that are made once, and that kernels find by their addresses."""

from collections.abc import Callable, Hashable
from functools import wraps


def constant[*Arguments, T](make: Callable[[*Arguments], T]) -> Callable[[*Arguments], T]:
    """`functools.cache`, but the first result stays. There, a slower thread's replaces it, and so frees its memory."""
    kept: dict[Hashable, T] = {}

    @wraps(make)
    def find(*arguments: *Arguments) -> T:
        return kept[arguments] if arguments in kept else kept.setdefault(arguments, make(*arguments))

    return find
