"""Memory for a layer's pages, bases and tails.

Blocks are counted by Python's own references, so one is freed with the last row, copy or call that uses it.
"""

import math
import mmap
import sys
from bisect import insort
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import addressof, c_char
from itertools import chain
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from turboquant_hf.format.layout import PAGE

Spec = tuple[tuple[int, ...], torch.dtype]
# Memory is handed out in rows of a page.
ROW_BYTES = 2 * PAGE
# A smaller slab would waste much of its mapping's last page.
_LEAST_MAPPED = 2**16


@contextmanager
def bookkeeping(device: torch.device) -> Iterator[None]:
    """Tensors made here are ordinary and in the dtypes asked for, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def rows_for(shape: Sequence[int], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // ROW_BYTES)


def _mapped(nbytes: int) -> mmap.mmap:
    """Taking all its pages at once is several times faster than a fault for each."""
    try:
        return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE | mmap.MAP_POPULATE)
    except OSError as error:
        raise MemoryError(f"could not map {nbytes:,} bytes for the cache") from error


class Slab:
    def __init__(self, rows: int, device: torch.device, is_brief: bool = True) -> None:
        # On glibc's heap, it would settle between a prompt's temporaries, and keep the holes resident.
        if not is_brief and device.type == "cpu" and sys.platform == "linux" and rows * ROW_BYTES >= _LEAST_MAPPED:
            self.memory: mmap.mmap | Tensor = _mapped(rows * ROW_BYTES)
        else:
            self.memory = torch.empty(max(rows, 1) * PAGE, dtype=torch.int16, device=device)

    @property
    def words(self) -> Tensor:
        """Even a tensor's few hundred bytes of bookkeeping would keep a hole open, so a mapping's is not kept."""
        if isinstance(self.memory, Tensor):
            return self.memory
        with torch.inference_mode(False):
            return torch.frombuffer(self.memory, dtype=torch.int16)

    @property
    def address(self) -> int:
        return self.memory.data_ptr() if isinstance(self.memory, Tensor) else addressof(c_char.from_buffer(self.memory))

    def release(self, start: int, rows: int) -> None:
        """Nothing: it was made for a few blocks that live and die together."""


class Reserve(Slab):
    """A slab that is allocated ahead, and whose rows are used again."""

    def __init__(self, rows: int, device: torch.device) -> None:
        super().__init__(rows, device)
        self.holes, self.released = [(0, rows)], list[tuple[int, int]]()

    def release(self, start: int, rows: int) -> None:
        # The garbage collector may call this at any time, in the middle of `take` too.
        self.released.append((start, start + rows))

    def take(self, rows: int) -> int | None:
        """The start of the first hole that is large enough."""
        while self.released:
            insort(self.holes, self.released.pop())
        holes = self.holes[:1]
        for start, stop in self.holes[1:]:
            holes[-1:] = [(holes[-1][0], stop)] if holes[-1][1] == start else [holes[-1], (start, stop)]
        self.holes = holes
        for index, (start, stop) in enumerate(holes):
            if stop - start >= rows:
                holes[index : index + 1] = [(start + rows, stop)] if stop - start > rows else []
                return start
        return None

    @property
    def free_bytes(self) -> int:
        return ROW_BYTES * sum(stop - start for start, stop in (*self.holes, *self.released))


class Commons:
    """The reserves of layers that trade bits. One that was allotted more takes the room that another will not need."""

    def __init__(self) -> None:
        # In order of arrival. A set's order, and so what fits, would change from run to run.
        self.reserves: WeakKeyDictionary[Reserve, None] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Commons, ()  # a copy of a cache has reserves of its own

    def beside(self, own: Reserve) -> Iterator[Reserve]:
        """One of another size is for an earlier batch, and about to go."""
        return (x for x in self.reserves if (len(x.words), x.words.device) == (len(own.words), own.words.device))


class Block:
    """Room for one tensor."""

    __slots__ = ("dtype", "rows", "shape", "slab", "start")

    def __init__(self, slab: Slab, start: int, shape: tuple[int, ...], dtype: torch.dtype) -> None:
        self.slab, self.start, self.rows, self.shape, self.dtype = slab, start, rows_for(shape, dtype), shape, dtype

    def __del__(self) -> None:
        if self.rows:
            self.slab.release(self.start, self.rows)

    @property
    def address(self) -> int:
        return self.slab.address + self.start * ROW_BYTES

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def tensor(self) -> Tensor:
        start = self.start * PAGE
        words = self.slab.words[start : start + self.nbytes // 2]
        words = words if self.dtype == torch.int16 else words.view(self.dtype)
        return words if len(self.shape) == 1 else words.view(self.shape)


class PagePool:
    """Growth adds a slab of just the size needed, so it copies nothing and leaves no slack.

    That takes no state, so copies of a cache share a pool across threads. A pool with a reserve has one owner.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.reserve: Reserve | None = None
        self.commons: Commons | None = None
        self.is_shared = False

    def _reserved(self, rows: int, borrows: bool) -> tuple[Slab, int] | None:
        if self.reserve:
            for reserve in chain([self.reserve], self.commons.beside(self.reserve) if self.commons and borrows else ()):
                if (start := reserve.take(rows)) is not None:
                    return reserve, start
        return None

    def allocate(self, specs: Sequence[Spec], borrows: bool = True, is_brief: bool = False) -> list[Block]:
        """Adjacent blocks, in a reserve if one has room. `is_brief` ones are replaced within a few steps."""
        sizes = [rows_for(*spec) for spec in specs]
        slab, start = self._reserved(sum(sizes), borrows) or (Slab(sum(sizes), self.device, is_brief), 0)
        return [Block(slab, start + sum(sizes[:index]), *spec) for index, spec in enumerate(specs)]

    def tail(self, spec: Spec, stays: bool = False, is_brief: bool = False) -> Block:
        """In another layer's reserve only if it `stays`. Tails that come and go leave holes too small for pages."""
        return self.allocate([spec], stays, is_brief)[0]

    def store(self, tensors: Sequence[Tensor]) -> list[Block]:
        blocks = self.allocate([(tuple(tensor.shape), tensor.dtype) for tensor in tensors])
        write(blocks, tensors)
        return blocks


def write(blocks: Sequence[Block], tensors: Sequence[Tensor]) -> None:
    """On a GPU, contiguous tensors of one dtype take one launch for every hundred or so."""
    if blocks:
        torch._foreach_copy_([block.tensor for block in blocks], list(tensors))
