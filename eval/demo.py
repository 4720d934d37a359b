"""`turboquant-hf demo`: hide a fact in a long text, and ask for it with the plain cache and with ours."""

import time
from argparse import Namespace
from collections import Counter
from contextlib import ExitStack
from typing import Any

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TimeElapsedColumn
from tabulate import tabulate
from transformers.modeling_layers import GradientCheckpointingLayer

from turboquant_hf import TurboQuantCache
from turboquant_hf.eval import haystacks, inputs
from turboquant_hf.hf.running import generate

_NEW_TOKENS = 24


class _Watch(ExitStack):
    """A streamer that times tokens, and shows the prompt's progress by layer and the answer's by token."""

    def __init__(self, model: Any, cache: Any) -> None:
        super().__init__()
        self.name, self.times = type(cache).__name__, list[float]()
        self.note = " (kernels compile at first use)" * isinstance(cache, TurboQuantCache)
        columns = (SpinnerColumn(), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        self.progress = Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
        self.layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
        self.bar = self.progress.add_task("")

    def _begin(self, stage: str, steps: int) -> None:
        # A line too, because only a terminal shows the bar.
        self.progress.console.out(f"{self.name}: {stage}{self.note}", highlight=False)
        self.progress.reset(self.bar, total=steps)

    def put(self, tokens: Any) -> None:
        if not self.times:
            self._begin("reading the text", len(self.layers))
            self.enter_context(self.progress)
            self.hooks = self.enter_context(ExitStack())
            for layer in self.layers:
                self.hooks.enter_context(layer.register_forward_hook(lambda *_: self.progress.advance(self.bar)))
        else:
            if len(self.times) == 1:
                self.hooks.close()
                self._begin("answering", _NEW_TOKENS)
            self.progress.advance(self.bar)
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def tokens_per_second(self) -> float:
        """Decoding alone: the first entry is the prompt, and the next two wait for prefill and warm-up."""
        return (len(self.times) - 3) / (self.times[-1] - self.times[2])


def _attention(cache: TurboQuantCache) -> str:
    """The paths that the last step took, as the cache reports them."""
    rows = cache.layer_reports()
    paths = Counter(row.path for row in rows if row.packed)
    if not paths:
        return "No token was packed: give more --tokens."
    taken = " and ".join(f"`{path}` in {count}" for path, count in paths.items())
    fused = all(path.startswith("fused") for path in paths)
    how = "through the fused kernels, straight from the packed data" if fused else "by these paths"
    return f"Recipe {cache.recipe.name} attended {how}: {taken} of {len(rows)} layers."


def main(args: Namespace) -> None:
    config, tokenizer = inputs.open_model(args.model, args.tokens or 1)
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", 4096)
    contenders = inputs.contenders([args.recipe], config)
    sample = haystacks.make_sample(tokenizer, "single", (args.tokens or min(4096, limit)) - _NEW_TOKENS, 0.4, "demo")
    model = inputs.load_model(args.model, config, inputs.choose_dtype(args.dtype, config, args.device), args.device)
    tokens, dtype = torch.tensor([sample.tokens], device=model.device), str(model.dtype).removeprefix("torch.")
    print(f"{args.model} reads {tokens.shape[1]:,} tokens that hide the number {sample.answers[0]}.\n", flush=True)
    rows = []
    for entry in contenders:
        cache = entry.make()
        with _Watch(model, cache) as watch:
            out = generate(model, tokens, cache, min_new_tokens=_NEW_TOKENS, max_new_tokens=_NEW_TOKENS, streamer=watch)
        sentence = tokenizer.decode(out[0, tokens.shape[1] :], skip_special_tokens=True).split(".")[0]
        rows.append((watch.name, " ".join(sentence.split()), inputs.cache_bytes(cache), watch.tokens_per_second))
    headers = ("cache", "answer", "bytes", "tokens/s")
    print(f"\n{tabulate(rows, headers, floatfmt='.1f', intfmt=',', disable_numparse=[1])}\n")
    smaller, faster = rows[0][2] / rows[-1][2], rows[-1][3] / rows[0][3]
    print(
        f"Against DynamicCache in {dtype} on {model.device}: {smaller:.1f}x smaller, {faster:.1f}x the decoding speed."
    )
    if model.dtype.itemsize > 2:
        print(f"Against the same tokens in bfloat16: {smaller * 2 / model.dtype.itemsize:.1f}x smaller.")
    if isinstance(cache, TurboQuantCache):
        print(_attention(cache))
