"""Which back end serves a device. Each is imported at its first use."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

from turboquant_hf.layout import MOST_HEAD_WIDTH, Layout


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
    """The same, for one layout. Only the reference has the polar codec, and Triton's tiles have a limit."""
    if layout.method == "polar" or (device.type != "cpu" and layout.width > MOST_HEAD_WIDTH):
        return import_module("turboquant_hf.kernels.reference")
    return backend_for(device)
