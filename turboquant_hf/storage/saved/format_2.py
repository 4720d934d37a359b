"""Format version 2: segments and runs of pages, each stored once, and rows that list theirs."""

from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import Field, StrictBool
from torch import Tensor

from turboquant_hf.format import allotted
from turboquant_hf.format.allotted import BITS, Allotted, Record
from turboquant_hf.format.bases import plain_basis
from turboquant_hf.format.codebooks import MAX_BITS
from turboquant_hf.format.layout import KEYS, PAGE, VALUES, Layout, pages_for
from turboquant_hf.format.refined import GRID_ROWS
from turboquant_hf.kernels.tables import ENDLESS, Geometry, Side
from turboquant_hf.policy.pinning import MOST_PINS
from turboquant_hf.policy.planning import Tally
from turboquant_hf.storage.contents import Contents
from turboquant_hf.storage.history import Frame, History, Run, Segment
from turboquant_hf.storage.saved import header
from turboquant_hf.storage.saved.header import SIDES, Entry, Position, SavedLayout, Size
from turboquant_hf.storage.saved.reading import ANY, Reader, dtype_name, frame_of, geometry_of, require
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.tails import Parts

Positive = Annotated[Size, Field(gt=0)]
Widths = list[list[Annotated[Size, Field(le=MAX_BITS)]]]


class SavedSide(Entry):
    heads: Positive
    width: Size
    dtype: Literal["float16", "bfloat16", "float32", "float64"]
    layout: SavedLayout | None


class SavedSegment(Entry):
    is_blank: StrictBool
    widths: tuple[Widths, Widths] | None = None  # for each side and head, where they are allotted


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
    mean_pages: Annotated[Positive, Field(le=2)] = 1
    sides: tuple[SavedSide, SavedSide] | None = None
    segments: list[SavedSegment] = Field(default_factory=list)
    runs: list[SavedRun] = Field(default_factory=list)
    rows: list[SavedRow] = Field(default_factory=list)


def _frame_parts(
    segment: Segment[Tensor], side: int, layout: Layout, seed: int, device: torch.device
) -> dict[str, Any]:
    frame = segment.frames[side]
    if frame.basis is None:
        return (frame if segment.is_blank else Frame(frame.mean, *plain_basis(layout, seed, device)))._asdict()
    if not layout.method.is_allotted:
        return frame._asdict()
    entries, coordinates, channels, _ = Record.of(frame.basis, layout.padded)
    return frame._asdict() | {"basis": entries, "coordinates": coordinates, "channels": channels}


def _saved_segment(segment: Segment[Tensor], geometry: Geometry) -> SavedSegment:
    if segment.is_blank or not geometry.is_allotted:
        return SavedSegment(is_blank=segment.is_blank)
    pairs = zip(segment.frames, geometry.layouts, strict=True)
    plans = [Record.of(frame.basis, layout.padded).plan for frame, layout in pairs if frame.basis is not None]
    return SavedSegment(is_blank=False, widths=(plans[KEYS][..., BITS].tolist(), plans[VALUES][..., BITS].tolist()))


def write_layer(layer: Sequences | None, tensors: dict[str, Tensor]) -> AttentionLayer:
    """Of a lockstep layer. Copies of its tensors are added to those given."""
    if not layer or not layer.length:
        return AttentionLayer(length=0, latent=False, blind=False)
    contents, settings, geometry = layer.contents(borrows=True), layer.settings, layer.geometry
    runs = {run: None for row in contents for run in row.history.runs}
    run_numbers = {run: number for number, run in enumerate(runs)}
    segments = {segment: number for number, segment in enumerate(dict.fromkeys(run.segment for run in runs))}
    for side, name in enumerate(SIDES):
        for part in ("codes", "means"):
            if held := [pages for run in runs if (pages := getattr(run, part)[side]) is not None]:
                is_ragged = geometry.is_allotted and part == "codes"
                tensors[f"{name}.{part}"] = torch.cat([pages.flatten(0, 2) for pages in held] if is_ragged else held)
        for segment, number in segments.items() if (layout := geometry.sides[side].layout) else ():
            assert layout
            parts = _frame_parts(segment, side, layout, geometry.seed, layer.device)
            tensors |= {f"segments.{number}.{name}.{part}": x.clone() for part, x in parts.items() if x is not None}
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
        mean_pages=settings.mean_pages(geometry),
        sides=tuple(map(saved_side, geometry.sides)),  # type: ignore[arg-type]
        segments=[_saved_segment(segment, geometry) for segment in segments],
        runs=[SavedRun(segment=segments[run.segment], pages=run.pages) for run in runs],
        rows=[saved_row(row) for row in contents],
    )


def _widths(prefix: str, side: Side, listed: Widths) -> np.ndarray:
    assert side.layout
    chunks = len(side.layout.bits)
    is_possible = all(len(head) == chunks and head[0] and head == sorted(head, reverse=True) for head in listed)
    require(len(listed) == side.heads and is_possible, f"{prefix} has impossible widths")
    return np.array(listed)


