"""Run the PTX that Triton compiles on CPU tensors. Its interpreter checks a kernel, and this checks the compiler too.

Warps take turns from barrier to barrier, in either order, so a missing barrier shows. Hopper's warp-group products
are not emulated, and neither is what `ptxas` makes of the PTX.
"""

from itertools import product

import numpy as np
import torch

from emulator.program import Program
from emulator.warp import Warp


def _parameters(args):
    for arg in args:
        if isinstance(arg, tuple):
            yield from _parameters(arg)
        elif isinstance(arg, torch.Tensor):
            yield arg.data_ptr()
        elif arg is not None:
            yield int(np.float32(arg).view(np.uint32) if isinstance(arg, float) else arg)


@np.errstate(all="ignore")
def launch(launcher, grid, *args):
    """For `offline.targeting`, in a process where Triton is not interpreting."""
    compiled = launcher.compiled = launcher.compiled or launcher.compile(*args)
    program, parameters = Program(compiled.asm["ptx"]), [*_parameters(args)]
    for block in product(*map(range, grid)):
        shared = np.full(compiled.metadata.shared // 16 * 16 + 16, 0xFF, np.uint8)
        warps = [Warp(program, parameters, shared, grid, block, index).run() for index in range(launcher.warps)]
        warps = warps[::-1] if sum(block) % 2 else warps
        while warps:
            warps = [warp for warp in warps if next(warp, False)]
