"""Getting Triton ready, and finding out whether it can run on this machine at all."""

import os
import shutil
import tempfile
from functools import cache

import torch
import triton
import triton.language as tl
from torch.torch_version import TorchVersion


@cache
def _temporary_cache() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="triton-")


def ensure_cache() -> None:
    """Triton cannot compile without a folder to write to. If it has none, lend it one until the process ends."""
    try:
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
        tempfile.TemporaryFile(dir=triton.knobs.cache.dir).close()
    except OSError:
        triton.knobs.cache.dir = _temporary_cache().name


@triton.jit
def _nothing(unused: tl.int32) -> None:
    pass


def _has_compiler() -> bool:
    return bool(triton.knobs.build.impl or "CC" in os.environ or shutil.which("gcc") or shutil.which("clang"))


def start(device: torch.device) -> None:
    """Compile and launch a kernel that touches no memory. Whatever this raises, every real kernel would."""
    version = TorchVersion(triton.__version__)
    if version < "3.6":
        raise RuntimeError(f"Triton 3.6 or later is needed, and this is {version}")
    # Until 3.7 each kernel has its own launcher in C, so finding this one's in the cache would prove nothing.
    if version < "3.7" and not _has_compiler():
        raise RuntimeError("found no C compiler: install gcc or clang, or set CC")
    ensure_cache()
    with torch.cuda.device(device):
        _nothing[(1,)](0)
