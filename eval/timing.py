"""Timing contenders side by side."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch

from turboquant_hf.eval.runs import Row

# Enough that launching a graph and waiting for it are lost among them.
_REPLAYED_CALLS = 32


class Entry(NamedTuple):
    """One contender in a case. `prepare()` is not timed, and returns what is."""

    name: str
    prepare: Callable[[], Callable[[], object]]
    role: str = "ours"  # or "baseline", the fastest of which sets the speedup, or "peer"
    units: int = 1  # of work in one timed call
    nbytes: int = 0  # read for each unit
    held: int = 0  # bytes that the contender holds before it runs


def seconds(run: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return time.perf_counter()

    start = now()
    run()
    return now() - start


def operator(
    name: str, role: str, calls: Sequence[Callable[[], object]], device: torch.device, nbytes: int = 0
) -> Entry:
    """Calls that may be repeated. On a GPU they are replayed from a graph, so that the host's share does not count."""

    def run() -> None:
        for call in calls:
            call()

    if device.type != "cuda":
        return Entry(name, lambda: run, role, len(calls), nbytes)
    run()
    repeats = -(-_REPLAYED_CALLS // len(calls))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(repeats):
            run()
    # `run` keeps the operands alive, which a graph does not.
    return Entry(name, partial(lambda _: graph.replay, run), role, repeats * len(calls), nbytes)


def _peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most that tensors grow by during `run`."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    return max(accumulate((event.nbytes() for event in events if event.name() == "[memory]"), initial=0))


def compare(entries: list[Entry], device: torch.device, rounds: int, memory: bool = False) -> list[Row]:
    """Contenders take turns, so that a slow spell of the machine falls on all alike."""
    times: dict[str, list[float]] = {entry.name: [] for entry in entries}
    for _ in range(rounds):  # the first also warms up and compiles, which a median ignores
        for entry in entries:
            times[entry.name].append(seconds(entry.prepare(), device) / entry.units)
    medians = {name: statistics.median(taken) for name, taken in times.items()}
    best = min((medians[entry.name] for entry in entries if entry.role == "baseline"), default=None)
    rows = []
    for entry in entries:
        median = medians[entry.name]
        deviation = statistics.median(abs(taken - median) for taken in times[entry.name])
        row: Row = {"contender": entry.name, "ms": 1e3 * median, "spread": deviation / median}
        row["gb_per_s"] = entry.nbytes / median / 1e9 or None
        row["speedup"] = best / median if best and entry.role == "ours" else None
        row["peak_bytes"] = entry.held + _peak_bytes(entry.prepare(), device) if memory else None
        rows.append(row)
    return rows


def bandwidth(device: torch.device) -> float:
    """GB/s of reading a buffer far larger than the device's caches."""
    buffer = torch.rand(2**27, device=device)
    return buffer.nbytes / min(seconds(buffer.sum, device) for _ in range(8)) / 1e9
