"""`turboquant-hf tune`: spend a model's bits on the layers and sides whose rounding it feels most."""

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
from turboquant_hf.checkpoints import commit_of
from turboquant_hf.eval import inputs
from turboquant_hf.eval.feeding import STEP, Prompt, divergence, score_window, stepped_logits
from turboquant_hf.eval.texts import read_text
from turboquant_hf.format.layout import PAGE
from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.hf.report import storage_bytes
from turboquant_hf.recipe import Bits
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.upkeep import filled, take_prompt

# Ratios are against bf16 at this many tokens, with every byte counted.
RATIO_TOKENS = 32768
_SCORED = 256
_LADDERS: dict[str, list[Bits]] = {
    "key_bits": [[3, 2, 2, 1], [4, 2, 2, 2], [4, 3, 3, 2], [5, 3, 3, 3], 4, [5, 4], 5, 6, 7, 8],
    "value_bits": [1, 2, 3, 4, 5, 6, 7, 8],
}
# Rounding error falls by about this factor with each bit.
_PER_BIT = 3.6
_PROBES: dict[str, Bits] = {"key_bits": [4, 3, 3, 2], "value_bits": 3}
_EXACT = Recipe(key_bits="exact", value_bits="exact", key_signs="none")
_MATCH = ("model_type", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size", "vocab_size")

Part = tuple[int, str]  # a layer, and "key_bits" or "value_bits"
Plan = dict[Part, int]  # a rung of its ladder for each


def _recipe(plan: Plan) -> Recipe:
    layers: dict[int, dict[str, Any]] = {}
    for (index, side), rung in plan.items():
        layers.setdefault(index, {})[side] = _LADDERS[side][rung]
    return Recipe(key_signs="none", layers=layers)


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
    """What each rung costs at `RATIO_TOKENS`, found by filling one head of each kind of layer."""

    def __init__(self, cache: TurboQuantCache) -> None:
        self.layers = {
            i: layer.sequences
            for i, layer in enumerate(cache.layers)
            if isinstance(layer, PackedLayer) and layer.sequences and layer.sequences.is_packed
        }
        if not self.layers:
            raise ValueError("no layer of this model is packed at this --context, so there is nothing to tune")
        self.dense = self.overhead = 0
        self.tokens: dict[int, int] = {}
        sizes: dict[Any, tuple[int, int]] = {}
        for index, layer in self.layers.items():
            settings, (keys, values) = layer.settings, layer.forms
            kind = (settings.sliding_window, settings.is_latent, keys.width, values.width)
            sizes[kind] = sizes.get(kind) or self._fill(*kind)
            self.tokens[index] = keys.heads * sizes[kind][0]
            self.overhead += keys.heads * sizes[kind][1]
            self.dense += 2 * min(settings.sliding_window, RATIO_TOKENS) * keys.heads * (keys.width + values.width)

    @staticmethod
    def _fill(sliding_window: int, is_latent: bool, *widths: int) -> tuple[int, int]:
        """A head's packed tokens, and the bytes that it holds besides their pages."""
        generator = torch.Generator()
        chunks = (
            [torch.randn(1, 1, 1024, n, generator=generator).bfloat16() for n in widths]
            for _ in range(RATIO_TOKENS // 1024)
        )
        layer = filled(Settings(Recipe(), sliding_window, is_latent=is_latent), *next(chunks))
        for chunk in chunks:
            take_prompt(layer, *chunk)
        shared = {(x.device, x.data_ptr()) for x in layer.geometry.constants(layer.device)}
        tokens = layer.rows[0].history.pages * PAGE
        return tokens, storage_bytes(layer, shared) - sum(2 * layout.rows * tokens for layout in layer.geometry.layouts)

    def _page_bytes(self, index: int, recipe: Recipe) -> list[int]:
        layer = self.layers[index]
        layouts = replace(layer.settings, recipe=recipe).geometry(layer.forms).layouts
        return [2 * layout.rows * self.tokens[index] for layout in layouts]

    def cost(self, part: Part, bits: Bits) -> int:
        return self._page_bytes(part[0], Recipe(bits, bits, "none"))[part[1] == "value_bits"]

    def ratio(self, recipe: Recipe) -> float:
        pages = sum(sum(self._page_bytes(index, recipe.for_layer(index))) for index in self.layers)
        return self.dense / (self.overhead + pages)


def _error(part: Part, rung: int) -> float:
    """Relative to the probe's."""
    return float(_PER_BIT ** (np.mean(_PROBES[part[1]]) - np.mean(_LADDERS[part[1]][rung])))  # type: ignore[arg-type]


def plans(sensitivity: dict[Part, float], budget: Budget) -> list[Plan]:
    """From the smallest plan to the largest. Each takes the step that removes the most KL for its bytes."""

    def worth(part: Part) -> float:
        ladder, rung = _LADDERS[part[1]], path[-1][part]
        gain = sensitivity[part] * (_error(part, rung) - _error(part, rung + 1))
        return gain / max(budget.cost(part, ladder[rung + 1]) - budget.cost(part, ladder[rung]), 1)

    path = [dict.fromkeys(sensitivity, 0)]
    while open_parts := [part for part, rung in path[-1].items() if rung + 1 < len(_LADDERS[part[1]])]:
        best = max(open_parts, key=worth)
        path.append(path[-1] | {best: path[-1][best] + 1})
    return path


def _measure(probe: Probe, budget: Budget) -> dict[Part, float]:
    """The KL of packing each part alone."""
    parts = [(index, side) for index in budget.layers for side in _LADDERS]
    measured = {
        part: probe.kl(replace(_EXACT, layers={part[0]: {part[1]: _PROBES[part[1]]}}))
        for part in track(parts, "layers", console=Console(stderr=True), auto_refresh=False)
    }
    # A short text misses what a quiet layer does on another, so none is taken to be nearly free.
    floor = 0.2 * float(np.median(list(measured.values())))
    return {part: kl + floor for part, kl in measured.items()}


def _write(path: Path, recipe: Recipe, config: Any, notes: list[str]) -> None:
    match = {name: getattr(config, name) for name in _MATCH if hasattr(config, name)}
    if commit := commit_of(config.name_or_path):
        match = {"commit": commit, **match}
    yaml = YAML()
    yaml.representer.ignore_aliases = lambda _: True  # layers share their ladder's lists
    layers = {index: CommentedMap(own) for index, own in recipe.layers.items()}
    for own in layers.values():
        own.fa.set_flow_style()
    with path.open("x", encoding="utf-8") as file:
        file.writelines(f"# {' '.join(note.split())}\n" for note in notes)
        yaml.dump({"match": match, "extends": "default", "key_signs": "none", "layers": layers}, file)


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
    budget = Budget(probe.prompts[0].fill(TurboQuantCache(model.config, "default")))
    most = budget.ratio(Recipe(_LADDERS["key_bits"][0], _LADDERS["value_bits"][0], "none"))
    if args.ratio and args.ratio > most:
        raise ValueError(f"this model's cache can be at most {most:.1f}x smaller: choose a lower --ratio")

    path = plans(_measure(probe, budget), budget)
    if args.ratio:
        plan = path[bisect_left(path, True, key=lambda plan: budget.ratio(_recipe(plan)) < args.ratio) - 1]
    else:
        # The margin is for other texts, and for the probe's long steps, which keep more tokens exact.
        found = bisect_left(path, True, key=lambda plan: probe.kl(_recipe(plan)) <= 0.6 * args.max_kl)
        plan = path[min(found, len(path) - 1)]
    recipe = _recipe(plan)
    ratio = budget.ratio(recipe)

    ratios = {name: budget.ratio(Recipe.load(name)) for name in ("quality", "default", "compact")}
    nearest = min(ratios, key=lambda name: abs(ratios[name] - ratio))
    kl: dict[str, list[float]] = {"tuned": [], nearest: []}
    for window in held_out:
        recipes: dict[str, Any] = {"exact": _EXACT, "tuned": recipe, nearest: nearest}
        caches = {name: TurboQuantCache(model.config, each) for name, each in recipes.items()}
        scores = score_window(model, window, caches, args.context - _SCORED, STEP)
        kl = {name: values + scores[name]["kl"] for name, values in kl.items()}
    notes = [
        f"Measured: tuned for {args.model} by `turboquant-hf tune`.",
        f"Tuned on {args.windows} x {args.context} tokens, and checked on as many more.",
        f"{ratio:.2f}x smaller than bf16 at {RATIO_TOKENS} tokens; `{nearest}` is {ratios[nearest]:.2f}x.",
        f"Held-out KL: {np.mean(kl['tuned']):.5f}, against {np.mean(kl[nearest]):.5f} for `{nearest}`.",
    ]
    _write(output, recipe, config.get_text_config(decoder=True), notes)
    print(*notes, f"written to {output}", sep="\n")
    if args.max_kl and np.mean(kl["tuned"]) > args.max_kl:
        sys.exit(f"the held-out KL is above {args.max_kl}: tune on more --windows, or ask for a lower --max-kl")
