"""Reading format version 1, where a layer's rows lie side by side in each tensor, and share their segments."""

from collections.abc import Iterator
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import pad

from turboquant_hf.format.layout import PAGE, pages_for
from turboquant_hf.kernels.tables import Geometry, Side
from turboquant_hf.policy import pinning, schedule
from turboquant_hf.policy.planning import Tally
from turboquant_hf.storage.contents import Contents
from turboquant_hf.storage.history import Frame, History, Run, Segment, run_pages
from turboquant_hf.storage.saved import header
from turboquant_hf.storage.saved.header import SIDES, Count, Entry, Position, SavedLayout, either
from turboquant_hf.storage.saved.reading import ANY, FLOATS, SOME, Reader, frame_of, geometry_of, require
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.tails import Parts

_FLOAT32 = torch.finfo(torch.float32)


class ExactSide(Entry):
    start: Position


class PackedSide(ExactSide):
    layout: SavedLayout
    first: Position
    starts: tuple[Position, ...] = Field(min_length=1)


SavedSide = Annotated[ExactSide, either("layout", PackedSide, ExactSide)]


class AttentionLayer(header.AttentionLayer):
    refit_due: Count
    queries: list[tuple[Position, Position, Annotated[Position, Field(gt=0)]]]
    query_scale: float = Field(strict=True, ge=_FLOAT32.min, le=_FLOAT32.max)
    keys: SavedSide | None = None
    values: SavedSide | None = None


class _Pages:
    """One packed side."""

    def __init__(self, read: Reader, prefix: str, side: PackedSide, batch: int, heads: int, seed: int) -> None:
        layout, starts, stop = side.layout.layout, side.starts, pages_for(side.start)
        is_covered = starts[0] <= side.first < stop and starts[-1] < stop
        require(list(starts) == sorted(set(starts)) and is_covered, f"{prefix} has impossible segments")
        count, self.has_page_means = stop - side.first, layout.method.is_adaptive
        self.words = read(f"{prefix}.words", "int16", count, batch, heads, layout.rows, PAGE)
        self.means = read(
            f"{prefix}.means", "bfloat16", batch, heads, count if self.has_page_means else len(starts), layout.padded
        )
        owners = heads if self.has_page_means else (1, heads)
        bases = read(f"{prefix}.bases", "bfloat16", SOME, owners, layout.columns, layout.padded)
        importance = read(f"{prefix}.importance", "float32", *bases.shape[:2], layout.padded)
        self.frames = [frame_of(layout, seed, *basis) for basis in zip(bases, importance, strict=True)]
        self.choices = read(f"{prefix}.choices", "int32", batch, len(starts))
        require(self.choices.min() >= 0 and self.choices.max() < len(bases), f"{prefix} chooses a basis that it lacks")

    def frame(self, row: int, segment: int) -> Frame[Tensor]:
        mean = None if self.has_page_means else self.means[row, :, segment]
        return self.frames[int(self.choices[row, segment])]._replace(mean=mean)

    def goes_on(self, row: int, segment: int) -> bool:
        """Whether a segment was opened for other rows alone."""
        is_same = self.has_page_means or torch.equal(*self.means[row, :, segment - 1 : segment + 1].unbind(1))
        return is_same and bool(self.choices[row, segment] == self.choices[row, segment - 1])


def _runs(sides: list[_Pages | None], entry: PackedSide, row: int, step: int) -> Iterator[Run[Tensor]]:
    segment, whole = None, entry.start // PAGE
    for index, (start, stop) in enumerate(zip(entry.starts, (*entry.starts[1:], pages_for(entry.start)), strict=True)):
        if not (segment and all(side.goes_on(row, index) for side in sides if side)):
            segment = Segment(tuple(side.frame(row, index) if side else Frame() for side in sides))
        page = max(start, entry.first)
        while page < stop:
            count = max(min(step, stop - page, whole - page), 1)
            own = slice(page - entry.first, page - entry.first + count)
            codes = tuple(side.words[own, row] if side else None for side in sides)
            means = tuple(x.means[row, :, own].transpose(0, 1) if x and x.has_page_means else None for x in sides)
            yield Run(segment, count, codes, means)
            page += count


