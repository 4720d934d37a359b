"""What becomes of a row's waiting tokens. It is decided on the host, from their marks."""

from collections.abc import Iterable, Iterator, Sequence
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

import numpy as np

from turboquant_hf.format.layout import PAGE
from turboquant_hf.format.notes import HIDDEN, LOG_SPACING, OPENS_DOCUMENT
from turboquant_hf.policy import refitting
from turboquant_hf.policy.pinning import FIRST_TOKENS
from turboquant_hf.policy.schedule import FIT_QUERIES


class Tally(NamedTuple):
    """What a row remembers of its packed tokens."""

    real: int = 0  # those that are not padding
    fitted_on: int = 0  # it is refitted when it has packed `GROWTH` times as many
    typical_since: int = 0  # from this position on, none is padding or a sink
    sinks: tuple[int, ...] = ()  # the positions that are always pinned

    def cropped(self, length: int, removed: int) -> "Tally":
        """A fit that rested mostly on tokens that are gone is renewed at the next page."""
        real, sinks = max(self.real - removed, 0), tuple(sink for sink in self.sinks if sink < length)
        fitted_on = self.fitted_on if refitting.GROWTH * real > self.fitted_on else 0
        return Tally(real, fitted_on, min(self.typical_since, length), sinks)

    @property
    def until_fit(self) -> int:
        return refitting.GROWTH * self.fitted_on - self.real


class Kind(Enum):
    UNFINISHED = auto()  # a page that a crop has cut, which keeps its mean and basis
    BLANK = auto()  # one hidden token, repeated: only that token is stored
    CODED = auto()


class Situation(NamedTuple):
    """A row that is due. Its waiting tokens begin at `start`."""

    tally: Tally
    start: int
    end: int  # to pack up to
    oldest: int  # the first position that a sliding window still needs
    marks: np.ndarray  # of every waiting token
    has_basis: bool
    stretches: int  # runs of pages with one segment
    pages: int  # held now
    is_adaptive: bool
    misfits: bool  # its basis does not suit the waiting keys
    lacks_queries: bool  # for a good fit, which waits for the log to fill if growth is its only reason
    pins_sinks: bool

    @property
    def first_page(self) -> int:
        """Pages that have left the sliding window already are not worth encoding, but one page is always held."""
        return max(self.start // PAGE, min(self.oldest, self.end - 1) // PAGE)

    def hidden_pages(self) -> Iterator[range]:
        """Runs of whole pages that no query has seen."""
        first = max(self.first_page, -(-self.start // PAGE))
        marks = self.marks[first * PAGE - self.start : self.end - self.start].reshape(-1, PAGE)
        return (pages for is_hidden, pages in runs_of((marks == HIDDEN).all(1).tolist(), first) if is_hidden)


class Plan(NamedTuple):
    pieces: list[tuple[Kind, range]]  # of pages
    refits: bool  # whether those that are CODED get a new segment
    # For each waiting token:
    is_real: np.ndarray
    is_sink: np.ndarray
    is_typical: np.ndarray  # Sinks are outliers, and would spoil means and covariances as padding would.
    tally: Tally


def runs_of(labels: Iterable[object], first: int) -> Iterator[tuple[object, range]]:
    """Each run of equal labels, with its places counted from `first`."""
    for label, same in groupby(labels):
        yield label, range(first, first := first + len(list(same)))


def plan(row: Situation, blank: Sequence[range]) -> Plan:
    """`blank` are the hidden pages that turned out to repeat one token."""
    tally, count = row.tally, row.end - row.start
    is_real = row.marks != HIDDEN
    rank = tally.real + is_real.cumsum()
    is_sink = ((is_real & (rank <= FIRST_TOKENS)) | (row.marks == OPENS_DOCUMENT)) & row.pins_sinks
    is_typical = is_real & ~is_sink

    room = refitting.most_stretches(row.pages) - row.stretches
    # Each may cut a stretch in two.
    blank_pages = {page for pages in blank[: max((room + 1) // 2, 0)] for page in pages}
    kinds = [
        Kind.UNFINISHED if page * PAGE < row.start else Kind.BLANK if page in blank_pages else Kind.CODED
        for page in range(row.first_page, row.end // PAGE)
    ]

    real, seen, fitted_on, refits = int(rank[count - 1]), int(rank[-1]), tally.fitted_on, False
    has_grown = row.is_adaptive and real > refitting.GROWTH * fitted_on + LOG_SPACING * FIT_QUERIES * row.lacks_queries
    # Crops let a row grow again and again.
    has_grown &= row.stretches < refitting.most_stretches(row.pages, has_grown=True)
    if Kind.CODED in kinds and row.misfits and room > 0:
        # Only the tokens from here on speak for such a fit, so it is renewed when they have grown.
        fitted_on, refits = seen - tally.real + tally.real // refitting.GROWTH, True
    elif Kind.CODED in kinds and (not row.has_basis or has_grown):
        fitted_on, refits = seen, True

    unusual = row.start + np.flatnonzero(~is_typical[:count])
    sinks = (*tally.sinks, *(row.start + np.flatnonzero(is_sink[:count])).tolist())
    typical_since = int(unusual[-1]) + 1 if len(unusual) else tally.typical_since
    after = Tally(real, fitted_on, typical_since, tuple(sink for sink in sinks if sink >= row.oldest))
    pieces = [(Kind(kind), pages) for kind, pages in runs_of(kinds, row.first_page)]
    return Plan(pieces, refits, is_real, is_sink, is_typical, after)
