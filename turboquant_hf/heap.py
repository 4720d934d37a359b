"""Memory for what lives long."""

import math
import mmap

import torch
from torch import Tensor

# Anything smaller would waste much of its last page of memory.
_LEAST_MAPPED = 2**16


def lasting_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """On a CPU, zeros in a mapping of their own.

    On the heap they would settle between a prompt's temporaries, and keep the holes resident.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or nbytes < _LEAST_MAPPED:
        return torch.zeros(shape, dtype=dtype, device=device)
    return torch.frombuffer(mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY), dtype=dtype).view(shape)
