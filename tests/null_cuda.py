"""A machine with one CUDA device, as far as Triton can tell. Its real compiler and launcher run, and kernels do not."""

import ctypes
import os
import subprocess
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch

_folder = tempfile.TemporaryDirectory()


def install():
    """Call this in a fresh process, before Triton's first launch. It needs gcc."""
    library, source = Path(_folder.name) / "libcuda.so.1", Path(__file__).with_suffix(".c")
    subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = _folder.name
    torch.cuda.is_available = lambda: True
    torch.cuda.device = nullcontext
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=0)
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def launches(driver):
    return ctypes.c_int.in_dll(driver, "launches").value
