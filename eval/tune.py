"""`turboquant-hf tune`: give each layer of a model its `bits`, by how much the model feels that layer's rounding."""

import sys
from argparse import Namespace
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from ruamel.yaml import YAML, CommentedMap
from torch import Tensor

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.eval import inputs
from turboquant_hf.eval.feeding import STEP, Prompt, divergence, score_window, stepped_logits
from turboquant_hf.eval.sizes import LONG_CONTEXT, sizes
from turboquant_hf.eval.texts import read_text
from turboquant_hf.format.codebooks import MAX_BITS
from turboquant_hf.format.layout import CHUNK
from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.recipe import LEAST_BITS, MOST_BITS

_SCORED = 256
_PROBE_BITS = 2
# Rounding error falls by about this factor with each bit.
_PER_BIT = 3.6
_EXACT = Recipe(key_bits="exact", value_bits="exact")

Plan = dict[int, float]  # each layer's bits. Past the end of the dial, they are whole and stated.


def _recipe(plan: Plan) -> Recipe:
    def settings(bits: float) -> dict[str, Any]:
        stated = {"key_bits": int(bits), "value_bits": int(bits), "key_signs": "none"}
        return {"bits": bits} if bits <= MOST_BITS else stated

    return Recipe(layers={index: settings(bits) for index, bits in plan.items()})


