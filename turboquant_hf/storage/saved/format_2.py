"""Format version 2: segments and runs of pages, each stored once, and rows that list theirs."""

from typing import Annotated, Literal

import torch
from pydantic import Field, StrictBool
from torch import Tensor

from turboquant_hf.format.bases import plain_basis
from turboquant_hf.format.layout import PAGE, pages_for
from turboquant_hf.kernels.tables import Geometry, Side
from turboquant_hf.policy.planning import Tally
from turboquant_hf.storage.contents import Contents
from turboquant_hf.storage.history import Frame, History, Run, Segment
from turboquant_hf.storage.saved import header
from turboquant_hf.storage.saved.header import SIDES, Entry, Position, SavedLayout, Size
from turboquant_hf.storage.saved.reading import ANY, PIN_COUNTS, Reader, dtype_name, frame_of, geometry_of, require
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.tails import Parts

Positive = Annotated[Size, Field(gt=0)]


class SavedSide(Entry):
    heads: Positive
    width: Size
    dtype: Literal["float16", "bfloat16", "float32", "float64"]
    layout: SavedLayout | None


class SavedSegment(Entry):
    is_blank: StrictBool


class SavedRun(Entry):
    segment: Size
    pages: Positive


class SavedRow(Entry):
    starts: tuple[Position, Position]
    runs: list[Size]
    first: Position
    end: Position
    real: Position
    fitted_on: Position
    typical_since: Position
    sinks: tuple[Position, ...]


class AttentionLayer(header.AttentionLayer):
    has_queries: StrictBool = False
    oldest: Position = 0
    sides: tuple[SavedSide, SavedSide] | None = None
    segments: list[SavedSegment] = Field(default_factory=list)
    runs: list[SavedRun] = Field(default_factory=list)
    rows: list[SavedRow] = Field(default_factory=list)


def write_layer(layer: Sequences | None, tensors: dict[str, Tensor]) -> AttentionLayer:
    """Of a lockstep layer. Its tensors are added to those given."""
    if not layer or not layer.length:
        return AttentionLayer(length=0, latent=False, blind=False)
    contents, settings, geometry = layer.contents(), layer.settings, layer.geometry
    runs = {run: None for row in contents for run in row.history.runs}
    run_numbers = {run: number for number, run in enumerate(runs)}
    segments = {segment: number for number, segment in enumerate(dict.fromkeys(run.segment for run in runs))}
    for side, name in enumerate(SIDES):
        for part in ("codes", "means"):
            if held := [pages for run in runs if (pages := getattr(run, part)[side]) is not None]:
                tensors[f"{name}.{part}"] = torch.cat(held)
        for segment, number in segments.items() if (layout := geometry.sides[side].layout) else ():
            assert layout
            frame = segment.frames[side]
            if frame.basis is None and not segment.is_blank:
                frame = Frame(frame.mean, *plain_basis(layout, geometry.seed, layer.device))
            tensors |= {f"segments.{number}.{name}.{part}": x for part, x in frame._asdict().items() if x is not None}
    for index, row in enumerate(contents):
        tensors |= {f"rows.{index}.{name}": part for name, part in row.parts._asdict().items()}

    def saved_side(side: Side) -> dict[str, object]:
        return side._asdict() | {"dtype": dtype_name(side.dtype), "layout": side.layout and SavedLayout.of(side.layout)}

    def saved_row(row: Contents) -> SavedRow:
        own = [run_numbers[run] for run in row.history.runs]
        place = {"starts": row.starts, "runs": own, "first": row.history.first, "end": row.history.end}
        return SavedRow.model_validate(place | row.tally._asdict())

    return AttentionLayer(
        length=layer.length,
        latent=settings.is_latent,
        blind=settings.is_blind,
        has_queries=settings.has_queries,
        oldest=settings.oldest,
        sides=tuple(map(saved_side, geometry.sides)),  # type: ignore[arg-type]
        segments=[SavedSegment(is_blank=segment.is_blank) for segment in segments],
        runs=[SavedRun(segment=segments[run.segment], pages=run.pages) for run in runs],
        rows=[saved_row(row) for row in contents],
    )


def _frame(read: Reader, prefix: str, side: Side, seed: int, is_blank: bool) -> Frame[Tensor]:
    if not (layout := side.layout):
        return Frame()
    has_mean = is_blank or not layout.method.is_adaptive
    mean = read(f"{prefix}.mean", "bfloat16", side.heads, layout.padded) if has_mean else None
    if is_blank:
        return Frame(mean)
    owners = side.heads if layout.method.is_adaptive else (1, side.heads)
    basis = read(f"{prefix}.basis", "bfloat16", owners, layout.columns, layout.padded)
    importance = read(f"{prefix}.importance", "float32", len(basis), layout.padded)
    return frame_of(layout, seed, basis, importance)._replace(mean=mean)


