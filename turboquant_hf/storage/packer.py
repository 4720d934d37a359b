"""Packing: survey the rows that are due, let the policy plan for each, and carry the plans out."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from turboquant_hf.format.layout import KEYS, PAGE, VALUES, pages_for
from turboquant_hf.format.moments import Sample
from turboquant_hf.format.notes import SEEN
from turboquant_hf.policy import pinning, planning, queries, refitting, schedule, visibility
from turboquant_hf.policy.planning import Kind, Plan, Situation
from turboquant_hf.policy.queries import Observation
from turboquant_hf.storage import fitting
from turboquant_hf.storage.batches import Batch, Job, batch_size, batches
from turboquant_hf.storage.encoding import Encoding, Piece
from turboquant_hf.storage.history import History, Run, Segment
from turboquant_hf.storage.pool import Block
from turboquant_hf.storage.repinning import Repinning
from turboquant_hf.storage.sequences import Sequences

# Query vectors a head that a prompt adds to a fit.
_PROMPT_QUERIES = 1024
# A survey's last columns.
_MISFITS, _LACKS_QUERIES = -2, -1


class Packer(Batch):
    def __init__(self, jobs: Sequence[Job], seen: Observation | None) -> None:
        super().__init__(jobs := sorted(jobs, key=_coding))
        self.layer, self.length = jobs[0].layer, jobs[0].length  # what the layers agree in is read from the first
        self.prompt_tokens = seen.tokens if seen else 0
        has_room = self.length + self.prompt_tokens <= (self.layer.settings.max_length or 0)  # for a further chunk
        self.tails_stay = self.prompt_tokens <= schedule.STEP_TOKENS or not has_room
        self.seen = seen if seen and seen.queries is not None else None
        self.start, self.end = jobs[0].row.history.end, schedule.packing_end(self.layer.settings.recipe, self.length)
        self.is_marked = bool(seen and seen.marks is not None and seen.marks.shape[1] >= self.length - self.start)
        self.encoding = Encoding(jobs, self.tails)

    def _queries(self, most: int, spread: bool) -> Sample | None:
        """From the log, and from the prompt that is ending."""
        if not self.layer.settings.has_queries:
            return None
        log, before = self.tails.parts.log, self.length - (self.seen.tokens if self.seen else 0)
        if not self.seen:
            return queries.logged(log, before, most) if log.shape[2] else None
        own = self.seen.sample([job.observed for job in self.jobs], most, spread)
        missing = log.shape[2] if spread else min(most - own.valid.shape[1], log.shape[2])
        return queries.joined(queries.logged(log, before, missing), own) if missing > 0 and before else own

    def survey(self) -> Tensor:
        """[jobs, waiting + 2] on the device: the marks, whether a basis misfits, and whether queries are scarce."""
        tails, whole = self.tails, pages_for(self.start) * PAGE
        marks = tails.marks(self.start, self.length)
        if not self.is_marked:
            waiting = (tails.recent(side, self.start, self.length) for side in (KEYS, VALUES))
            marks = visibility.settled(marks, waiting)
        findings = pad(marks, (0, 2))
        if self.layer.geometry.is_adaptive and self.jobs[0].row.history.segment and whole < self.end:
            is_seen = marks[:, whole - self.start : self.end - self.start] == SEEN
            sample = self._queries(_PROMPT_QUERIES, spread=True)
            if sample:
                findings[:, _LACKS_QUERIES] = refitting.are_scarce(sample)
            for own in _slices(map(_coding, self.jobs), len(self.jobs)):
                findings[own, _MISFITS] = self._misfits(own, whole, is_seen, sample)
        return findings

    def _misfits(self, own: slice, start: int, is_seen: Tensor, sample: Sample | None) -> Tensor:
        """For some jobs that are coded alike."""
        geometry = self.jobs[own.start].layer.geometry
        segments = [segment for job in self.jobs[own] if (segment := job.row.history.segment)]

        def judged(side: int, queries: Sample | None) -> Tensor:
            fitted = self.encoding.encoder(side, layout := geometry.layouts[side], segments)
            tokens = Sample(self.tails.recent(side, start, self.end)[own], is_seen[own])
            centre = None if layout.method.is_adaptive else self.encoding.centre(side, segments)
            return refitting.misfits(layout, fitted, tokens, queries, centre)

        misfits = judged(KEYS, sample and sample.rows(own))
        return misfits | judged(VALUES, None) if geometry.is_allotted else misfits

    def _situation(self, job: Job, findings: np.ndarray) -> Situation:
        history, settings = job.row.history, job.layer.settings
        return Situation(
            tally=job.row.tally,
            start=self.start,
            end=self.end,
            oldest=settings.needed_from(job.length),
            marks=findings[:_MISFITS],
            has_basis=bool(history.segment),
            stretches=len(history.stretches),
            pages=history.pages,
            is_adaptive=job.layer.geometry.is_adaptive,
            misfits=bool(findings[_MISFITS]),
            lacks_queries=bool(findings[_LACKS_QUERIES]),
            pins_sinks=bool(settings.recipe.pinned),
        )

    def carry_out(self, findings: np.ndarray) -> None:
        situations = [self._situation(*each) for each in zip(self.jobs, findings, strict=True)]
        blanks = [
            fitting.blank_segments(self.jobs[i], self.tails, i, row.hidden_pages()) for i, row in enumerate(situations)
        ]
        plans = [planning.plan(row, list(blank)) for row, blank in zip(situations, blanks, strict=True)]
        flags = np.array([(plan.is_real, plan.is_sink, plan.is_typical) for plan in plans])
        is_real, is_sink, is_typical = torch.from_numpy(flags).to(self.layer.device, non_blocking=True).unbind(1)

        runs = self.encoding.runs([*self._pieces(plans, blanks, is_real, is_typical)], is_typical)
        histories = (self._history(*each) for each in zip(self.jobs, plans, runs, strict=True))
        rows = [
            job.row._replace(history=new, tally=plan.tally)
            for job, new, plan in zip(self.jobs, histories, plans, strict=True)
        ]
        sinks, sample = [len(plan.tally.sinks) for plan in plans], partial(self._queries, pinning.QUERIES, spread=False)
        pins = Repinning(self.jobs, self.tails, self.end).chosen(sinks, is_real, is_sink, sample)

        old, settings, is_fixed = self.tails.shape, self.layer.settings, bool(self.layer.fixed)
        is_lean, room = self.prompt_tokens > schedule.STEP_TOKENS and not is_fixed, settings.recipe.window + PAGE
        capacity = schedule.capacity(settings.recipe, self.length - self.end, True, True, is_fixed, is_lean)
        log_size = max(settings.log_size(self.layer.geometry, plan.tally, room) for plan in plans)
        if is_lean:  # A further long prompt brings its own queries.
            kept = old.log_size if self.prompt_tokens < schedule.LONG_PROMPT else 0
            log_size = min(log_size, max(schedule.PIN_QUERIES, kept))
        capacities = tuple(capacity if form.packs else x for form, x in zip(old.forms, old.capacities, strict=True))
        starts = tuple(self.end if form.packs else x for form, x in zip(old.forms, self.tails.starts, strict=True))
        shape = old._replace(
            capacities=capacities, pins=pins.exact_count, log_size=log_size, refined=pins.refined_count
        )
        self.rewrite(shape, starts, pins.write, rows)

    def _segments(self, plans: list[Plan], is_real: Tensor, is_typical: Tensor) -> Iterator[Segment[Block] | None]:
        """What each job codes its pages in. Jobs keep their order, since layers pass on bits."""
        sample = self._queries(_PROMPT_QUERIES, spread=True) if any(plan.refits for plan in plans) else None
        pairs = zip(self.jobs, plans, strict=True)
        kinds = (plan.refits and (job.layer.geometry, fitting.first_token(job)) for job, plan in pairs)
        # A fit reads packed tokens too, and makes float32 copies of them.
        words = 2 * refitting.FEWEST_KEYS * sum(form.heads * form.width for form in self.layer.forms)
        for own in _slices(kinds, batch_size(self.jobs[0], words)):
            if plans[own.start].refits:
                shown = is_real[own], is_typical[own], sample and sample.rows(own)
                yield from fitting.Fitting(self.jobs[own], self.tails.rows(own), *shown, self.seen).segments()
            else:
                yield from (job.row.history.segment for job in self.jobs[own])

    def _pieces(self, plans: list[Plan], blanks: list[dict[range, Segment[Block]]], *flags: Tensor) -> Iterator[Piece]:
        for index, (plan, segment) in enumerate(zip(plans, self._segments(plans, *flags), strict=True)):
            history = self.jobs[index].row.history
            for kind, pages in plan.pieces:
                if kind == Kind.UNFINISHED:
                    yield Piece(index, pages, history.runs[-1].segment, history.runs[-1])
                elif kind == Kind.BLANK:
                    yield Piece(index, pages, blanks[index][pages], None)
                else:
                    assert segment
                    yield Piece(index, pages, segment, None)

    def _history(self, job: Job, plan: Plan, runs: list[Run[Block]]) -> History[Block]:
        old, (kind, pages) = job.row.history, plan.pieces[0]
        if not old.runs or pages[0] > self.start // PAGE:
            return History(tuple(runs), pages[0], self.end)
        return History((*(old.runs[:-1] if kind == Kind.UNFINISHED else old.runs), *runs), old.first, self.end)


def _slices(kinds: Iterable[object], most: int) -> Iterator[slice]:
    """Of neighbours of one kind, up to so many."""
    for _, alike in planning.runs_of(kinds, 0):
        yield from (slice(first, min(first + most, alike.stop)) for first in alike[::most])


def _coding(job: Job) -> tuple[tuple[str, bool], ...]:
    return tuple((layout.method.name, layout.sketch) for layout in job.layer.geometry.layouts)


def _likeness(job: Job) -> Hashable:
    """Bits and methods may differ, so that a tuned recipe's layers are packed together too."""
    layer, settings, recipe = job.layer, job.layer.settings, job.layer.settings.recipe
    pins = settings.pins(job.length), settings.refined(layer.geometry, job.length)
    shown = (settings.has_queries, settings.is_blind)
    return layer.geometry.is_adaptive, recipe.window, pins, recipe.seed, shown, bool(job.row.history.segment)


def pack(layers: Sequence[Sequences], seen: Observation | None = None) -> None:
    """Pack every row that is due. The host waits once for each device, unless a row is refitted or has blank pages."""
    rows = ((layer, *each) for layer in layers for each in enumerate(layer.lengths))
    jobs = [Job(*row, index) for index, row in enumerate(rows)]
    waiting: dict[torch.device, list[tuple[Packer, Tensor]]] = defaultdict(list)
    for alike in batches((job for job in jobs if job.length >= job.layer.packing_length(job.row)), _likeness):
        packer = Packer(alike, seen)
        if packer.layer.backend.IS_ASYNCHRONOUS:
            waiting[packer.layer.device].append((packer, packer.survey()))
        else:
            packer.carry_out(packer.survey().numpy())
    for surveyed in waiting.values():
        findings = torch.cat([found.flatten() for _, found in surveyed]).cpu().numpy()
        while surveyed:
            packer, found = surveyed.pop(0)
            packer.carry_out(findings[: found.numel()].reshape(found.shape))
            findings = findings[found.numel() :]