class Probe:
    """Mean KL on a few windows, whose prompts and exact predictions are computed once."""

    def __init__(self, model: Any, windows: Tensor) -> None:
        self.model, self.windows = model, windows.to(model.device)
        self.prompts = [Prompt(model, window[None, :-_SCORED]) for window in self.windows]
        self.exact = list(self._predictions(_EXACT))

    def _predictions(self, recipe: Recipe) -> Iterator[Tensor]:
        for prompt, window in zip(self.prompts, self.windows, strict=True):
            cache = prompt.fill(TurboQuantCache(self.model.config, recipe))
            steps = stepped_logits(self.model, window[None, -_SCORED:], cache, _SCORED // 2)
            yield torch.cat(list(steps), 1).float().log_softmax(-1)

    def kl(self, recipe: Recipe) -> float:
        pairs = zip(self.exact, self._predictions(recipe), strict=True)
        return float(np.mean([float(divergence(*pair).mean()) for pair in pairs]))


class Budget:
    """What a plan costs at `LONG_CONTEXT`, from a cache that was filled at `_PROBE_BITS`."""

    def __init__(self, cache: TurboQuantCache) -> None:
        self.per_bit: dict[int, float] = {}  # bytes, for each layer whose bits are allotted
        self.rest, self.dense = sizes(cache, cache, LONG_CONTEXT)
        for index, layer in enumerate(cache.layers):
            own = layer.sequences if isinstance(layer, PackedLayer) else None
            if own and own.geometry.is_allotted and (segment := own.rows[0].history.segment):
                heads = own.forms[0].heads
                row_bytes = min(own.settings.sliding_window, LONG_CONTEXT) * CHUNK / 8
                self.per_bit[index] = row_bytes * heads * sum(len(layout.bits) for layout in own.geometry.layouts)
                self.rest -= row_bytes * segment.budget
        if not self.per_bit:
            raise ValueError("no layer of this model has bits allotted at this --context, so there is nothing to tune")

    def ratio(self, plan: Plan) -> float:
        return self.dense / (self.rest + sum(self.per_bit[index] * bits for index, bits in plan.items()))

    def even(self, plan: Plan) -> float:
        """The `bits` of an untuned recipe of the same size."""
        mean = np.average(list(plan.values()), weights=[self.per_bit[index] for index in plan])
        return min(round(float(mean), 2), MOST_BITS)


def plans(sensitivity: dict[int, float], budget: Budget) -> list[Plan]:
    """From the smallest to the largest. In each, a byte removes the same KL wherever it goes."""
    leads = np.log([kl / budget.per_bit[index] for index, kl in sensitivity.items()]) / np.log(_PER_BIT)
    levels = np.arange(LEAST_BITS - leads.max(), MAX_BITS - leads.min() + 0.02, 0.01)
    bits = (levels[:, None] + leads).round(2).clip(LEAST_BITS, MAX_BITS)
    bits = np.where(bits > MOST_BITS, np.ceil(bits), bits)
    return [dict(zip(sensitivity, row, strict=True)) for row in bits.tolist()]


def _measure(probe: Probe, budget: Budget) -> dict[int, float]:
    """The KL of packing each layer alone."""
    measured = {
        index: probe.kl(replace(_EXACT, layers={index: {"bits": _PROBE_BITS}}))
        for index in track(budget.per_bit, "layers", console=Console(stderr=True), auto_refresh=False)
    }
    # A short text misses what a quiet layer does on another, so none is taken to be nearly free.
    floor = 0.2 * float(np.median(list(measured.values()))) + 1e-12
    return {index: kl + floor for index, kl in measured.items()}


def _write(path: Path, recipe: Recipe, notes: list[str]) -> None:
    layers = {index: CommentedMap(own) for index, own in recipe.layers.items()}
    for own in layers.values():
        own.fa.set_flow_style()
    with path.open("x", encoding="utf-8") as file:
        file.writelines(f"# {' '.join(note.split())}\n" for note in notes)
        YAML().dump({"extends": "default", "layers": layers}, file)


def main(args: Namespace) -> None:
    output = args.output or Path(f"{Path(args.model).name.lower()}.yaml")
    if output.exists() or not output.parent.is_dir():
        raise ValueError(f"cannot write {output}: choose an --output that is new, in a folder that exists")
    if args.context < 2 * _SCORED:
        raise ValueError(f"--context must be at least {2 * _SCORED}, so that tokens are packed")
    text = read_text(args.text, args.dataset, args.split, args.column)
    config, tokenizer = inputs.open_model(args.model, args.context)
    tuning, held_out = inputs.token_windows(tokenizer, text, args.context, 2 * args.windows).chunk(2)
    model = inputs.load_model(args.model, config, inputs.choose_dtype(args.dtype, config, args.device), args.device)
    probe = Probe(model, tuning)
    budget = Budget(probe.prompts[0].fill(TurboQuantCache(model.config, Recipe(bits=_PROBE_BITS))))
    most = budget.ratio(dict.fromkeys(budget.per_bit, LEAST_BITS))
    if args.ratio and args.ratio > most:
        raise ValueError(f"this model's cache can be at most {most:.1f}x smaller: choose a lower --ratio")

    path = plans(_measure(probe, budget), budget)
    if args.ratio:
        plan = path[bisect_left(path, True, key=lambda plan: budget.ratio(plan) < args.ratio) - 1]
    else:
        # The margin is for other texts, and for the probe's long steps, which keep more tokens exact.
        found = bisect_left(path, True, key=lambda plan: probe.kl(_recipe(plan)) <= 0.6 * args.max_kl)
        plan = path[min(found, len(path) - 1)]

    recipes = {"exact": _EXACT, "tuned": _recipe(plan), "even": Recipe(bits=budget.even(plan))}
    kl: dict[str, list[float]] = {"tuned": [], "even": []}
    for window in held_out:
        caches = {name: TurboQuantCache(model.config, each) for name, each in recipes.items()}
        scores = score_window(model, window, caches, args.context - _SCORED, STEP)
        kl = {name: values + scores[name]["kl"] for name, values in kl.items()}
    notes = [
        f"Measured: tuned for {args.model} by `turboquant-hf tune`.",
        f"Tuned on {args.windows} x {args.context} tokens, and checked on as many more.",
        f"{budget.ratio(plan):.2f}x smaller than bf16 at {LONG_CONTEXT} tokens.",
        f"Held-out KL: {np.mean(kl['tuned']):.5f}, against {np.mean(kl['even']):.5f} for `bits: {budget.even(plan)}`.",
    ]
    _write(output, recipes["tuned"], notes)
    print(*notes, f"written to {output}", sep="\n")
    if args.max_kl and np.mean(kl["tuned"]) > args.max_kl:
        sys.exit(f"the held-out KL is above {args.max_kl}: tune on more --windows, or ask for a lower --max-kl")
