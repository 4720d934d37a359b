"""Which back end serves a device. Each is imported at its first use."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from turboquant_hf.layout import Layout


@cache
def backend_for(device: torch.device) -> ModuleType:
    """A module with the functions of `reference`."""
    name = "reference"
    if device.type == "cpu":
        name = "cpu"
    elif device.type == "cuda" and find_spec("triton"):
        name = "gpu"
    return import_module(f"turboquant_hf.kernels.{name}")


def backend_of(layout: Layout, device: torch.device) -> ModuleType:
    """The same, for one layout: only the reference has the polar codec."""
    return (
        import_module("turboquant_hf.kernels.reference") if layout.method == "polar" else backend_for(device)
    )
