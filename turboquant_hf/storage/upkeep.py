"""What happens between steps: packing, eviction and making room, for all the layers that are due at once."""

import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence

import torch
from torch import Tensor

from turboquant_hf.format.layout import PAGE
from turboquant_hf.format.notes import LOG_SPACING
from turboquant_hf.policy import schedule
from turboquant_hf.policy.queries import Observation
from turboquant_hf.storage.batches import Batch, Job, batches
from turboquant_hf.storage.packer import pack
from turboquant_hf.storage.pool import bookkeeping
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.tails import Tails, TailShape

# Of a prompt's tokens and queries, in layers that wait to be packed together. A GPU gains most from fewer launches.
_WAITING_BYTES = {False: 2**24, True: 2**27}


def _wanted(job: Job, tokens: int) -> tuple[TailShape, tuple[int, ...]]:
    """The shape and starts that a tail should have before so many more tokens."""
    layer, row = job.layer, job.row
    shape, capacities, starts = row.tail.shape, [*row.tail.shape.capacities], [*row.tail.starts]
    needed_from = layer.settings.needed_from(job.length)
    reserve = layer.pool.reserve
    is_out_of_reach = reserve and row.tail.block.slab is not reserve and not layer.backend.FOLLOWS_ADDRESSES
    recipe, is_packed = layer.settings.recipe, bool(row.history.runs)
    is_lean = tokens > schedule.STEP_TOKENS and is_packed and not layer.fixed
    for side, form in enumerate(shape.forms):
        start = starts[side] if form.packs else max(starts[side], needed_from)
        held = job.length + tokens - start
        capacity = schedule.capacity(recipe, held, form.packs, is_packed, bool(layer.fixed), is_lean)
        spare = schedule.slack(min(capacity, layer.settings.sliding_window), bool(layer.fixed))
        is_short = job.length + tokens > starts[side] + capacities[side]
        is_wasteful = start - starts[side] > spare or capacities[side] > capacity + spare + schedule.STEP_TOKENS
        if is_short or is_wasteful or is_out_of_reach:
            capacities[side], starts[side] = capacity, start
    if (tuple(capacities), tuple(starts)) == (shape.capacities, row.tail.starts):
        return shape, row.tail.starts
    resized = shape._replace(capacities=tuple(capacities))
    room = max(resized.marks, (recipe.window + PAGE) * is_lean)
    log_size = layer.settings.log_size(layer.geometry, row.tally, room, is_packed)
    if is_lean:
        log_size = min(log_size, shape.log_size + tokens // LOG_SPACING + 1)
    return resized._replace(log_size=log_size), tuple(starts)


def _tidy(layers: Sequence[Sequences], tokens: int | Sequence[int]) -> None:
    resizing: dict[Job, tuple[TailShape, tuple[int, ...]]] = {}
    for layer in layers:
        for index, (row, length) in enumerate(zip(layer.rows, layer.lengths, strict=True)):
            layer.rows[index] = row._replace(history=row.history.since(layer.settings.needed_from(length)))
            job = Job(layer, index, length)
            if (wanted := _wanted(job, tokens if isinstance(tokens, int) else tokens[index])) != row.tail[1:]:
                resizing[job] = wanted
    for jobs in batches(resizing, resizing.__getitem__, lambda job: resizing[job][0].spec[0][0]):
        batch = Batch(jobs)
        batch.rewrite(*resizing[jobs[0]], lambda new, old=batch.tails: new.take_pins(old))  # type: ignore[misc]


def upkeep(layers: Sequence[Sequences], tokens: int | Sequence[int] = 0) -> None:
    """Get layers ready for so many more tokens: in every row, or in each.

    A row changes only once all that it needs is allocated, so running out of memory leaves each one whole.
    """
    try:
        with bookkeeping(layers[0].device):
            pack(layers)
            _tidy(layers, tokens)
    finally:
        Sequences.all_changed(layers)


def _mark(layer: Sequences, marks: Tensor) -> None:
    for row, own in zip(layer.rows, marks.expand(len(layer.rows), -1).split(1), strict=True):
        count = min(own.shape[1], layer.length - row.history.end)
        Tails.of([row.tail], layer.length).marks(layer.length - count, layer.length).clamp_(min=own[:, -count:])


def _log(layers: Sequence[Sequences], seen: Observation) -> None:
    """What kernels do for a step."""
    if seen.queries is None:
        return
    tails = [row.tail for layer in layers for row in layer.rows]
    ordinals, vectors = seen.logged(layers[0].length, max(tail.shape.log_size for tail in tails))
    for tail, own in zip(tails, vectors.split(1), strict=True):
        if size := tail.shape.log_size:
            tail.parts.log.index_copy_(2, ordinals[-size:] % size, own[:, :, -size:])


def _pack_prompt(layers: Sequence[Sequences], observations: Sequence[Observation]) -> Observation | None:
    """Returns them joined, or None if memory ran out. Raising would leave these layers ahead of those after them."""
    due = [layer for layer in layers if layer.needs_upkeep(0) or layer.fixed]
    try:
        pack(layers, seen := Observation.joined(observations, len(layers[0].rows)))
        _tidy(due, 0)
        return seen
    except (MemoryError, torch.OutOfMemoryError):
        return None
    finally:
        Sequences.all_changed(due)


def _finish_alike(prompts: Mapping[Sequences, Observation]) -> None:
    for layer, seen in prompts.items():
        if layer.geometry.layouts and seen.marks is not None:
            _mark(layer, seen.marks)
        if layer.settings.max_length and not layer.fixed:
            layer.adopt_fixed(layer.fix(len(layer.rows), layer.pool))
    if joined := _pack_prompt([*prompts], [*prompts.values()]):
        return _log([*prompts], joined)
    for layer, seen in prompts.items():
        if len(prompts) == 1 or not _pack_prompt([layer], [seen]):
            warnings.warn("ran out of memory while packing, so a layer stays exact until its next call", stacklevel=1)
        _log([layer], seen)


def finish(prompts: Mapping[Sequences, Observation]) -> None:
    """End a lockstep prompt in some layers. They are packed now, while its queries are at hand."""
    alike: dict[Hashable, dict[Sequences, Observation]] = defaultdict(dict)
    for layer, seen in prompts.items():
        alike[layer.device, layer.length, len(layer.rows), layer.forms, seen.likeness][layer] = seen
    for group in alike.values():
        with bookkeeping(next(iter(group)).device):
            _finish_alike(group)


def most_at_once(layer: Sequences, seen: Observation) -> int:
    """The layers like this one that may stay dense, with their queries, so as to be packed together."""
    dense = sum(row.tail.block.nbytes for row in layer.rows) + (0 if seen.queries is None else seen.queries.nbytes)
    return _WAITING_BYTES[layer.backend.IS_ASYNCHRONOUS] // max(dense, 1)


def take_prompt(layer: Sequences, keys: Tensor, values: Tensor) -> None:
    """A whole call that shows no queries."""
    upkeep([layer], keys.shape[2])
    layer.append(keys, values)
    finish({layer: Observation(keys.shape[2])})


def filled(settings: Settings, keys: Tensor, values: Tensor) -> Sequences:
    layer = Sequences.like(settings, keys, values)
    take_prompt(layer, keys, values)
    return layer
