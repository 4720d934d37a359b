"""The plots of a run. They use no pyplot state, and so no display."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from turboquant_hf.eval.inputs import BASELINES
from turboquant_hf.eval.runs import Row
from turboquant_hf.eval.sizes import LONG_CONTEXT

_OURS, _PUBLISHED, _BASELINE = "#0b6fb8", "#8a5fb0", "#c4631a"


def _saved(draw: Callable[[Figure, list[Row]], None]) -> Callable[[list[Row], Path, str], None]:
    @wraps(draw)
    def plot(rows: list[Row], path: Path, title: str) -> None:
        # Names come from users, and a dollar sign in one is not mathematics.
        with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
            figure = Figure((7.5, 4.5), layout="constrained")
            figure.suptitle(title)
            draw(figure, rows)
            figure.savefig(path, dpi=120)

    return plot


def _log_axis(axis: Any) -> None:
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter("")


def _lossy(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row["kl_mean"] > 0]


@_saved
def kl_against_bytes(figure: Figure, rows: list[Row]) -> None:
    axes = figure.subplots()
    for row in _lossy(rows):
        name, point = row["cache"], (row[f"smaller_at_{LONG_CONTEXT}"], row["kl_mean"])
        style = (
            (_BASELINE, "s")
            if name in BASELINES
            else (_PUBLISHED, "^")
            if name.startswith(("paper", "polar"))
            else (_OURS, "o")
        )
        axes.errorbar(*point, row["kl_se"], color=style[0], marker=style[1], zorder=3)
        axes.annotate(Path(name).name, point, xytext=(6, -3), textcoords="offset points", color=style[0], fontsize=9)
    _log_axis(axes.yaxis)
    axes.margins(x=0.15)
    axes.grid(alpha=0.3)
    axes.set(xlabel=f"times smaller than bf16 at {LONG_CONTEXT:,} tokens", ylabel="mean KL from the exact cache, nats")


@_saved
def kl_by_position(figure: Figure, rows: list[Row]) -> None:
    axes = figure.subplots()
    lossy = _lossy(rows)
    lines = [
        axes.plot(*zip(*row["kl_by_position"], strict=True), "--" if row["cache"] in BASELINES else "-")[0]
        for row in lossy
    ]
    _log_axis(axes.yaxis)
    axes.grid(alpha=0.3)
    axes.set(xlabel="position in the window", ylabel="mean KL from the exact cache, nats")
    if lossy:
        figure.legend(lines, [row["cache"] for row in lossy], loc="outside right center", frameon=False)


@_saved
def needle_maps(figure: Figure, rows: list[Row]) -> None:
    tasks = len({row["task"] for row in rows})
    caches = len(rows) // tasks
    figure.set_size_inches(1.5 + 2.1 * caches, 0.8 + 2.3 * tasks)
    grid = figure.subplots(tasks, caches, squeeze=False, sharex=True, sharey=True)
    for axes, row in zip(grid.flat, rows, strict=True):
        image = axes.imshow(row["grid"], vmin=0, vmax=1, cmap="viridis", aspect="auto")
        axes.set_title(f"{Path(row['cache']).name}: {row['score']:.0%}", fontsize=10)
        axes.set_xticks(range(len(row["lengths"])), row["lengths"], fontsize=8)
        axes.set_yticks(range(len(row["depths"])), row["depths"], fontsize=8)
        axes.set(xlabel="tokens", ylabel=f"{row['task']}\ndepth")
        axes.label_outer()
    figure.colorbar(image, ax=grid, label="share of answers found")


@_saved
def speedups(figure: Figure, rows: list[Row]) -> None:
    """Each of our rows against the fastest baseline of its case."""
    ours = [row for row in rows if row.get("speedup")]
    figure.set_size_inches(9, 1.2 + 0.19 * len(ours))
    axes = figure.subplots()
    bars = axes.barh(
        range(len(ours)),
        [row["speedup"] for row in ours],
        color=[_OURS if row["speedup"] >= 1 else _BASELINE for row in ours],
    )
    axes.bar_label(bars, fmt=" {:.2f}x", fontsize=7)
    axes.set_yticks(
        range(len(ours)), [f"{row['suite']}: {row['case']}, {row['contender']}" for row in ours], fontsize=7
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel("speed over the fastest uncompressed baseline")
