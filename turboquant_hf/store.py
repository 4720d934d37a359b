"""One layer's storage: when tokens are packed, which stay exact, and when the basis is refitted.

A call is `append`, attention, then `settle`. Packing waits for `settle` because the queries and the
mask, which the fit and the pins need, arrive only with attention.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from turboquant_hf import paging, pinning, refitting
from turboquant_hf.fitting import encoder_for
from turboquant_hf.kernels.dispatch import backend_for
from turboquant_hf.layout import MOST_HEAD_WIDTH, PAGE, Layout
from turboquant_hf.pages import Encoder, Pages, Span, Tokens, pages_for
from turboquant_hf.queries import SPACING, QueryLog, Sample, logged_positions
from turboquant_hf.recipe import Recipe
from turboquant_hf.segments import open_segment
from turboquant_hf.visibility import HIDDEN, OPENS_DOCUMENT, Sight, Visibility

# Packing begins at four tokens a channel, within these bounds. Any sooner, a basis would cost more
# bytes than packing saves, and rest on too few tokens.
EARLIEST_FIT, LATEST_FIT = 256, 1024
# Without queries to fit to, rounding error lands where they look. These bits make up for it.
BLIND_KEY_BITS = 2

_FIT_QUERIES = 256  # query vectors a head kept for a fit that is near
_PIN_QUERIES = 32  # and kept otherwise, to choose pins by


@contextmanager
def bookkeeping(device: torch.device) -> Iterator[None]:
    """Tensors made here are ordinary and in the dtypes asked for, whatever mode the caller is in."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@dataclass
