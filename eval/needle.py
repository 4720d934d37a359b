"""`turboquant-hf needle`: retrieval through `generate()`, over a grid of lengths and depths."""

from argparse import Namespace
from functools import cache
from itertools import product
from typing import Any

import torch
from scipy.stats import binomtest

from turboquant_hf.eval import haystacks, inputs, plots
from turboquant_hf.eval.feeding import Prompt
from turboquant_hf.eval.runs import Row, Run, markdown
from turboquant_hf.hf.running import generate

_TOKENS_PER_ANSWER = 12


def answer(model: Any, tokenizer: Any, tokens: torch.Tensor, cache: Any, answers: int) -> str:
    """Greedy text after `tokens`, of which the cache may hold some already."""
    out = generate(
        model, tokens, cache, max_new_tokens=_TOKENS_PER_ANSWER * answers, pad_token_id=tokenizer.eos_token_id
    )
    return tokenizer.decode(out[0, tokens.shape[1] :], skip_special_tokens=True)


def _score(trials: list[Row], name: str) -> Row:
    """The share of answers found, with Wilson's 95% interval."""
    found = [expected in trial["outputs"][name] for trial in trials for expected in trial["answers"]]
    interval = binomtest(sum(found), len(found)).proportion_ci(method="wilson")
    return {
        "score": sum(found) / len(found),
        "low": float(interval.low),
        "high": float(interval.high),
        "answers": len(found),
    }


def main(args: Namespace) -> None:
    tasks = list(dict.fromkeys(args.task or ["single"]))
    lengths, depths = sorted(set(args.lengths)), sorted(set(args.depths))
    if not 0 <= depths[0] <= depths[-1] <= 1:
        raise ValueError("--depths must lie from 0 (the haystack's start) to 1 (its end)")
    config, tokenizer = inputs.open_model(args.model, lengths[-1])
    args.dtype = inputs.choose_dtype(args.dtype, config, args.device)
    contenders = inputs.contenders(args.cache, config)
    room = 4 * _TOKENS_PER_ANSWER  # for the longest answer
    for task in tasks:
        haystacks.make_sample(tokenizer, task, lengths[0] - room, 0, "")
    settings = {name: getattr(args, name) for name in ("model", "samples", "seed", "question_after", "dtype")}
    settings |= {
        "tasks": tasks,
        "lengths": lengths,
        "depths": depths,
        "caches": {c.name: c.settings for c in contenders},
    }
    run = Run(args.output, {"command": "needle", **settings}, args.device)
    model = cache(lambda: inputs.load_model(args.model, config, args.dtype, run.device))
    units = list(product(tasks, lengths, depths, range(args.samples)))

    def work(index: int) -> Row:
        task, length, depth, _ = units[index]
        sample = haystacks.make_sample(tokenizer, task, length - room, depth, f"{args.seed} {units[index]}")
        tokens, outputs, shares = torch.tensor([sample.tokens], device=run.device), {}, {}
        loaded = model()
        haystack = Prompt(loaded, tokens[:, : sample.question_start]) if args.question_after else None
        for entry in contenders:
            used = haystack.fill(entry.make()) if haystack else entry.make()
            outputs[entry.name] = answer(loaded, tokenizer, tokens, used, len(sample.answers))
            shares[entry.name] = inputs.packed_share(used)
        return {
            "task": task,
            "length": length,
            "depth": depth,
            "answers": sample.answers,
            "outputs": outputs,
            "packed_share": shares,
        }

    if not (trials := run.complete(len(units), work, "haystacks")):
        return
    rows = []
    for task, entry in product(tasks, contenders):
        own = [trial for trial in trials if trial["task"] == task]
        cells = [
            [[t for t in own if (t["length"], t["depth"]) == (length, depth)] for length in lengths] for depth in depths
        ]
        row = {
            "task": task,
            "cache": entry.name,
            **_score(own, entry.name),
            "exact_score": _score(own, "exact")["score"],
        }
        row["packed_share"] = sum(trial["packed_share"][entry.name] for trial in own) / len(own)
        row |= {"lengths": lengths, "depths": depths}
        rows.append(row | {"grid": [[_score(cell, entry.name)["score"] for cell in line] for line in cells]})
    when = "after the haystack is packed" if args.question_after else "in the same prompt as the haystack"
    protocol = (
        f"Lengths {lengths}, depths {depths}, {args.samples} samples of each, greedy, in {args.dtype}. "
        f"The question arrives {when}. The score is the share of answers found; "
        "low and high are its 95% interval."
    )
    shares = dict.fromkeys(("score", "low", "high", "exact_score", "packed_share"), ".0%")
    plots.needle_maps(rows, run.folder / "needle.png", args.model)
    run.publish(rows, f"{protocol}\n\n{markdown(rows, {'task': '', 'cache': '', **shares, 'answers': ''})}")
