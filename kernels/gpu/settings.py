"""What each Triton kernel is compiled for, and how it is launched. A `Gpu` decides all of it."""

from dataclasses import asdict, dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import cdiv, knobs, next_power_of_2

from turboquant_hf.format import polar
from turboquant_hf.format.layout import CHUNK, Group, Layout
from turboquant_hf.kernels.gpu.addressing import Shape
from turboquant_hf.kernels.gpu.codes import Codebooks
from turboquant_hf.kernels.gpu.encoding import Format
from turboquant_hf.kernels.gpu.even import TINY
from turboquant_hf.kernels.gpu.launching import MOST_REGISTERS
from turboquant_hf.kernels.tables import Side

# The widths up to which allotted codes get a decoder of their own, in a step, which is bound by decoding.
TIERS = 2 | 4 | 8
# Queries a program: most models' query group, a tensor-core tile's N, and as many as registers allow.
BLOCKS = (4, 8, 16)
# A split pays for two changes of basis, which read as much as four pages. Only a GPU with room to spare gets shorter.
_REPAYING_PAGES = 4
# A multiprocessor holds so many of the leanest programs, and so many waves of them keep the last one short.
_RESIDENT, _WAVES = 6, 2
_LEAN_REGISTERS = 2**16 // (_RESIDENT * 64) // 8 * 8
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


