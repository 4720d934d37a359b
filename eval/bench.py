"""`turboquant-hf bench`: check the kernels, then time them beside the baselines, in one run."""

import platform
from argparse import Namespace
from collections.abc import Callable
from functools import partial

import torch

from turboquant_hf.eval import bench_models, bench_ops, bench_real, bench_serving, plots, timing
from turboquant_hf.eval.runs import Row, Run, markdown
from turboquant_hf.selftest import check_kernels

_OPERATIONS = ("attention", "logits", "encode", "storage", "vectors")
_MODELS = ("prefill", "decode")
_PROCESSES = ("memory", "startup", "host")
_COLUMNS = {
    "case": "",
    "contender": "",
    "ms": ".4g",
    "spread": ".0%",
    "gb_per_s": ".1f",
    "requests": "",
    "tokens_per_s": ".1f",
    "first_token_s": ".1f",
    "speedup": ".2f",
    "prefill_peak_bytes": "",
    "peak_bytes": "",
}


def _work(args: Namespace, suites: list[str], device: torch.device) -> list[tuple[str, str, Callable[[], list[Row]]]]:
    def timed(entries: Callable[[], list[timing.Entry]], rounds: int, memory: bool) -> list[Row]:
        return timing.compare(entries(), device, rounds, memory)

    work: list[tuple[str, str, Callable[[], list[Row]]]] = []
    for suite in suites:
        if suite in _PROCESSES:
            work.append((suite, *bench_models.fresh_process_case(suite, device, args.quick)))
            continue
        if suite == "serving":
            work.append((suite, *bench_serving.case(device, args.quick)))
            continue
        if suite == "real":
            cases, rounds = bench_real.cases(args.model, args.text, device, args.quick), 31
        else:
            module, rounds = (bench_ops, 7) if suite in _OPERATIONS else (bench_models, 3)
            cases = module.cases(suite, device, args.quick)
        for case, entries in cases:
            work.append((suite, case, partial(timed, entries, rounds, suite == "decode" and case.startswith("4096"))))
    return [unit for unit in work if args.only in unit[1]]


@torch.no_grad()
def main(args: Namespace) -> None:
    device = torch.device(args.device)
    suites = list(dict.fromkeys(args.suite or [*_OPERATIONS, *_MODELS, *(() if args.quick else _PROCESSES[:2])]))
    if not (work := _work(args, suites, device)):
        raise ValueError(f"no case's name contains {args.only!r}: leave out --only to see them all")
    name = (
        torch.cuda.get_device_name(device)
        if device.type == "cuda"
        else f"{platform.machine()} CPU, {torch.get_num_threads()} threads"
    )
    settings = {"command": "bench", "device": name, "cases": [unit[:2] for unit in work]}
    run = Run(args.output, settings | {"text": str(args.text)} if args.text else settings, args.device)
    if any(run.predictions.iterdir()):
        print(f"Timings already in {args.output} are kept. For new ones, choose another --output.")
    if failed := [row for row in check_kernels(device) if not row["passed"]]:
        raise ValueError(f"the kernels disagree with the reference, so nothing was timed: {failed[0]}")
    bandwidth = timing.bandwidth(device)

    def measure(index: int) -> list[Row]:
        suite, case, timed = work[index]
        return [{"suite": suite, "case": case, **row, "device_gb_per_s": bandwidth} for row in timed()]

    rows = [row for unit in run.complete(len(work), measure, "cases") for row in unit]
    text = [
        f"{name}, which reads {bandwidth:.0f} GB/s. The kernels agree with the reference. Cases are in bf16 unless "
        f"they say otherwise, and whole models have random weights in {bench_models.shape_for(device)}'s shape. "
        "Times are medians, for each token in decode; spread is the median deviation; speedup is over the case's "
        "fastest uncompressed baseline, or in the real suite over skipping nothing."
    ]
    for suite in suites:
        own = [row for row in rows if row["suite"] == suite]
        used = {key: form for key, form in _COLUMNS.items() if any(row.get(key) for row in own)}
        text += [f"## {suite}", markdown(own, used)] if own else []
    if any(row.get("speedup") for row in rows):
        plots.speedups(rows, run.folder / "speedups.png", name)
    run.publish(rows, "\n\n".join(text))