def _runs(read: Reader, prefix: str, entry: AttentionLayer, geometry: Geometry) -> list[Run[Tensor]]:
    def segment(number: int, is_blank: bool) -> Segment[Tensor]:
        sides = zip(SIDES, geometry.sides, strict=True)
        frames = (_frame(read, f"{prefix}.segments.{number}.{x}", side, geometry.seed, is_blank) for x, side in sides)
        return Segment(tuple(frames), is_blank)

    segments = [segment(number, saved.is_blank) for number, saved in enumerate(entry.segments)]
    require(all(run.segment < len(segments) for run in entry.runs), f"{prefix} has a run in a segment that it lacks")
    sizes = [run.pages * (not segments[run.segment].is_blank) for run in entry.runs]

    def pages(name: str, dtype: str, *shape: int) -> list[Tensor | None]:
        parts = read(f"{prefix}.{name}", dtype, sum(sizes), *shape).split(sizes) if any(sizes) and shape else ()
        return [parts[i] if size and parts else None for i, size in enumerate(sizes)]

    codes, means = [], []
    for name, (heads, _, _, layout) in zip(SIDES, geometry.sides, strict=True):
        codes.append(pages(f"{name}.codes", "int16", *((heads, layout.rows, PAGE) if layout else ())))
        has_means = layout and layout.method.is_adaptive
        means.append(pages(f"{name}.means", "bfloat16", *((heads, layout.padded) if layout and has_means else ())))
    parts = zip(entry.runs, zip(*codes, strict=True), zip(*means, strict=True), strict=True)
    return [Run(segments[run.segment], run.pages, *own) for run, *own in parts]


def _row(
    read: Reader, prefix: str, row: SavedRow, length: int, geometry: Geometry, runs: list[Run[Tensor]]
) -> Contents:
    require(max(*row.starts, row.end) <= length, f"{prefix} starts past its length of {length}")
    require(all(number < len(runs) for number in row.runs), f"{prefix} has a run that its layer lacks")
    history = History(tuple(runs[number] for number in row.runs), row.first, row.end)
    is_covered = sum(run.pages for run in history.runs) == pages_for(row.end) - row.first and bool(row.runs) == bool(
        row.end
    )
    require(is_covered, f"{prefix} has impossible pages")
    is_finishable = row.end % PAGE == 0 or (history.runs[-1].pages == 1 and not history.runs[-1].segment.is_blank)
    require(is_finishable, f"{prefix} has impossible pages")
    (heads, width, _, _), packs = geometry.sides[0], bool(geometry.layouts)
    pins = read(f"{prefix}.pins", "int32", heads, PIN_COUNTS if row.runs else 0)
    keys, values = (
        read(
            f"{prefix}.{name}",
            dtype_name(side.dtype),
            side.heads,
            pins.shape[1] * bool(side.layout) + length - start,
            side.width,
        )
        for name, side, start in zip(SIDES, geometry.sides, row.starts, strict=True)
    )
    scores, marks = (
        read(f"{prefix}.scores", "float32", *pins.shape),
        read(f"{prefix}.marks", "int16", (length - row.end) * packs),
    )
    parts = Parts(
        keys, values, pins, scores, marks, read(f"{prefix}.log", "bfloat16", heads, ANY if packs else 0, width)
    )
    return Contents(length, row.starts, parts, history, Tally(row.real, row.fitted_on, row.typical_since, row.sinks))


def read_layer(
    read: Reader, prefix: str, entry: AttentionLayer, settings: Settings
) -> tuple[Geometry, list[Contents]] | None:
    settings.has_queries, settings.oldest = entry.has_queries, entry.oldest
    if not (entry.length or entry.sides or entry.rows):
        return None
    require(entry.sides and entry.rows, f"{prefix} has a length of {entry.length}, but lacks keys or values")
    sides = [
        Side(x.heads, x.width, getattr(torch, x.dtype), x.layout.layout if x.layout else None)
        for x in entry.sides or ()
    ]
    geometry = geometry_of(prefix, settings, sides, bool(entry.runs))
    runs = _runs(read, prefix, entry, geometry)
    return geometry, [
        _row(read, f"{prefix}.rows.{i}", row, entry.length, geometry, runs) for i, row in enumerate(entry.rows)
    ]