class Gpu(NamedTuple):
    processors: int
    capability: int  # 90 for sm_90, and 0 on AMD

    @property
    def has_tensor_cores(self) -> bool:
        """That Triton uses. It leaves sm_75's idle."""
        return not 0 < self.capability < 80

    def precision(self, *dtypes: torch.dtype) -> str:
        """For products of such tensors. Three passes give float32's accuracy, and one is exact for half floats."""
        return "ieee" if self.capability < 80 else "tf32x3" if torch.float32 in dtypes else "tf32"

    def split_pages(self, head_pages: int, tokens: int) -> int:
        """Many tokens bring a program for each 16 or so, which is eight warps."""
        work = head_pages * max(tokens // 4, 1)
        in_one_wave = cdiv(work, self.processors * _RESIDENT)
        return max(cdiv(in_one_wave, _WAVES), min(in_one_wave, _REPAYING_PAGES), 2)


def gpu_of(device: torch.device) -> Gpu:
    """Tensors on a CPU, as the interpreter has, get an H100's settings."""
    return _installed(device) if device.type == "cuda" else Gpu(132, 90)


@cache
def _installed(device: torch.device) -> Gpu:
    found = torch.cuda.get_device_properties(device)
    return Gpu(found.multi_processor_count, 0 if torch.version.hip else 10 * found.major + found.minor)


class Sizes(NamedTuple):
    heads: int
    width: int


class Tiling(NamedTuple):
    warps: int
    block: int  # queries a program
    chunks: int  # of a piece, at most
    tiers: int = 8
    tiny: float = TINY.value


def tiling(gpu: Gpu, sides: tuple[Side, ...], is_masked: bool, block: int = 8) -> Tiling:
    """For a loop over these sides' pages, and one of the `BLOCKS`. It has the fewest warps whose registers suffice."""
    layouts, width = [side.layout for side in sides if side.layout], max(side.width for side in sides)
    if not gpu.has_tensor_cores:
        return Tiling(8, 4, 2)
    # Some of AMD's matrix cores take subnormal numbers for zero, so there codes are scaled up first.
    tiny = TINY.value * (1 if gpu.capability else 2**10)
    if block > 8:
        return Tiling(8, block if width <= 128 else 8, 2, tiny=tiny)
    if any(layout.method.is_allotted for layout in layouts):
        # From four warps on, sm_90 takes its wide products, which cost more registers than the warps bring.
        # Triton 3.6 also compiles the loop wrongly for four, at width 512.
        return Tiling(2, block, 4 if width <= 128 else 8, TIERS if width <= 256 else 8, tiny)
    if width > 128 or not all(layout.method.has_formula for layout in layouts):
        return Tiling(8, 8, 8)
    is_light = not any(layout.sketch for layout in layouts) and sum(layout.rows for layout in layouts) <= 60
    warps = 2 if layouts and is_light and not is_masked else 4
    # At two chunks a warp, each thread loads 16 bytes at a time.
    return Tiling(warps, 8, 2 * warps)


@dataclass(frozen=True)
class Piece(Group):
    """A group, or a part of one, whose count of chunks is a power of two."""

    tiers: int
    tiny: float  # what an allotted code's lowest bit counts for in a product
    is_polar: bool
    has_byte_scales: bool


class _Constant(tl.constexpr):
    """What the compiler passes between functions, and whose fields the interpreter can read."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.value, name)


@dataclass(frozen=True)
class Pieces:
    """A layout's, or none for a side that stays exact. Triton 3.6 cannot take them as a tuple."""

    cut: tuple[Piece, ...]

    def __len__(self) -> int:
        return len(self.cut)

    def __getitem__(self, index: int) -> _Constant:
        return _Constant(self.cut[index])


def pieces(layout: Layout | None, tiles: Tiling) -> Pieces:
    if not layout:
        return Pieces(())
    cut, method = [], layout.method
    for group in layout.groups:
        whole = Piece(
            **asdict(group),
            tiers=tiles.tiers,
            tiny=tiles.tiny,
            is_polar=not method.is_scalar,
            has_byte_scales=method.has_byte_scales,
        )
        done = 0
        while done < group.chunks:
            chunks = min(1 << ((group.chunks - done).bit_length() - 1), tiles.chunks)
            cut.append(
                replace(whole, column=group.column + done * CHUNK, chunks=chunks, row=group.row + done * group.bits)
            )
            done += chunks
    return Pieces(tuple(cut))


@cache
def books(layout: Layout | None, device: torch.device) -> Codebooks:
    if not layout:
        return Codebooks(None)
    if layout.method.is_scalar:
        return Codebooks(torch.from_numpy(layout.levels).to(device, torch.float16))
    factors = torch.from_numpy(polar.factors(layout.padded, layout.bits[0]))
    return Codebooks(factors.permute(1, 2, 0).contiguous().to(device, torch.float32))


def shape(gpu: Gpu, keys: Side, values: Side, tiles: Tiling, dtype: torch.dtype) -> Shape:
    """For queries, or weights, of this dtype."""
    key_tile, value_tile = (max(next_power_of_2(side.width), CHUNK) for side in (keys, values))
    is_step = tiles.warps == 2 and bool(keys.layout and keys.layout.method.is_allotted) and key_tile + value_tile <= 512
    return Shape(
        key_width=keys.width,
        value_width=values.width,
        key_tile=key_tile,
        value_tile=value_tile,
        key_dtype=_DTYPES[keys.dtype],
        value_dtype=_DTYPES[values.dtype],
        block=tiles.block,
        tokens=32 if 16 * tiles.warps >= max(key_tile, value_tile) else 16,
        has_page_means=bool(keys.layout and keys.layout.method.is_adaptive),
        # The interpreter cannot multiply bf16.
        basis_dtype=tl.bfloat16 if gpu.has_tensor_cores and not knobs.runtime.interpret else tl.float32,
        basis_channels=64 if gpu.has_tensor_cores and max(key_tile, value_tile) <= 128 else 16,
        exact_precision=gpu.precision(keys.dtype, values.dtype, dtype),
        exact_channels=128 if is_step else 64,
        touches=is_step,
    )


def attention_registers(shape: Shape) -> int:
    """For a thread of `attend_parts`. With fewer, more programs are resident, but any other shape would spill."""
    is_lean = shape.touches and shape.one_mask_row and shape.block == BLOCKS[0]
    return _LEAN_REGISTERS if is_lean and max(shape.key_width, shape.value_width) == 128 else MOST_REGISTERS


def encoding_format(gpu: Gpu, layout: Layout) -> Format:
    scales, tile = len({group.scale_row for group in layout.index_groups}), next_power_of_2(layout.padded)
    return Format(layout.width, layout.padded, tile, scales, layout.unbiased, gpu.precision(torch.float32))
