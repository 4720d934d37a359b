"""`turboquant-hf perplexity`: perplexity and KL from the exact cache, for tokens fed through each cache."""

import hashlib
from argparse import Namespace
from functools import cache
from typing import Any

import numpy as np
import torch

from turboquant_hf.eval import haystacks, inputs, plots, sizes
from turboquant_hf.eval.feeding import score_window
from turboquant_hf.eval.runs import Row, Run, markdown
from turboquant_hf.eval.texts import read_text

_COLUMNS = {
    "cache": "",
    "perplexity": ".3f",
    "perplexity_se": ".2f",
    "kl_mean": ".3g",
    "kl_se": ".1g",
    "kl_median": ".2g",
    "kl_p99": ".2g",
    "kl_max": ".2g",
    "top1_agreement": ".1%",
    "bytes": "",
    "smaller_here": ".2f",
    f"smaller_at_{sizes.LONG_CONTEXT}": ".2f",
    "packed_share": ".0%",
}
_POSITION_BINS = 16
_BLOCK_TOKENS = 32


def _standard_error(kl: np.ndarray, is_scored: np.ndarray) -> float:
    """Of the mean. Neighbours fail together, so the units are blocks of tokens, or windows if those vary more."""

    def between(sums: np.ndarray, counts: np.ndarray) -> float:
        sums, counts = sums[counts > 0], counts[counts > 0]
        residuals = sums - counts * sums.sum() / counts.sum()
        return float(np.sqrt(np.square(residuals).sum() * len(sums) / max(len(sums) - 1, 1)) / counts.sum())

    blocks = np.arange(0, kl.shape[1], _BLOCK_TOKENS)
    sums, counts = (np.add.reduceat(x, blocks, 1) for x in (kl * is_scored, is_scored.astype(int)))
    return max(between(sums, counts), between(sums.sum(1), counts.sum(1)))


def _summary(name: str, windows: list[Row], is_scored: np.ndarray, exact_bytes: int, bits: int, first: int) -> Row:
    """`is_scored` is [windows, predictions], and the `first` of those is for that position."""
    every = [np.array([window[key] for window in windows]) for key in ("nll", "kl", "agrees")]
    nll, kl, agrees = (x[is_scored] for x in every)
    perplexity, positions = float(np.exp(nll.mean())), is_scored.nonzero()[1]
    bins = np.array_split(positions.argsort(kind="stable"), min(_POSITION_BINS, len(set(positions))))
    return {
        "cache": name,
        "perplexity": perplexity,
        "perplexity_se": perplexity * float(nll.std()) / max(nll.size - 1, 1) ** 0.5,
        "kl_mean": float(kl.mean()),
        "kl_se": _standard_error(every[1], is_scored),
        "kl_median": float(np.median(kl)),
        "kl_p99": float(np.percentile(kl, 99)),
        "kl_max": float(kl.max()),
        "top1_agreement": float(agrees.mean()),
        "bytes": windows[0]["bytes"],
        "bits_per_value": bits * windows[0]["bytes"] / exact_bytes,
        **{key: float(np.mean([window["ratios"][key] for window in windows])) for key in windows[0]["ratios"]},
        "packed_share": windows[0]["packed_share"],
        "tokens": nll.size,
        "kl_by_position": [[first + float(positions[part].mean()), float(kl[part].mean())] for part in bins],
    }


def main(args: Namespace) -> None:
    prefill = max(args.context - 256, args.context // 2) if args.prefill is None else args.prefill
    if not 1 <= prefill <= args.context - 2:
        raise ValueError(f"--prefill must leave a token to score: give 1 to {args.context - 2}, or a longer --context")
    text = read_text(args.text, args.dataset, args.split, args.column)
    config, tokenizer = inputs.open_model(args.model, args.context)
    args.dtype = inputs.choose_dtype(args.dtype, config, args.device)
    contenders = inputs.contenders(args.cache, config, aligned=prefill % 64 == 128 % args.step == 0)
    windows = inputs.token_windows(tokenizer, text, args.context, args.windows)
    is_scored: np.ndarray = np.ones(windows.shape, bool)
    if args.retrieval:
        pairs = [haystacks.with_questions(tokenizer, x, prefill, seed) for seed, x in enumerate(windows.tolist())]
        windows, is_scored = torch.tensor([tokens for tokens, _ in pairs]), np.array([asked for _, asked in pairs])
    settings = {name: getattr(args, name) for name in ("model", "context", "windows", "step", "dtype", "attention")}
    settings |= {"prefill": prefill, "tokens_sha256": hashlib.sha256(windows.numpy().tobytes()).hexdigest()}
    run = Run(
        args.output,
        {"command": "perplexity", **settings, "caches": {c.name: c.settings for c in contenders}},
        args.device,
    )
    model = cache(lambda: inputs.load_model(args.model, config, args.dtype, run.device, args.attention))

    def work(index: int) -> dict[str, Any]:
        loaded, caches = model(), {entry.name: entry.make() for entry in contenders}
        scores = score_window(loaded, windows[index], caches, prefill, args.step)
        held = {
            name: {
                "bytes": inputs.cache_bytes(own),
                "packed_share": inputs.packed_share(own),
                "ratios": sizes.ratios(own, caches["exact"]),
            }
            for name, own in caches.items()
        }
        return {"bits": 8 * loaded.dtype.itemsize, "caches": {name: scores[name] | held[name] for name in caches}}

    if not (done := run.complete(args.windows, work, "windows")):
        return
    exact = (is_scored[:, prefill + 1 :], done[0]["caches"]["exact"]["bytes"], done[0]["bits"], prefill + 1)
    rows = [_summary(entry.name, [window["caches"][entry.name] for window in done], *exact) for entry in contenders]
    protocol = (
        f"{args.windows} windows of {args.context} tokens in {args.dtype}: {prefill} of prefill, "
        f"then the rest teacher-forced through the cache, {args.step} at a time. "
        f"{rows[0]['tokens']} predictions are scored{', all of them numbers from the prompt' * args.retrieval}. "
        "KL is from the exact cache, in nats. Sizes count every byte held at a window's end. "
        "The ratios are against bf16, as if exact tokens were in bf16 too, and the second is projected."
    )
    plots.kl_against_bytes(rows, run.folder / "kl_against_bytes.png", args.model)
    plots.kl_by_position(rows, run.folder / "kl_by_position.png", args.model)
    run.publish(rows, f"{protocol}\n\n{markdown(rows, _COLUMNS)}")
