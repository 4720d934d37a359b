"""Taking tokens back from a row. What other rows share with it is left as it is."""

from dataclasses import replace

from turboquant_hf.format.layout import PAGE
from turboquant_hf.policy.queries import latest_ordinals
from turboquant_hf.storage.history import History, Run
from turboquant_hf.storage.pool import Block, PagePool
from turboquant_hf.storage.rows import Row
from turboquant_hf.storage.tails import Tail, Tails


def forget_queries(tail: Tail, length: int, old_length: int) -> None:
    size = tail.shape.log_size
    ordinals = latest_ordinals(old_length, size)
    if count := len(range(max(ordinals.start, latest_ordinals(length, 1).stop), ordinals.stop)):
        log, stop = tail.parts.log, (ordinals.stop - 1) % size + 1
        log[:, :, max(stop - count, 0) : stop] = 0
        if count > stop:
            log[:, :, stop - count :] = 0


def _cut(run: Run[Block], pool: PagePool, first: int, stop: int) -> Run[Block]:
    """A run's first pages, or any one. They are copied, or they would keep the others alive."""

    def copied(parts: list[Block]) -> list[Block]:
        return pool.store([x.tensor[run.index(x, first) : run.index(x, stop - 1) + 1] for x in parts])

    return run.with_parts(copied, run.segment, stop - first)


def _history(history: History[Block], pool: PagePool, end: int) -> History[Block]:
    runs, (whole, rest) = list[Run[Block]](), divmod(end, PAGE)
    for page, run in history.placed():
        if page + run.pages <= whole:
            runs.append(run)
            continue
        if page < whole:
            runs.append(_cut(run, pool, 0, whole - page))
        if rest:
            runs.append(_cut(run, pool, whole - page, whole - page + 1))
            for codes in filter(None, runs[-1].codes):
                codes.tensor[..., rest:] = 0
        break
    return replace(history, runs=tuple(runs), end=end)


def into_pages(row: Row, pool: PagePool, length: int, old_length: int) -> Row:
    """The row cut to a length before the end of its packed tokens."""
    old, shape = Tails.of([row.tail], old_length), row.tail.shape
    cut = next(run for page, run in row.history.placed() if (page + run.pages) * PAGE >= length)
    # A blank page cannot be finished with other tokens, so what is left of it becomes exact again.
    end = length // PAGE * PAGE if cut.segment.is_blank else length
    shape = shape if end else shape._replace(pins=0, refined=0)
    starts = tuple(end if form.packs else start for form, start in zip(shape.forms, row.tail.starts, strict=True))
    tail = Tail(pool.tail(shape.spec), shape, starts)
    new = Tails.of([tail], length)
    new.clear_notes()
    new.take_recent(old)
    new.take_pins(old)
    new.parts.pins.masked_fill_(new.parts.pins >= end, -1)
    for side, frame in enumerate(cut.segment.frames):
        if frame.mean and end < length:
            new.recent(side, end, length).copy_(frame.mean.tensor[:, None, : shape.forms[side].width])
    return Row(tail, _history(row.history, pool, end), row.tally.cropped(end, row.history.end - end))
