"""A machine with one CUDA device, as far as Triton can tell. Its real compiler and launcher run, and kernels do not.

With `TURBOQUANT_BACKEND=triton`, this shows what a step costs the host, and nothing of its time on a GPU.
"""

import ctypes
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class NullDriver:
    """Make one in a fresh process with no GPU, before Triton's first launch. It needs gcc."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        library, source = Path(self._folder.name) / "libcuda.so.1", Path(__file__).with_suffix(".c")
        subprocess.run(["gcc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", source, "-o", library], check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = self._folder.name
        self._library = ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)

    def activate(self) -> None:
        """Triton would look for a driver only if torch had a GPU."""
        from triton.backends.nvidia.driver import CudaDriver
        from triton.runtime import driver

        cuda = CudaDriver()
        cuda.get_current_device, cuda.get_current_stream = lambda: 0, lambda device: 0
        cuda.get_device_capability = lambda device: (9, 0)
        driver.set_active(cuda)

    @property
    def launches(self) -> int:
        return ctypes.c_int.in_dll(self._library, "launches").value

    @property
    def kernels(self) -> int:
        """Those compiled or read from Triton's cache so far."""
        return ctypes.c_int.in_dll(self._library, "kernels").value


class Operations(TorchDispatchMode):
    """Counts what torch would launch on a GPU, and how often the host would wait for it."""

    _SYNCS = ("_local_scalar_dense", "nonzero", "_unique2", "masked_select", "equal", "_linalg_eigh")
    _READS = ("numpy", "tolist")  # which reach no dispatcher

    def __init__(self) -> None:
        super().__init__()
        self.launches, self.syncs = Counter[str](), 0

    def _counted(self, read: Any) -> Any:
        def counted(tensor: torch.Tensor) -> Any:
            self.syncs += 1
            return read(tensor)

        return counted

    def __enter__(self) -> "Operations":
        for name in self._READS:
            setattr(torch.Tensor, name, self._counted(getattr(torch.Tensor, name)))
        return super().__enter__()

    def __exit__(self, *exception: Any) -> None:
        for name in self._READS:
            delattr(torch.Tensor, name)
        super().__exit__(*exception)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        self.syncs += name in self._SYNCS
        if name == "lift_fresh":  # a tensor made of the host's data, which would be uploaded
            self.launches["upload"] += 1
        elif not (func.is_view or "empty" in name or name == "_unsafe_view"):
            self.launches[name] += 1
        return func(*args, **(kwargs or {}))