class Store:
    recipe: Recipe
    sliding_window: int | None = None
    reserve: int = 0  # tokens to preallocate pages for
    latent: bool = False  # the "keys" are latents, and the "values" RoPE keys
    blind: bool = False  # attention has run without showing its queries

    length: int = 0
    sides: tuple[Tokens, ...] = ()  # keys and values, once there are any
    valid_packed: Tensor | None = None  # [batch]: packed tokens that are not padding
    fitted_on: Tensor | None = None  # [batch]: a row is refitted when it has packed `GROWTH` times as many
    pin_scores: Tensor | None = None  # [batch, heads, pins]
    refit_due: int = 0  # no row outgrows its fit before this position is packed
    queries: QueryLog = field(default_factory=QueryLog)
    visibility: Visibility = field(default_factory=Visibility)

    @property
    def packed_end(self) -> int:
        return max((side.pages.end for side in self.sides if side.pages), default=0)

    @property
    def oldest(self) -> int:
        """The first position that is still held."""
        return max(side.pages.first * PAGE if side.pages else side.start for side in self.sides)

    def visible_from(self, length: int) -> int:
        """The first position that the token after `length` others may see."""
        return max(length - self.sliding_window + 1, 0) if self.sliding_window else 0

    def check(self, keys: Tensor, values: Tensor) -> None:
        for name, new, side in zip(("keys", "values"), (keys, values), self.sides, strict=False):
            held = side.exact
            found = (new.shape[0], new.shape[1], new.shape[3], new.dtype, new.device)
            expected = (held.shape[0], held.shape[1], held.shape[3], held.dtype, held.device)
            if found != expected:
                facts = zip(("batch size", "head count", "head width", "dtype", "device"), found, expected, strict=True)
                fact, now, before = next(entry for entry in facts if entry[1] != entry[2])
                raise ValueError(
                    f"the cache holds {name} of {fact} {before}, and was given {now}; "
                    "use a new cache, or reset() this one"
                )
        if keys.shape[2] != values.shape[2]:
            raise ValueError(f"got keys for {keys.shape[2]} tokens and values for {values.shape[2]}")

    def append(self, keys: Tensor, values: Tensor) -> None:
        """Add tokens [batch, heads, tokens, width], exactly."""
        self.check(keys, values)
        length = self.length + keys.shape[2]
        if not self.sides or any(side.slot(length) > side.exact.shape[2] for side in self.sides):
            with bookkeeping(keys.device):
                sides = self.sides or [
                    Tokens(x[:, :, :0], x.new_empty(*x.shape[:2], 0, dtype=torch.int32), 0) for x in (keys, values)
                ]
                self.sides = tuple(self._with_room(side, side.start, length) for side in sides)
        backend_for(keys.device).append(*self.sides, keys.detach(), values.detach(), self.length)
        self.length = length

    def _with_room(self, side: Tokens, start: int, length: int) -> Tokens:
        needed = length - start
        capacity = max(needed, self.recipe.window + PAGE) if side.pages else needed + max(needed // 16, 8)
        return paging.rewindow(side, start, self.length, capacity)

    def first_layouts(self) -> tuple[Layout | None, ...]:
        """The layouts that packing would begin with now. None stands for a side that stays exact."""
        key_width, value_width = (side.exact.shape[3] for side in self.sides)
        if self.latent and self.recipe.value_bits != "exact":
            return self.recipe.key_layout(key_width), self.recipe.key_layout(value_width, BLIND_KEY_BITS)
        extra = BLIND_KEY_BITS if self.blind and not self.queries.entries else 0
        return self.recipe.key_layout(key_width, extra), self.recipe.value_layout(value_width)

    @property
    def first_fit(self) -> float:
        """The length at which packing begins. It is infinite where packing could not save memory."""
        shapes = [side.exact.shape for side in self.sides]
        width = max(shape[3] for shape in shapes)
        if width > MOST_HEAD_WIDTH or shapes[0][:2] != shapes[1][:2]:
            return torch.inf
        if self.recipe.key_bits == self.recipe.value_bits == "exact":
            return torch.inf
        # A sliding layer may hold two bases for as long as it lives.
        if self.sliding_window and self.sliding_window < max(EARLIEST_FIT, 4 * width, self.recipe.window + PAGE):
            return torch.inf
        return min(max(4 * width, EARLIEST_FIT), LATEST_FIT)

    def _packing_due(self) -> int:
        """The position to pack up to now, or 0."""
        end, packed = (self.length - self.recipe.window) // PAGE * PAGE, self.packed_end
        return end if end > packed and (packed or self.length >= self.first_fit) else 0

    def wants_queries(self, tokens: int, group: int) -> bool:
        """Whether `settle` would use the queries of the last `tokens` tokens."""
        return bool(logged_positions(self.length - tokens, self.length, group) or self._packing_due())

    def note(self, sight: Sight, tokens: int) -> None:
        """Remember what the queries of the last `tokens` tokens saw."""
        exact, waiting = self.sides[0].exact, self.length - self.packed_end
        with bookkeeping(exact.device):
            marks = sight.marks(tokens).expand(len(exact), -1)
            self.visibility.note(torch.nn.functional.pad(marks, (waiting - marks.shape[1], 0)))

    def settle(self, query: Tensor | None = None, visible: Callable[[], Tensor] | None = None) -> None:
        """Pack whatever is due.

        `query` is [batch, heads, group, new tokens, width]. `visible()` is [batch, length], the
        tokens that it saw, and is asked for only when packing.
        """
        if query is not None and self.sliding_window:
            query = query[:, :, :, -self.sliding_window :]
        if end := self._packing_due():
            with bookkeeping(self.sides[0].exact.device):
                self._pack(end, query, visible() if visible else self._presumed_valid())
        if query is not None and self.recipe.method == "fitted" and self.first_fit < torch.inf:
            fit_is_near = self.refit_due - self.length < SPACING * _FIT_QUERIES
            self.queries.record(query, self.length, _FIT_QUERIES if fit_is_near else _PIN_QUERIES)

    def _presumed_valid(self) -> Tensor:
        """Without a mask, every token. Where the mask is hidden, all but those that repeat a neighbour.

        `generate()` gives a row's pads one token and one position, so they all get the same key and
        value, which neighbours in a text do not.
        """
        valid = self.sides[0].exact.new_ones(len(self.sides[0].exact), self.length, dtype=torch.bool)
        if self.blind:
            start = max(side.start for side in self.sides)
            repeats = valid[:, start + 1 :].clone()
            for side in self.sides:
                vectors = side.window(start, self.length)[:, 0].float()
                repeats &= vectors.diff(dim=1).norm(dim=-1) <= 0.01 * vectors[:, 1:].norm(dim=-1)
            valid[:, start:-1] &= ~repeats
            valid[:, start + 1 :] &= ~repeats
        return valid

    def _pack(self, end: int, query: Tensor | None, visible: Tensor) -> None:
        start, held = self.packed_end, [side.pages.layout if side.pages else None for side in self.sides]
        layouts = held if start else self.first_layouts()
        marks = self.visibility.recall(visible, start)
        valid = marks != HIDDEN
        if self.valid_packed is None:
            self.valid_packed = self.fitted_on = valid.new_zeros(len(valid), dtype=torch.int64)
        rank = self.valid_packed[:, None] + valid[:, start:].cumsum(1)
        is_first = torch.nn.functional.pad((rank <= pinning.FIRST_TOKENS) & valid[:, start:], (start, 0))
        is_first |= marks == OPENS_DOCUMENT
        # Sinks are outliers, and would spoil means and covariances as padding would.
        typical = valid & ~is_first if self.recipe.pinned else valid
        span = Span(max(self.visible_from(self.length), self.oldest), self.length)
        pins = self._choose_pins(end, query, valid, is_first, span)
        queries = self.queries.sample(query, valid, 4 * _FIT_QUERIES, spread=True)
        # After a crop, the page that it cut is finished under its old basis.
        boundary = pages_for(start) * PAGE
        encoders = [encoder_for(side.pages, -1) if side.pages else None for side in self.sides]
        stale = self._stale_rows(Span(boundary, end), rank, typical, queries, encoders[0]) if boundary < end else None

        def encode(side: Tokens, pages: Pages, stop: int, encoder: Encoder | None) -> Pages:
            slab_pages = 1 if self.sliding_window else stop  # so that eviction copies nothing
            return paging.encode(pages, side.window(pages.end, stop), typical[:, pages.end : stop], slab_pages, encoder)

        def packed(side: Tokens, layout: Layout, queries: Sample | None, encoder: Encoder | None) -> Tokens:
            pages = side.pages or paging.no_pages(layout, side.exact, self.reserve)
            if stale is not None:
                pages = encode(side, pages, boundary, encoder) if start < boundary else pages
                pages, encoder = open_segment(side, pages, stale, span, typical, queries, self.recipe.seed), None
            batch, heads, count = pins.positions.shape
            exact = side.exact.new_empty(batch, heads, count + self.recipe.window + PAGE, layout.width)
            exact[:, :, :count] = pinning.gather(side.exact, pins.sources)
            new = Tokens(exact, pins.positions, end, encode(side, pages, end, encoder))
            new.window(end, self.length).copy_(side.window(end, self.length))
            return new

        parts = zip(self.sides, layouts, (queries, None), encoders, strict=True)
        self.sides = tuple(
            packed(side, layout, sample, into) if layout else side for side, layout, sample, into in parts
        )
        self.pin_scores, self.valid_packed = pins.scores, rank[:, end - start - 1].clone()
        self.visibility.keep(start, range(end, self.length))

    def _choose_pins(self, end: int, query: Tensor | None, valid: Tensor, is_first: Tensor, span: Span) -> pinning.Pins:
        keys, values = self.sides
        candidates = pinning.Candidates((keys if keys.pages else values).pins, self.packed_end, end, valid, span.offset)
        if self.recipe.pinned and (sample := self.queries.sample(query, valid, 3 * _PIN_QUERIES, spread=False)):
            scores = candidates.attention(keys, sample, self.queries.scale)
        else:
            scores = candidates.quietness(values)
        return candidates.choose(scores, self.pin_scores, is_first, self.recipe.pinned)

    def _stale_rows(
        self, fresh: Span, rank: Tensor, typical: Tensor, queries: Sample | None, encoder: Encoder | None
    ) -> Tensor | None:
        """The rows to refit before the `fresh` pages, if any. `rank` counts valid tokens, at each unpacked one."""
        assert self.fitted_on is not None and self.valid_packed is not None
        start, keys = self.packed_end, self.sides[0]
        if start and self.recipe.method != "fitted":
            return None
        packed, seen = rank[:, fresh.length - start - 1], rank[:, -1]
        stale = (packed > refitting.GROWTH * self.fitted_on) | (not start)
        self.fitted_on = seen.where(stale, self.fitted_on)
        if keys.pages and encoder:
            vectors, valid = keys.window(*fresh), typical[:, slice(*fresh)]
            misfit = refitting.misfit_rows(keys.pages, encoder, vectors, valid, queries, self.queries.scale)
            # Only the tokens from here on speak for such a fit, so it is renewed when they have grown.
            self.fitted_on = (seen - self.valid_packed + self.valid_packed // refitting.GROWTH).where(
                misfit, self.fitted_on
            )
            stale |= misfit
        self.refit_due = fresh.length + int((refitting.GROWTH * self.fitted_on - packed).min())
        return stale.nonzero()[:, 0] if stale.any() else None

    def evict(self) -> None:
        """Free what has left the sliding window."""
        if not (needed := self.visible_from(self.length)):
            return
        sides = list(self.sides)
        for i, side in enumerate(sides):
            if pages := side.pages:
                if (first := min(needed, pages.end - 1) // PAGE) > pages.first:
                    with bookkeeping(side.exact.device):
                        sides[i] = replace(side, pages=paging.keep(pages, first, pages.end, False))
            elif needed - side.start >= max(self.sliding_window or 0, 128) // 16:
                with bookkeeping(side.exact.device):
                    sides[i] = self._with_room(side, needed, self.length)
        self.sides = tuple(sides)

    def check_crop(self, length: int) -> None:
        if length and self.visible_from(length) < self.oldest:
            raise ValueError(
                f"cannot crop to {length} tokens: the sliding window has dropped those before {self.oldest}; "
                "call activate_past_recording() before feeding tokens that may be taken back"
            )

    def crop(self, length: int) -> None:
        """Forget the tokens from position `length` on, which must leave at least one."""
        self.check_crop(length)
        removed, self.length = self.packed_end - length, length
        self.queries.crop(length)
        with bookkeeping(self.sides[0].exact.device):
            self.visibility.keep(self.packed_end, range(self.packed_end, length))
            sides = []
            for side in self.sides:
                if side.pages and removed > 0:
                    pages = paging.keep(side.pages, side.pages.first, length, bool(self.reserve))
                    side = Tokens(side.exact, side.pins.masked_fill(side.pins >= length, -1), length, pages)
                elif not side.pages and side.exact.shape[2] > (length - side.start) * 9 // 8 + 16:
                    side = self._with_room(side, side.start, length)
                sides.append(side)
            self.sides = tuple(sides)
            if removed > 0:
                assert self.valid_packed is not None and self.fitted_on is not None
                self.valid_packed = (self.valid_packed - removed).clamp_min(0)
                # A fit that rested mostly on tokens that are gone is renewed at the next page.
                self.fitted_on, self.refit_due = self.fitted_on * (4 * self.valid_packed > self.fitted_on), 0

    @property
    def _tallies(self) -> tuple[Tensor | None, ...]:
        return self.valid_packed, self.fitted_on, self.pin_scores, self.visibility.marks

    def map_tensors(self, change: Callable[[Tensor, int | None], Tensor]) -> None:
        """As `paging.map_tensors`, for everything held."""
        if not self.sides:
            return
        with bookkeeping(self.sides[0].exact.device):
            self.sides = tuple(paging.map_tensors(side, change) for side in self.sides)
            self.queries.entries = [(change(kept, 0), logged) for kept, logged in self.queries.entries]
            self.valid_packed, self.fitted_on, self.pin_scores, self.visibility.marks = (
                None if x is None else change(x, 0) for x in self._tallies
            )

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder rows of the batch."""
        fewer = len(rows) < len(self.sides[0].exact)
        self.map_tensors(lambda x, axis: x if axis is None else x.index_select(axis, rows.to(x.device)))
        if fewer:  # Finding unused bases syncs with the host, which beam search should not pay for.
            with bookkeeping(rows.device):
                self.sides = tuple(
                    replace(x, pages=x.pages and paging.without_unused_bases(x.pages)) for x in self.sides
                )

    def tensors(self) -> Iterator[Tensor]:
        for side in self.sides:
            yield from paging.tensors(side)
        yield from (sample for sample, _ in self.queries.entries)
        yield from (x for x in self._tallies if x is not None)