def _frame(
    read: Reader, prefix: str, side: Side, seed: int, is_blank: bool, widths: np.ndarray | None
) -> Frame[Tensor]:
    if not (layout := side.layout):
        return Frame()
    method = layout.method
    has_mean = is_blank or not method.is_adaptive
    mean = read(f"{prefix}.mean", "bfloat16", side.heads, layout.padded) if has_mean else None
    if is_blank:
        return Frame(mean)
    owners = side.heads if method.is_adaptive or widths is not None else (1, side.heads)
    basis = read(f"{prefix}.basis", "bfloat16" if widths is None else "int8", owners, layout.columns, layout.padded)
    importance = read(f"{prefix}.importance", "float32", len(basis), layout.padded)
    if widths is None or not isinstance(method, Allotted):
        return frame_of(layout, seed, basis, importance)._replace(mean=mean)
    coordinates, channels = (read(f"{prefix}.{x}", "bfloat16", *importance.shape) for x in ("coordinates", "channels"))
    return Frame(mean, Record(basis, coordinates, channels, method.plan(widths)).stored, importance)


def _segment(read: Reader, prefix: str, saved: SavedSegment, geometry: Geometry) -> Segment[Tensor]:
    is_allotted = geometry.is_allotted and not saved.is_blank
    require(bool(saved.widths) == is_allotted, f"{prefix} has impossible widths")
    frames, page_rows = [], []
    for index, (name, side) in enumerate(zip(SIDES, geometry.sides, strict=True)):
        widths = _widths(prefix, side, saved.widths[index]) if saved.widths else None
        frames.append(_frame(read, f"{prefix}.{name}", side, geometry.seed, saved.is_blank, widths))
        page_rows.append(0 if widths is None else allotted.METHODS[index].page_rows(widths))
    return Segment(tuple(frames), saved.is_blank, tuple(page_rows))


def _runs(read: Reader, prefix: str, entry: AttentionLayer, geometry: Geometry) -> list[Run[Tensor]]:
    segments = [_segment(read, f"{prefix}.segments.{i}", saved, geometry) for i, saved in enumerate(entry.segments)]
    require(all(run.segment < len(segments) for run in entry.runs), f"{prefix} has a run in a segment that it lacks")
    owners = [segments[run.segment] for run in entry.runs]
    counts = [run.pages * (not owner.is_blank) for run, owner in zip(entry.runs, owners, strict=True)]

    def parts(name: str, dtype: str, sizes: list[int], *shape: int) -> list[Tensor | None]:
        found = read(f"{prefix}.{name}", dtype, sum(sizes), *shape).split(sizes) if any(sizes) and shape else ()
        return [found[i] if size and found else None for i, size in enumerate(sizes)]

    codes, means = [], []
    for side, (name, (heads, _, _, layout)) in enumerate(zip(SIDES, geometry.sides, strict=True)):
        if geometry.is_allotted:
            sizes = [count * owner.page_rows[side] for count, owner in zip(counts, owners, strict=True)]
            rows = zip(parts(f"{name}.codes", "int16", sizes, PAGE), counts, strict=True)
            codes.append([None if own is None else own.view(count, 1, -1, PAGE) for own, count in rows])
        else:
            codes.append(parts(f"{name}.codes", "int16", counts, *((heads, layout.rows, PAGE) if layout else ())))
        if layout and layout.method.is_adaptive:
            sizes = [-(-count // entry.mean_pages) for count in counts]
            means.append(parts(f"{name}.means", "bfloat16", sizes, heads, layout.padded))
        else:
            means.append([None] * len(counts))
    each = zip(owners, entry.runs, zip(*codes, strict=True), zip(*means, strict=True), strict=True)
    return [Run(owner, run.pages, *own) for owner, run, *own in each]


def _row(
    read: Reader,
    prefix: str,
    row: SavedRow,
    length: int,
    settings: Settings,
    geometry: Geometry,
    runs: list[Run[Tensor]],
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
    most = settings.refined(geometry, ENDLESS) * bool(row.runs)
    refined = read(f"{prefix}.refined", "int16", heads, range(GRID_ROWS + most + 1), width)
    count = refined[:, GRID_ROWS:].shape[1]
    require(count or not refined.shape[1], f"{prefix} has a grid for no pins")
    pins = read(f"{prefix}.pins", "int32", heads, range(count, count + MOST_PINS + 1) if row.runs else 0)
    keys, values = (
        read(
            f"{prefix}.{name}",
            dtype_name(side.dtype),
            side.heads,
            (pins.shape[1] - count) * bool(side.layout) + length - start,
            side.width,
        )
        for name, side, start in zip(SIDES, geometry.sides, row.starts, strict=True)
    )
    scores, marks = (
        read(f"{prefix}.scores", "float32", *pins.shape),
        read(f"{prefix}.marks", "int16", (length - row.end) * packs),
    )
    log = read(f"{prefix}.log", "bfloat16", heads, ANY if packs else 0, width)
    parts = Parts(keys, values, pins, scores, marks, log, refined)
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
    require(not entry.runs or entry.mean_pages == settings.mean_pages(geometry), f"{prefix} has impossible means")
    runs = _runs(read, prefix, entry, geometry)
    return geometry, [
        _row(read, f"{prefix}.rows.{i}", row, entry.length, settings, geometry, runs)
        for i, row in enumerate(entry.rows)
    ]
