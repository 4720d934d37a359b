"""Which back end serves a device. Each is imported at its first use."""

import warnings
from functools import cache
from importlib import import_module
from types import ModuleType

import torch

from turboquant_hf.layout import MOST_HEAD_WIDTH, Layout


def _triton_starts(device: torch.device) -> bool:
    try:
        import_module("turboquant_hf.kernels.triton_start").start(device)
    # Triton has no error class for a missing compiler, header or driver library: each raises something else.
    except Exception as error:
        # These are faults of the moment and not of the installation, and a slower back end would only hide them.
        if isinstance(error, MemoryError | torch.AcceleratorError) or "out of memory" in str(error):
            raise
        warnings.warn(
            f"Triton cannot start, so packed attention runs in plain PyTorch, which is slower. "
            f"{type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


@cache
def backend_for(device: torch.device) -> ModuleType:
    """A module with the functions of `reference`."""
    name = "reference"
    if device.type == "cpu":
        name = "cpu"
    elif device.type == "cuda" and _triton_starts(device):
        name = "gpu"
    return import_module(f"turboquant_hf.kernels.{name}")


def backend_of(layout: Layout, device: torch.device) -> ModuleType:
    """The same, for one layout. Only the reference has the polar codec, and Triton's tiles have a limit."""
    if layout.method == "polar" or (device.type != "cpu" and layout.width > MOST_HEAD_WIDTH):
        return import_module("turboquant_hf.kernels.reference")
    return backend_for(device)