def _log(read: Reader, prefix: str, entry: AttentionLayer, keys: Tensor) -> Tensor:
    """[batch, heads, n, width]. Only the latest count, and their order does not."""
    samples = [keys[:, :, :0].float()]
    for index, logged in enumerate(range(*span) for span in entry.queries):
        name = f"{prefix}.queries.{index}"
        require(logged and logged[-1] < entry.length, f"{name} has impossible positions")
        samples.append(read(name, FLOATS, *keys.shape[:2], SOME, len(logged), keys.shape[3]).flatten(2, 3).float())
    log = (torch.cat(samples, 2)[:, :, -schedule.FIT_QUERIES :] * entry.query_scale).bfloat16()
    return pad(log, (0, 0, 0, max(schedule.PIN_QUERIES - log.shape[2], 0)))


def read_layer(
    read: Reader, prefix: str, entry: AttentionLayer, settings: Settings
) -> tuple[Geometry, list[Contents]] | None:
    settings.has_queries = bool(entry.queries)
    saved = [side for side in (entry.keys, entry.values) if side]
    if not (entry.length or saved or entry.queries):
        return None
    require(len(saved) == len(SIDES), f"{prefix} has a length of {entry.length}, but lacks keys or values")
    windows, pins = [], []
    for name, side in zip(SIDES, saved, strict=True):
        require(
            side.start <= entry.length, f"{prefix}.{name} starts at {side.start}, past its length of {entry.length}"
        )
        count, some = (settings.recipe.pinned, SOME) if isinstance(side, PackedSide) else (0, ANY)
        windows.append(read(f"{prefix}.{name}.exact", FLOATS, SOME, SOME, count + entry.length - side.start, some))
        pins.append(read(f"{prefix}.{name}.pins", "int32", *windows[-1].shape[:2], count))
    batch, heads = windows[0].shape[:2]
    require(len(windows[1]) == batch, f"the keys and values of {prefix} disagree in rows")
    layouts = [side.layout.layout if isinstance(side, PackedSide) else None for side in saved]
    sides = [Side(x.shape[1], x.shape[3], x.dtype, layout) for x, layout in zip(windows, layouts, strict=True)]
    geometry, log = geometry_of(prefix, settings, sides, any(layouts)), _log(read, prefix, entry, windows[0])
    log = log if geometry.layouts and (settings.has_queries or not entry.blind) else log[:, :, :0]

    histories, tallies = [History[Tensor]()] * batch, [Tally()] * batch
    positions = pins[bool(layouts[1])] if any(layouts) else pins[0]
    scores = positions.float()
    if packed := [side for side in saved if isinstance(side, PackedSide)]:
        pages = [
            _Pages(read, f"{prefix}.{name}", side, batch, heads, geometry.seed)
            if isinstance(side, PackedSide)
            else None
            for name, side in zip(SIDES, saved, strict=True)
        ]
        agree = len({(x.first, x.start, x.starts) for x in packed}) == 1 and (len(packed) == 1 or torch.equal(*pins))
        require(agree, f"the keys and values of {prefix} disagree in pages, segments or pins")
        first, end, step = packed[0].first, packed[0].start, run_pages(geometry)
        histories = [History(tuple(_runs(pages, packed[0], row, step)), first, end) for row in range(batch)]
        scores = read(f"{prefix}.pin_scores", "float32", *positions.shape)
        counts = {name: read(f"{prefix}.{name}", "int64", batch) for name in ("valid_packed", "fitted_on")}
        for name, found in counts.items():
            require(((found >= 0) & (found < 2**30)).all(), f"{prefix}.{name} has impossible counts")
        for row, (real, fitted_on) in enumerate(zip(*(found.tolist() for found in counts.values()), strict=True)):
            sinks = positions[row, 0][scores[row, 0].isposinf() & (positions[row, 0] >= 0)].tolist()
            # Where padding lay is not recorded, and it nearly always comes first.
            tallies[row] = Tally(real, fitted_on, min(max(end - real, 0) + pinning.FIRST_TOKENS, end), tuple(sinks))

    marks = torch.zeros(batch, (entry.length - histories[0].end) * bool(geometry.layouts), dtype=torch.int16)
    refined = marks.new_empty(batch, heads, 0, sides[0].width)
    parts = (Parts(*row) for row in zip(*windows, positions, scores, marks, log, refined, strict=True))
    starts = tuple(side.start for side in saved)
    return geometry, [Contents(entry.length, starts, *row) for row in zip(parts, histories, tallies, strict=True)]
