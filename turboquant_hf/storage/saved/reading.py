"""What every format's reader needs.

Kernels read by address, so no shape, dtype or index is believed until the header and the config bear it out.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from turboquant_hf.format.bases import plain_basis
from turboquant_hf.format.layout import PAGE, Layout
from turboquant_hf.kernels.tables import Geometry, Side
from turboquant_hf.storage.contents import Contents
from turboquant_hf.storage.history import Frame
from turboquant_hf.storage.reserving import listable_stretches
from turboquant_hf.storage.settings import Settings

FLOATS = ("float16", "bfloat16", "float32", "float64")
ANY, SOME = range(2**20), range(1, 2**20)

Sizes = int | tuple[int, ...] | range  # one, or a choice


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def require(condition: Any, fault: str) -> None:
    if not condition:
        raise ValueError(f"it is damaged: {fault}")


class Reader:
    """An open file's tensors, on the CPU. Each is read once."""

    def __init__(self, file: Any) -> None:
        self.file, self.unread = file, set(file.keys())

    def shape(self, name: str) -> list[int]:
        require(name in self.unread, f"the tensor {name} is missing")
        return self.file.get_slice(name).get_shape()

    def __call__(self, name: str, dtypes: str | tuple[str, ...], *sizes: Sizes) -> Tensor:
        shape, choices = self.shape(name), [(size,) if isinstance(size, int) else size for size in sizes]
        fits = len(shape) == len(choices) and all(size in own for size, own in zip(shape, choices, strict=True))
        wanted = ", ".join("n" if isinstance(own, range) else " or ".join(map(str, own)) for own in choices)
        require(fits, f"{name} has shape {shape}, which contradicts the [{wanted}] that the rest of the file gives")
        tensor, dtypes = self.file.get_tensor(name), (dtypes,) if isinstance(dtypes, str) else dtypes
        found = dtype_name(tensor.dtype)
        require(found in dtypes, f"{name} has dtype {found}, not {' or '.join(dtypes)}")
        self.unread.remove(name)
        return tensor


def frame_of(layout: Layout, seed: int, basis: Tensor, importance: Tensor) -> Frame[Tensor]:
    """A file has even the plain rotation, which another machine might round otherwise. If not, it is shared again."""
    is_plain = not layout.method.is_adaptive and torch.equal(basis, plain_basis(layout, seed, basis.device).matrix)
    return Frame() if is_plain else Frame(None, basis, importance)


def geometry_of(prefix: str, settings: Settings, sides: Sequence[Side], is_packed: bool) -> Geometry:
    require(sides[0].width, f"{prefix} has keys of no width")
    # Autocast can leave the two in different dtypes, but float64 takes other kernels.
    is_alike = (sides[0].dtype == torch.float64) == (sides[1].dtype == torch.float64)
    require(is_alike, f"the keys and values of {prefix} disagree in dtype")
    if not is_packed:
        return settings.geometry(sides)
    # Layouts are compiled into kernels. Whether the queries were hidden when packing began is not recorded.
    possible = (replace(settings, is_blind=is_blind, has_queries=False).geometry(sides) for is_blind in (False, True))
    geometry = next((each for each in possible if each.sides == tuple(sides) and each.layouts), None)
    require(geometry, f"{prefix} has bits or a layout that its recipe cannot give")
    assert geometry
    return geometry


def check_row(prefix: str, settings: Settings, geometry: Geometry, row: Contents) -> None:
    """What a row's tensors must say, once their shapes are right."""
    history, pins, needed = row.history, row.parts.pins, settings.visible_from(row.length)
    for side, start in zip(geometry.sides, row.starts, strict=True):
        require(not side.layout or start == history.end, f"{prefix} has dropped tokens that it would have packed")
        oldest = history.first * PAGE if side.layout else start
        require(oldest <= needed, f"{prefix} lacks its tokens before {oldest}")
    ordered = pins.sort().values
    repeated = (ordered.diff() == 0) & (ordered[..., 1:] >= 0)
    is_possible = (pins >= -1).all() and (pins < history.end).all() and not repeated.any()
    require(is_possible and (geometry.layouts or not pins.numel()), f"{prefix} has pins at impossible positions")
    is_listable = not settings.max_length or len(history.stretches) <= listable_stretches(history.pages)
    require(is_listable, f"{prefix} has impossible segments")
