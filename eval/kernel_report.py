"""`turboquant-hf kernels`: registers, spills, shared memory and loop cost of each Triton kernel."""

from argparse import Namespace

import torch
import triton
from tabulate import tabulate

from turboquant_hf.format.bases import Encoder
from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.kernels import gpu
from turboquant_hf.kernels.gpu import offline
from turboquant_hf.kernels.tables import Queries
from turboquant_hf.recipe import Recipe
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.settings import Settings


def kernel_reports(
    target: str, recipe: str = "default", width: int = 128, masked: bool = False
) -> list[offline.KernelReport]:
    """For a bf16 decode step with groups of four query heads."""
    vectors, query = (torch.empty(2, heads, count, width, dtype=torch.bfloat16) for heads, count in ((2, PAGE), (8, 1)))
    layer = Sequences.like(Settings(Recipe.load(recipe)), vectors, vectors)
    if len(layer.geometry.layouts) < 2 or not all(map(gpu.serves, layer.geometry.sides)):
        raise ValueError(f"recipe {recipe} does not use the fused kernels")
    tables, (layout, value_layout) = layer.tables, layer.geometry.layouts
    queries = Queries(query, 1, 0, PAGE, mask=torch.ones(2, 1, 1, PAGE, dtype=torch.bool) if masked else None)
    slab, square = torch.empty(1, layout.rows, PAGE, dtype=torch.int16), torch.empty(2, 2, layout.padded, layout.padded)

    def launches() -> None:
        gpu.attend(tables, queries)
        if masked:  # which no other kernel depends on
            return
        gpu.append(tables, vectors, vectors, None)
        gpu.logits(tables, queries)
        gpu.weighted_sum(tables, queries)
        for side in (KEYS, VALUES):
            gpu.dequantize(tables, side, 0, 0, vectors)
        encoder = Encoder(square, square[:, :, 0], square if layout.sketch else None)
        if layout.method.is_allotted:
            encoder = encoder._replace(plan=square.int(), page_rows=1)
        gpu.encode(layout, vectors, square[:, :, :1].bfloat16(), encoder)
        if layout.method.is_allotted:  # which plain vectors never are
            return
        gpu.score(layout, [slab], PAGE, torch.empty(4, layout.columns))
        gpu.accumulate(value_layout, [slab], torch.empty(4, PAGE))
        gpu.unpack(layout, slab)

    return offline.compile_launches(target, launches)


def main(args: Namespace) -> None:
    reports = [
        report
        for target in args.target or offline.TARGETS
        for report in kernel_reports(target, args.recipe, args.width, args.masked)
    ]
    headers = [name.replace("_", " ") for name in offline.KernelReport._fields]
    print(f"Triton {triton.__version__}. Compiled, not run.\n")
    print(tabulate(reports, headers, "github", floatfmt=".2f"))
