"""Reading and writing by address, in plain PyTorch. Addresses are looked up in `Tables.memory`."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from turboquant_hf.kernels.tables import Tables

# As half of any float, this is NaN.
_NOWHERE = 0x7FFF


class Records:
    """Records of a table, whose fields are read by name."""

    def __init__(self, words: Tensor, kind: np.dtype) -> None:
        self.words, self.kind = words, kind

    def __getitem__(self, name: str) -> Tensor:
        return self.words[..., self.kind.fields[name][1] // 8]  # type: ignore[index]

    def part(self, name: str, side: int) -> "Records":
        pair, offset = self.kind.fields[name][:2]  # type: ignore[index]
        return Records(self.words[..., (offset + side * pair.base.itemsize) // 8 :], pair.base)


def _slabs(tables: Tables, addresses: Tensor, words: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Tensors that the addresses may lie in, as int16, each with their indices there and which of those are right."""
    memory = tables.memory
    if not tables.is_fixed and len(memory) > 1:
        memory = sorted(memory, key=lambda slab: slab.data_ptr())
        starts = torch.tensor([slab.data_ptr() for slab in memory], device="cpu").to(addresses.device)
        found = torch.bucketize(addresses.contiguous(), starts, right=True).unique().tolist()
        memory = [memory[index - 1] for index in found if index]
    for slab in (each.view(torch.int16).flatten() for each in memory):
        if len(slab) >= words:
            index = (addresses - slab.data_ptr()) // 2
            clamped = index.clamp(0, len(slab) - words)
            yield slab, clamped, index == clamped


def fetch(tables: Tables, addresses: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """[*addresses, count]. An address that leads nowhere gives NaN."""
    words = count * dtype.itemsize // 2
    out = addresses.new_full((*addresses.shape, words), _NOWHERE, dtype=torch.int16)
    for slab, index, inside in _slabs(tables, addresses, words) if words else ():
        runs = slab.unfold(0, words, 1)
        if tables.is_fixed:
            out = runs[index].where(inside[..., None], out)
        else:
            out[inside] = runs[index[inside]]
    return out.view(dtype) if words else out.to(dtype)


def store(tables: Tables, addresses: Tensor, vectors: Tensor, wanted: Tensor) -> None:
    """Write vectors [*addresses, n] where they are `wanted`."""
    new = vectors.clone(memory_format=torch.contiguous_format).view(torch.int16)
    for slab, index, inside in _slabs(tables, addresses, new.shape[-1]):
        index = index[..., None] + torch.arange(new.shape[-1], device=index.device)
        # Shapes may not depend on the data. So what is not wanted is written too, as an addition of zero.
        changes = (new - slab[index]) * (inside & wanted)[..., None]
        slab.index_add_(0, index.flatten(), changes.flatten())
