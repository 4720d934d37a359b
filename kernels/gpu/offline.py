"""Compile the Triton kernels with no GPU, and count what the compiler made of them.

The real launchers run on small CPU tensors, with each launch turned into a compilation, so the
kernels are specialised exactly as they would be in use.
"""

import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from turboquant_hf.format.layout import PAGE
from turboquant_hf.kernels import gpu
from turboquant_hf.kernels.gpu import attention, settings, start
from turboquant_hf.kernels.gpu.launching import Launcher

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_89": GPUTarget("cuda", 89, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class KernelReport(NamedTuple):
    kernel: str
    target: str
    registers: int
    spill_bytes: int
    shared_bytes: int
    # In a step's loop over pages, with all of its branches. Instructions count once a thread.
    instructions_per_element: float | None
    tensor_cores: bool
    widest_load: int  # bytes


class _NoDevice:
    """All that Triton asks of a driver in order to compile."""

    def __init__(self, name: str) -> None:
        self.name = name

    def get_current_device(self) -> str:
        return self.name

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self.name]


class _Listing(NamedTuple):
    registers: int
    spill_bytes: int
    instructions: list[str]
    loops: list[range]  # of instruction indices


def _nvidia_listing(compiled: Any) -> _Listing:
    with tempfile.TemporaryDirectory() as folder:
        (binary := Path(folder) / "kernel.cubin").write_bytes(compiled.asm["cubin"])
        text = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", binary], text=True, stderr=subprocess.DEVNULL
        )
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?);", text)
    jumps = ((i, re.search(r"\bBRA\b.*0x([0-9a-f]+)", line)) for i, line in enumerate(instructions))
    # Rare paths lie after the kernel's end, and jump back into it.
    end = max(i for i, line in enumerate(instructions) if "EXIT" in line)
    loops = [range(int(jump[1], 16) // 16, i + 1) for i, jump in jumps if jump and i < end]
    registers, stack = re.findall(r"REG:(\d+) STACK:(\d+)", text)[0]
    return _Listing(int(registers), int(stack), instructions, loops)


def _amd_listing(compiled: Any) -> _Listing:
    text = compiled.asm["amdgcn"]
    lines = re.findall(r"^(\.LBB\w+):|^\t([a-z]\w+_.*)", text, re.MULTILINE)
    instructions, labels, loops = list[str](), {}, []
    for label, instruction in lines:
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if "branch" in instruction and instruction.split()[1] in labels:
            loops.append(range(labels[instruction.split()[1]], len(instructions)))
    registers, scratch = (
        int(re.findall(rf"\.{key}:\s+(\d+)", text)[0]) for key in ("vgpr_count", "private_segment_fixed_size")
    )
    return _Listing(registers, scratch, instructions, loops)


def _report(compiled: Any, target: str, elements: int) -> KernelReport:
    listing = (_nvidia_listing if TARGETS[target].backend == "cuda" else _amd_listing)(compiled)
    hot, cost = listing.instructions, None
    if elements:
        hot = [listing.instructions[i] for i in max(listing.loops, key=len)]
        cost = len(hot) * compiled.metadata.num_warps * TARGETS[target].warp_size / elements
    text = "\n".join(hot)
    loads = [int(bits or 32) // 8 for bits in re.findall(r"\bLDG\.E(?:\.[US]?(\d+))?", text)]
    loads += [4 * int(words or 1) for words in re.findall(r"(?:global|buffer|flat)_load_dword(?:x(\d))?", text)]
    tensor_cores = bool(re.search(r"\bHG?MMA\b|v_mfma", text))
    usage = (listing.registers, listing.spill_bytes, compiled.metadata.shared)
    return KernelReport(compiled.name, target, *usage, cost, tensor_cores, max(loads, default=2))


def _page_elements(launcher: Launcher) -> int:
    """The key and value elements that one turn of the fused kernel's page loop reads, and 0 for other kernels."""
    shape = launcher.constants[-1]
    return (
        PAGE * (shape.key_width + shape.value_width)
        if launcher.kernel is attention.attend_parts and shape.block <= 8
        else 0
    )


@contextmanager
def targeting(target: str, launch: Callable[..., None]) -> Iterator[None]:
    """Within it, launchers compile for that target, and `launch` stands in for calling one."""
    start.ensure_cache()
    capability = TARGETS[target].arch if TARGETS[target].backend == "cuda" else 0
    with (
        mock.patch.object(triton.runtime.driver, "_active", _NoDevice(target)),
        mock.patch.object(settings, "gpu_of", lambda _: settings.Gpu(1, capability)),
        mock.patch.object(Launcher, "__call__", launch),
        mock.patch.object(gpu, "_launchers", {}),
    ):
        yield


def compile_launches(target: str, launches: Callable[[], object], tiers: int = settings.TIERS) -> list[KernelReport]:
    """Report on every kernel that `launches` would start through `kernels.gpu`. None of them runs."""
    reports: dict[Launcher, KernelReport] = {}

    def compile_only(launcher: Launcher, grid: tuple[int, ...], *args: Any) -> None:
        if launcher not in reports:
            reports[launcher] = _report(launcher.compile(*args), target, _page_elements(launcher))

    with targeting(target, compile_only), mock.patch.object(settings, "TIERS", tiers):
        launches()
    return list(reports.values())


def loop_costs(target: str, attend: Callable[[], object]) -> dict[int, float]:
    """The instructions an element that the page loop executes, if every piece has a tier of so many bits, or 0.

    A tier's code is what the loop loses when it is compiled without that tier. No page is taken to be skipped.
    """

    def cost(tiers: int) -> float:
        return compile_launches(target, attend, tiers)[0].instructions_per_element or 0

    whole = cost(settings.TIERS)
    own = {bits: whole - cost(settings.TIERS & ~bits) for bits in (2, 4, 8)}
    return {bits: whole - sum(own.values()) + own.get(bits, 0) for bits in (0, *own)}
