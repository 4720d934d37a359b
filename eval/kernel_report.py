"""`turboquant-hf kernels`: registers, spills, shared memory and loop cost of each Triton kernel."""

from argparse import Namespace

import torch
import triton
from tabulate import tabulate

from turboquant_hf.fitting import encoder_for
from turboquant_hf.kernels import gpu, offline
from turboquant_hf.pages import Span
from turboquant_hf.recipe import Recipe
from turboquant_hf.store import LATEST_FIT, Store


def kernel_reports(
    target: str, recipe: str = "default", width: int = 128, masked: bool = False
) -> list[offline.KernelReport]:
    """For a bf16 decode step with groups of four query heads."""
    vectors = torch.randn(2, 2, LATEST_FIT, width, generator=torch.Generator().manual_seed(0)).bfloat16()
    store = Store(Recipe.load(recipe))
    store.append(vectors, vectors)
    store.settle()
    keys, values = store.sides
    if not keys.pages or not values.pages or keys.pages.layout.method == "polar":
        raise ValueError(f"recipe {recipe} does not use the fused kernels")
    pages, layout = keys.pages, keys.pages.layout
    query, token = vectors[:, :1, :8].transpose(1, 2).contiguous(), vectors[:, :, :1]
    mask = torch.ones(2, 1, 1, store.length, dtype=torch.bool) if masked else None

    def launches() -> None:
        assert values.pages
        gpu.append(keys, values, token, token, store.length)
        gpu.attend(keys, values, Span(0, store.length), query, mask, 1.0)
        encoder = encoder_for(pages, 0)
        gpu.encode(layout, vectors, pages.means, encoder, pages.slabs[0], 0)
        gpu.score(pages, torch.empty(2, 2, 1, 4, layout.columns))
        gpu.accumulate(values.pages, torch.empty(2, 2, 4, pages.end))
        gpu.unpack(layout, pages.slabs[0])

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
