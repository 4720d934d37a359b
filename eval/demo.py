"""`turboquant-hf demo`: hide a fact in a long text, and ask for it with the plain cache and with ours."""

import time
from argparse import Namespace
from typing import Any

import torch
from tabulate import tabulate

from turboquant_hf.eval import haystacks, inputs

_NEW_TOKENS = 24


class _Stopwatch:
    """A streamer that notes when each token arrives."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass

    @property
    def tokens_per_second(self) -> float:
        """Decoding alone: the first entry is the prompt, and the next two wait for prefill and warm-up."""
        return (len(self.times) - 3) / (self.times[-1] - self.times[2])


def main(args: Namespace) -> None:
    config, tokenizer = inputs.open_model(args.model, args.tokens or 1)
    limit = getattr(config.get_text_config(decoder=True), "max_position_embeddings", 4096)
    contenders = inputs.contenders([args.recipe], config)
    sample = haystacks.make_sample(tokenizer, "single", (args.tokens or min(4096, limit)) - _NEW_TOKENS, 0.4, "demo")
    model = inputs.load_model(args.model, config, args.dtype, args.device)
    tokens = torch.tensor([sample.tokens], device=model.device)
    print(f"{args.model} reads {tokens.shape[1]:,} tokens that hide the number {sample.answers[0]}.\n")
    rows = []
    for entry in contenders:
        cache, watch = entry.make(), _Stopwatch()
        settings = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS, "do_sample": False, "streamer": watch}
        out = model.generate(tokens, attention_mask=torch.ones_like(tokens), past_key_values=cache, **settings)
        sentence = tokenizer.decode(out[0, tokens.shape[1] :], skip_special_tokens=True).split(".")[0]
        rows.append(
            (type(cache).__name__, " ".join(sentence.split()), inputs.cache_bytes(cache), watch.tokens_per_second)
        )
    print(tabulate(rows, ("cache", "answer", "bytes", "tokens/s"), floatfmt=".1f", intfmt=",", disable_numparse=[1]))
    smaller, faster = rows[0][2] / rows[-1][2], rows[-1][3] / rows[0][3]
    print(f"\n{smaller:.1f}x smaller and {faster:.1f}x the decoding speed, on {model.device}.")
