"""Launching Triton kernels without its argument binder, which would be most of what a decode step costs the host.

The binder also compiles a kernel anew whenever an integer becomes 1 or a multiple of 16, as lengths and strides do
in mid-generation. A `Launcher` compiles once, for arguments about which nothing can be assumed.
"""

from typing import Any, NamedTuple

import torch
import triton
from triton.runtime import driver

# Pages are found through a table, which the software pipeliner cannot follow.
OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}
MOST_REGISTERS = 255  # a thread
_PROFILERS = triton.knobs.runtime.launch_enter_hook.calls


class Strided(NamedTuple):
    """A tensor [batch, heads, n, width] of any alignment, whose last axis is contiguous."""

    data: Any  # a tensor, and inside a kernel its pointer
    strides: tuple[int, int, int]


class _Unaligned:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def data_ptr(self) -> int:
        return 1


def _general(argument: Any) -> Any:
    """The least special value of an argument's type: strides have 64 bits, and other integers 32."""
    if isinstance(argument, Strided):
        return Strided(_Unaligned(argument.data.dtype), (2**32 + 1,) * 3)
    if isinstance(argument, tuple):
        return type(argument)(*map(_general, argument))
    return 3 if isinstance(argument, int) else argument


class Launcher:
    """A kernel with its constants. Every call must bring the same dtypes, `None` in the same places, and plain
    tensors aligned to 16 bytes."""

    def __init__(
        self, kernel: Any, device: torch.device, warps: int, *constants: Any, registers: int = MOST_REGISTERS
    ) -> None:
        self.kernel, self.index, self.warps, self.constants = kernel, device.index, warps, constants
        self.registers = registers
        self.compiled: Any = None

    def _named(self, args: tuple[Any, ...]) -> list[Any]:
        """Triton's launcher copies any tuple but a plain one, so they come plain and are named by the kernel."""
        kinds = self.kernel.fn.__annotations__.values()
        return [kind(*x) if isinstance(x, tuple) else x for x, kind in zip(args, kinds, strict=False)]

    def compile(self, *args: Any) -> Any:
        # Left to choose, ptxas spills a few registers to fit one more program on a multiprocessor.
        limit = {"maxnreg": self.registers} if driver.active.get_current_target().backend == "cuda" else {}
        return self.kernel.warmup(
            *map(_general, self._named(args)), *self.constants, grid=(1,), num_warps=self.warps, **OPTIONS, **limit
        )

    def __call__(self, grid: tuple[int, ...], *args: Any) -> None:
        if not (compiled := self.compiled) and not isinstance(self.kernel, triton.JITFunction):  # the interpreter
            return self.kernel[grid](*self._named(args), *self.constants)
        gpus = driver.active
        if (current := gpus.get_current_device()) != self.index and self.index is not None:
            with torch.cuda.device(self.index):
                return self(grid, *args)
        if not compiled:
            compiled = self.compiled = self.compile(*args)
        if _PROFILERS:
            return compiled[grid](*args, *self.constants)
        # What that does, but for describing the launch to profilers.
        stream, run = gpus.get_current_stream(current), compiled.run
        run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *args, *self.constants)
