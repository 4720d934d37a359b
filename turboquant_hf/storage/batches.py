"""Rows of any layers that are alike enough for upkeep to treat them as one tensor."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from turboquant_hf.format.layout import PAGE
from turboquant_hf.storage.pool import write
from turboquant_hf.storage.rows import Row
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.tails import Tail, Tails, TailShape

# Words of tails in a batch. A CPU gains from staying in its cache, and a GPU from fewer launches.
_MOST_WORDS = {False: 2**22, True: 2**27}


class Job(NamedTuple):
    layer: Sequences
    place: int
    length: int
    observed: int = 0  # its row of the `Observation`, if a prompt is ending

    @property
    def row(self) -> Row:
        return self.layer.rows[self.place]


def at_once(layer: Sequences, words: int) -> int:
    """How many things of so many words a batch has room for."""
    return max(_MOST_WORDS[layer.backend.IS_ASYNCHRONOUS] // max(words, 1), 1)


def batch_size(job: Job, words: int) -> int:
    """For jobs like this one, if each needs so many words or its own tail's."""
    return at_once(job.layer, max(job.row.tail.block.shape[0], words))


def batches(
    jobs: Iterable[Job], key: Callable[[Job], Hashable], words: Callable[[Job], int] | None = None
) -> Iterator[list[Job]]:
    """Jobs with one `key`, whose tails can be stacked. `words` is what a job's new tail will take."""
    alike = defaultdict(list)
    for job in jobs:
        alike[job.layer.device, job.layer.backend.NAME, job.length, *job.row.tail[1:], key(job)].append(job)
    for group in alike.values():
        step = batch_size(group[0], words(group[0]) if words else 0)
        yield from (group[first : first + step] for first in range(0, len(group), step))


class Batch:
    tails_stay = False  # whether the tails that it writes are likely to last, and so may lie in any reserve

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs, self.tails = jobs, Tails.of([job.row.tail for job in jobs], jobs[0].length)

    def rewrite(
        self, shape: TailShape, starts: tuple[int, ...], pin: Callable[[Tails], None], rows: Sequence[Row] | None = None
    ) -> None:
        """Give each job its new row, if any, and a new tail with its recent tokens and what `pin` writes."""
        jobs, old = self.jobs, self.tails
        is_brief = rows is None and max(shape.capacities) - max(old.shape.capacities) <= PAGE  # a growing window
        blocks = [
            job.row.tail.block
            if shape == old.shape and job.layer.may_overwrite_tails()
            else job.layer.pool.tail(shape.spec, self.tails_stay, is_brief)
            for job in jobs
        ]
        is_direct = len(jobs) == 1 and blocks[0] is not jobs[0].row.tail.block
        words = blocks[0].tensor[None] if is_direct else old.words.new_empty(len(jobs), *shape.spec[0])
        new = Tails(words, shape, starts, old.length)
        new.clear_notes()
        new.take_recent(old)
        pin(new)
        if not is_direct:
            write(blocks, words.unbind())
        for job, row, block in zip(jobs, rows or [job.row for job in jobs], blocks, strict=True):
            job.layer.rows[job.place] = row._replace(tail=Tail(block, shape, starts))
