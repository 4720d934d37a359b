"""One layer's storage: when tokens are packed, which stay exact, and when the basis is refitted.

A call is `append`, attention, then `settle`. Packing waits for `settle` because the queries and the
mask, which the fit and the pins need, arrive only with attention.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from turboquant_hf import attention, fitting, paging
from turboquant_hf.kernels.dispatch import backend_for
from turboquant_hf.layout import PAGE, Layout
from turboquant_hf.pages import Pages, Span, Tokens, pages_for
from turboquant_hf.recipe import Recipe

# Packing begins at four tokens a channel, within these bounds. Any sooner, a basis would cost more
# bytes than packing saves, and rest on too few tokens.
EARLIEST_FIT, LATEST_FIT = 256, 1024
# RoPE turns keys with position, so a fit is renewed each time a row has grown this much.
REFIT_GROWTH = 4
# A sequence's first tokens are attention sinks in most models, and are always pinned.
FIRST_TOKENS = 4
# Without queries to fit to, rounding error lands where they look. These bits make up for it.
BLIND_KEY_BITS = 2
MOST_WIDTH = 512

_FIT_TOKENS = range(1024, 4096)  # keys a fit rests on, from packed history if need be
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
    fitted_on: Tensor | None = None  # [batch]: such tokens, packed or not, at the last fit
    pin_scores: Tensor | None = None  # [batch, heads, pins]
    refit_due: int = 0  # no row needs a refit before this position is packed
    query_scale: float = 1.0  # what attention multiplies logits by
    # Queries [batch, heads, group, tokens, width], with their positions.
    queries: list[tuple[Tensor, range]] = field(default_factory=list)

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
                facts = zip(
                    ("batch size", "head count", "head width", "dtype", "device"),
                    found,
                    expected,
                    strict=True,
                )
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
                    Tokens(x[:, :, :0], x.new_empty(*x.shape[:2], 0, dtype=torch.int32), 0)
                    for x in (keys, values)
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
        extra = BLIND_KEY_BITS if self.blind and not self.queries else 0
        return self.recipe.key_layout(key_width, extra), self.recipe.value_layout(value_width)

    @property
    def first_fit(self) -> float:
        """The length at which packing begins. It is infinite where packing could not save memory."""
        shapes = [side.exact.shape for side in self.sides]
        width = max(shape[3] for shape in shapes)
        if width > MOST_WIDTH or shapes[0][:2] != shapes[1][:2]:
            return torch.inf
        if self.recipe.key_bits == self.recipe.value_bits == "exact":
            return torch.inf
        # A sliding layer may hold two bases for as long as it lives.
        if self.sliding_window and self.sliding_window < max(
            EARLIEST_FIT, 4 * width, self.recipe.window + PAGE
        ):
            return torch.inf
        return min(max(4 * width, EARLIEST_FIT), LATEST_FIT)

    def settle(self, query: Tensor | None = None, visible: Callable[[], Tensor] | None = None) -> None:
        """Pack whatever is due.

        `query` is [batch, heads, group, new tokens, width].
        `visible()` is [batch, length]: false for padding. It is asked for only when packing.
        """
        end, packed = (self.length - self.recipe.window) // PAGE * PAGE, self.packed_end
        if query is not None and self.sliding_window:
            query = query[:, :, :, -self.sliding_window :]
        if end > packed and (packed or self.length >= self.first_fit):
            device = self.sides[0].exact.device
            with bookkeeping(device):
                batch = len(self.sides[0].exact)
                valid = (
                    visible() if visible else torch.ones(batch, self.length, dtype=torch.bool, device=device)
                )
                self._pack(end, query, valid)
        if query is not None:
            self._log(query)

    def wants_queries(self, tokens: int, group: int) -> bool:
        """Whether `settle` would use the queries of the last `tokens` tokens."""
        due = (self.length - self.recipe.window) // PAGE * PAGE > self.packed_end
        return bool(self._sampled(tokens, group)) or (
            due and bool(self.packed_end or self.length >= EARLIEST_FIT)
        )

    def _sampled(self, tokens: int, group: int) -> range:
        """Which of the last `tokens` positions to keep queries of: a vector for every three tokens."""
        start = self.length - tokens
        return range(start + -start % (3 * group), self.length, 3 * group)

    def _log(self, query: Tensor) -> None:
        group, tokens = query.shape[2:4]
        positions = self._sampled(tokens, group)
        if not positions or self.recipe.method != "fitted" or self.first_fit == torch.inf:
            return
        near = self.refit_due - self.length < 3 * _FIT_QUERIES
        most = max((_FIT_QUERIES if near else _PIN_QUERIES) // group, 1)
        positions = positions[-most:]
        sample = query[:, :, :, positions[0] - self.length :: positions.step]
        # A decode step's query can usually be kept as it is, which saves a launch.
        self.queries.append(
            (sample.clone() if sample.nbytes < sample.untyped_storage().nbytes() else sample, positions)
        )
        excess = sum(len(logged) for _, logged in self.queries) - most
        while excess > 0:
            sample, logged = self.queries.pop(0)
            # A copy would be one more launch, so a sample goes only once most of it is stale.
            if 2 * excess < len(logged):
                self.queries.insert(0, (sample, logged))
            excess -= len(logged)

    def _query_sample(
        self, query: Tensor | None, valid: Tensor, most: int, spread: bool
    ) -> tuple[Tensor, Tensor] | None:
        """About `most` query vectors [batch, heads, n, width] and their validity [batch, n].

        They are the latest, or else `spread` over all of this call's.
        """
        samples = list(self.queries)
        if query is not None:
            step = max(query.shape[2] * query.shape[3] // most, 1) if spread else 1
            skip = (query.shape[3] - 1) % step
            samples.append(
                (query[:, :, :, skip::step], range(self.length - query.shape[3] + skip, self.length, step))
            )
        if not samples:
            return None
        group = samples[-1][0].shape[2]
        tokens = max(most // group, 1) * (1 + spread)
        samples = [
            (sample[:, :, :, -tokens:], logged[-tokens:])
            for sample, logged in samples
            if sample.shape[2] == group
        ]
        vectors = torch.cat([sample.float() for sample, _ in samples], 3)[:, :, :, -tokens:]
        positions = [position for _, logged in samples for position in logged][-tokens:]
        return vectors.flatten(2, 3), valid[:, positions].repeat(1, group)

    def _pack(self, end: int, query: Tensor | None, valid: Tensor) -> None:
        start = self.packed_end
        layouts = [side.pages and side.pages.layout for side in self.sides] if start else self.first_layouts()
        if self.valid_packed is None:
            self.valid_packed = self.fitted_on = valid.new_zeros(len(valid), dtype=torch.int64)
        rank = self.valid_packed[:, None] + valid[:, start:].cumsum(1)
        is_first = torch.nn.functional.pad((rank <= FIRST_TOKENS) & valid[:, start:], (start, 0))
        # Sinks are outliers, and would spoil means and covariances as padding would.
        typical = valid & ~is_first if self.recipe.pinned else valid
        boundary = pages_for(start) * PAGE
        refit = boundary < end and self._refit_now(end, rank[:, end - start - 1], rank[:, -1])
        pins, chosen = self._choose_pins(start, end, query, valid, is_first)
        self.valid_packed = rank[:, end - start - 1].clone()

        sides = []
        for side, layout in zip(self.sides, layouts, strict=True):
            if layout is None:
                sides.append(side)
                continue
            pages = side.pages or paging.no_pages(layout, side.exact, 0, self.reserve)
            slab_pages = 1 if self.sliding_window else end
            if refit:
                if start < boundary:
                    pages = paging.encode(
                        pages, side.window(start, boundary), typical[:, start:boundary], slab_pages
                    )
                is_keys = side is self.sides[0]
                queries = self._query_sample(query, valid, 4 * _FIT_QUERIES, spread=True) if is_keys else None
                pages = self._open_segment(side, pages, typical, queries)
            pages = paging.encode(pages, side.window(pages.end, end), typical[:, pages.end : end], slab_pages)
            candidates = side.exact[:, :, : side.slot(end)]
            pinned = candidates.gather(2, chosen[..., None].expand(-1, -1, -1, layout.width))
            exact = side.exact.new_empty(
                *pins.shape[:2], pins.shape[2] + self.recipe.window + PAGE, layout.width
            )
            sides.append(Tokens(exact, pins, end, pages))
            exact[:, :, : pins.shape[2]] = pinned
            sides[-1].window(end, self.length).copy_(side.window(end, self.length))
        self.sides = tuple(sides)

    def _refit_now(self, end: int, packed: Tensor, seen: Tensor) -> bool:
        """Whether to open a segment, given each row's valid tokens up to `end` and in all."""
        assert self.fitted_on is not None
        if self.packed_end and (end <= self.refit_due or self.recipe.method != "fitted"):
            return False
        refit = not self.packed_end or bool((packed > REFIT_GROWTH * self.fitted_on).any())
        if refit:
            self.fitted_on = seen.clone()
        self.refit_due = end + int((REFIT_GROWTH * self.fitted_on - packed).min())
        return refit

    def _open_segment(
        self, side: Tokens, pages: Pages, typical: Tensor, queries: tuple[Tensor, Tensor] | None
    ) -> Pages:
        layout, seed = pages.layout, self.recipe.seed
        vectors, valid = side.window(pages.end, self.length), typical[:, pages.end :]
        if layout.method == "fitted":
            query_moment = fitting.second_moment(*queries) if queries else None
            basis = fitting.fitted_basis(layout, self._covariance(side, typical, layout), query_moment, seed)
            return paging.open_segment(pages, basis, None)
        # The published methods subtract nothing.
        recent = slice(-_FIT_TOKENS.stop, None)
        vectors, valid = vectors[:, :, recent], valid[:, recent]
        mean = paging.mean(vectors, valid & (layout.method == "centred"), layout)[:, :, None]
        if pages.starts:
            return paging.open_segment(pages, None, mean)
        if layout.method == "published" and len(layout.index_groups) > 1:
            moment = fitting.second_moment(vectors, valid)
            return paging.open_segment(pages, fitting.outlier_basis(layout, moment, seed), mean)
        return paging.open_segment(pages, fitting.shared_basis(layout, seed, vectors.device), mean)

    def _covariance(self, side: Tokens, typical: Tensor, layout: Layout) -> Tensor:
        """Of recent keys around their pages' means. Packed history spares keeping running sums."""
        start = max(
            min(side.start, self.length - _FIT_TOKENS.start), self.visible_from(self.length), self.oldest
        )
        start = start // PAGE * PAGE
        count = max((self.length - start) // PAGE, 1)
        stride = -(-count * PAGE // _FIT_TOKENS.stop)
        vectors = attention.dequantize(side, Span(start, self.length))[:, :, : count * PAGE]
        vectors = vectors.unflatten(2, (count, -1))[:, :, ::stride]
        valid = typical[:, start : start + count * PAGE].unflatten(1, (count, -1))[:, ::stride]
        vectors = vectors.float()
        centred = vectors - paging.mean(vectors, valid, layout)[..., None, : layout.width].float()
        return fitting.second_moment(centred.flatten(2, 3), valid.flatten(1))

    def _choose_pins(
        self, start: int, end: int, query: Tensor | None, valid: Tensor, is_first: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Among the pins and the tokens about to be packed, those that recent queries attend to most.

        Returns their positions, and their indices among those candidates.
        """
        keys = self.sides[0]
        held = next(side for side in self.sides if side.pages or not self.packed_end).pins
        batch, heads, count = held.shape
        fresh = torch.arange(start, end, dtype=torch.int32, device=held.device).expand(batch, heads, -1)
        positions = torch.cat([held, fresh], 2)
        index = positions.clamp_min(0).long()
        usable = (positions >= 0) & valid[:, None].expand(-1, heads, -1).gather(2, index)
        scores = torch.zeros_like(positions, dtype=torch.float32)
        if self.recipe.pinned and (
            sample := self._query_sample(query, valid, 3 * _PIN_QUERIES, spread=False)
        ):
            vectors = keys.exact[:, :, : keys.slot(end)]
            if not keys.pages and start:  # exact keys sit at their positions
                vectors = vectors.gather(
                    2, (index - keys.start).clamp_min(0)[..., None].expand(-1, -1, -1, vectors.shape[3])
                )
            bias, shares = scores.masked_fill(~usable, -1e30), sample[1][:, None] / sample[1].shape[1]
            for head in range(heads):  # one at a time, since a long prompt has many candidates
                logits = bias[:, head, None].baddbmm(
                    sample[0][:, head], vectors[:, head].float().mT, alpha=self.query_scale
                )
                scores[:, head, None] = (shares @ logits.softmax(-1)).nan_to_num()
        if self.pin_scores is not None:
            scores[..., :count] = (scores[..., :count] + self.pin_scores) / 2
        scores[..., count:].masked_fill_(is_first[:, None, start:end], torch.inf)
        scores, chosen = scores.masked_fill(~usable, -torch.inf).topk(self.recipe.pinned)
        self.pin_scores = scores.clamp_min(0)
        return positions.gather(2, chosen).masked_fill(scores < 0, -1), chosen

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
        kept = (
            (sample, range(logged.start, min(logged.stop, length), logged.step))
            for sample, logged in self.queries
        )
        self.queries = [(sample[:, :, :, : len(logged)], logged) for sample, logged in kept if logged]
        with bookkeeping(self.sides[0].exact.device):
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

    def map_tensors(self, change: Callable[[Tensor, int | None], Tensor]) -> None:
        """As `paging.map_tensors`, for everything held."""
        if not self.sides:
            return
        with bookkeeping(self.sides[0].exact.device):
            self.sides = tuple(paging.map_tensors(side, change) for side in self.sides)
            self.queries = [(change(sample, 0), logged) for sample, logged in self.queries]
            self.valid_packed, self.fitted_on, self.pin_scores = (
                None if x is None else change(x, 0)
                for x in (self.valid_packed, self.fitted_on, self.pin_scores)
            )

    def select(self, rows: Tensor) -> None:
        """Keep, repeat or reorder rows of the batch."""
        self.map_tensors(lambda x, axis: x if axis is None else x.index_select(axis, rows.to(x.device)))

    def tensors(self) -> Iterator[Tensor]:
        for side in self.sides:
            yield from paging.tensors(side)
        yield from (sample for sample, _ in self.queries)
        yield from (x for x in (self.valid_packed, self.fitted_on, self.pin_scores) if x is not None)
