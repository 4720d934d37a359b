"""`turboquant-hf kernels`: registers, spills, shared memory and loop cost of each Triton kernel."""

from argparse import Namespace
from collections import Counter
from itertools import product

import torch
import triton
from tabulate import tabulate

from turboquant_hf.format.allotted import BITS, Record
from turboquant_hf.format.bases import Encoder
from turboquant_hf.format.layout import CHUNK, KEYS, PAGE, VALUES
from turboquant_hf.kernels import gpu
from turboquant_hf.kernels.gpu import offline, settings
from turboquant_hf.kernels.tables import Queries
from turboquant_hf.recipe import Recipe
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.settings import Settings

CALLS = ("step", "masked", "many", "others")


class _Layer:
    """In bf16. Its methods are the `CALLS`."""

    def __init__(self, recipe: str | Recipe, width: int, group: int = 4) -> None:
        self.vectors = torch.empty(2, 2, PAGE, width, dtype=torch.bfloat16)
        layer = Sequences.like(Settings(Recipe.load(recipe)), self.vectors, self.vectors)
        if len(layer.geometry.layouts) < 2 or not all(map(gpu.serves, layer.geometry.sides)):
            raise ValueError(f"recipe {recipe} does not use the fused kernels")
        self.tables, self.queries = layer.tables, Queries(self.vectors.new_empty(2, 2 * group, 1, width), 1, 0, PAGE)

    def step(self) -> None:
        gpu.attend(self.tables, self.queries)

    def masked(self) -> None:
        gpu.attend(self.tables, self.queries._replace(mask=torch.ones(2, 1, 1, PAGE, dtype=torch.bool)))

    def many(self) -> None:
        query, mask = self.queries.vectors.expand(-1, -1, PAGE, -1), torch.ones(2, 1, PAGE, PAGE, dtype=torch.bool)
        gpu.attend(self.tables, Queries(query, PAGE, 0, PAGE, mask=mask))

    def others(self) -> None:
        tables, vectors, (layout, value_layout) = self.tables, self.vectors, self.tables.geometry.layouts
        gpu.append(tables, vectors, vectors, None)
        gpu.logits(tables, self.queries)
        gpu.weighted_sum(tables, self.queries)
        for side in (KEYS, VALUES):
            gpu.dequantize(tables, side, 0, 0, vectors)
        square = torch.zeros(2, 2, layout.padded, layout.padded)
        encoder = Encoder(square, square[:, :, 0], square if layout.has_projection else None)
        if layout.method.is_allotted:
            encoder = encoder._replace(plan=square.int(), page_rows=1)
        gpu.encode(layout, vectors, square[:, :, :1].bfloat16(), encoder)
        if not layout.method.is_allotted:  # which plain vectors never are
            slab = torch.empty(1, layout.rows, PAGE, dtype=torch.int16)
            gpu.score(layout, [slab], PAGE, torch.empty(4, layout.columns))
            gpu.accumulate(value_layout, [slab], torch.empty(4, PAGE))
            gpu.unpack(layout, slab)


def kernel_reports(
    target: str, recipe: str | Recipe, width: int, call: str, group: int = 4
) -> list[offline.KernelReport]:
    return offline.compile_launches(target, getattr(_Layer(recipe, width, group), call))


def loop_costs(target: str, recipe: str, width: int) -> dict[int, float]:
    return offline.loop_costs(target, lambda: _Layer(recipe, width).step())


def tier_shares(layers: list[Sequences]) -> dict[int, float]:
    """Of allotted coordinates, by the tier of their piece in a step on sm_80 or later."""
    counts = Counter[int]()
    for layer in layers:
        tiles = settings.tiling(settings.Gpu(1, 90), layer.geometry.sides, is_masked=False)
        for segment, pages in layer.rows[0].history.stretches:
            for frame, layout in zip(segment.frames, layer.geometry.layouts, strict=True):
                assert frame.basis
                widths = Record.of(frame.basis.tensor, layout.padded).plan[..., BITS]
                for piece in settings.pieces(layout, tiles).cut:
                    for bits in widths[:, piece.column // CHUNK].tolist():
                        counts[bits and max(triton.next_power_of_2(bits), 2)] += pages * piece.chunks
    return {bits: count / counts.total() for bits, count in sorted(counts.items())}


def _print_allotted_costs(args: Namespace, targets: list[str]) -> None:
    from turboquant_hf.eval.bench_real import Recording  # which imports transformers

    cache = Recording(args.model, args.text, torch.device("cpu")).filled(Recipe.load(args.recipe))
    layers = [layer.sequences for layer in cache.layers]
    shares, rows = tier_shares(layers), []
    for target in targets:
        costs = loop_costs(target, args.recipe, layers[0].geometry.width)
        rows.append([target, *costs.values(), sum(costs[bits] * share for bits, share in shares.items())])
    rows.append(["share", *(shares.get(bits, 0) for bits in costs)])
    headers = ["instructions an element", *(f"up to {bits} bits" for bits in costs), args.model]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))


def main(args: Namespace) -> None:
    targets, calls = args.target or [*offline.TARGETS], ["masked"] if args.masked else CALLS
    print(f"Triton {triton.__version__}. Compiled, not run.\n")
    if args.model:
        if not Recipe.load(args.recipe).is_allotted:
            raise ValueError(f"recipe {args.recipe} allots no bits, so its cost is the same for any --model")
        return _print_allotted_costs(args, targets)
    rows = [
        (call, *row)
        for target, call in product(targets, calls)
        for row in kernel_reports(target, args.recipe, args.width, call, args.group)
    ]
    headers = [name.replace("_", " ") for name in ("call", *offline.KernelReport._fields)]
    print(tabulate(rows, headers, "github", floatfmt=".2f"))
