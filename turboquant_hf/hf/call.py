"""One call, from `update()` to the attention that follows it."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from turboquant_hf.format.layout import KEYS, VALUES
from turboquant_hf.format.notes import SEEN
from turboquant_hf.hf import waiting
from turboquant_hf.hf.lazy import Manner
from turboquant_hf.kernels.tables import Queries, Tables
from turboquant_hf.policy.queries import Observation
from turboquant_hf.policy.schedule import STEP_TOKENS
from turboquant_hf.policy.visibility import Sight
from turboquant_hf.storage import attention
from turboquant_hf.storage.sequences import Sequences

if TYPE_CHECKING:
    from turboquant_hf.hf.layer import PackedLayer

_WIDEST_FLASH_HEAD = 256


class _NoGradient(torch.autograd.Function):
    """Lets a forward pass run outside `no_grad`, and stops a backward pass that would be wrong."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor | None) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError(
            "gradients cannot flow through the packed or cached tokens of a TurboQuantCache; "
            "train without a cache, or with DynamicCache"
        )


def query_group(query: Tensor, heads: int, tokens: int) -> int:
    """Query heads for each KV head, even if folded into the query axis; 0 if these are not the tokens' queries."""
    group, rest = divmod(query.shape[1] * query.shape[2], heads * max(tokens, 1))
    return 0 if rest or not tokens else group


def eager_scale(query: Tensor) -> float:
    """The model scales its logits out of sight. Nearly all use this factor, and it only weighs pins and fits."""
    return query.shape[3] ** -0.5


class Call:
    """A `lazy.Source`. It keeps the tables that it began with, so layers that share these tokens may use it later.

    Kernels note what a step's queries saw. Any other call ends in an `Observation`, from which its layer is packed.
    """

    is_first = is_observed = is_served = False
    own: tuple[Tensor, ...] = ()  # a first call's keys and values
    tracked: tuple[Tensor, ...] = ()  # the same, of any call, if they need gradients
    query: Tensor | None = None  # for the observation
    ticket: Observation | None = None
    peers: Sequence[Any] = ()  # the cache's layers, if they may be packed together

    def __init__(self, layer: "PackedLayer", sequences: Sequences, tokens: int, tables: Tables | None) -> None:
        self.layer, self.sequences, self.backend, self._tables = layer, sequences, sequences.backend, tables
        self.length, self.revision, self.tokens = sequences.length, sequences.revision, tokens
        self.origin = sequences.settings.visible_from(self.length - tokens)
        self.size = self.length - self.origin
        self.is_padded = layer.is_compileable  # the model is shown `max_cache_len` columns

    @property
    def skipped(self) -> int:
        return self.origin if self.is_padded else 0

    @property
    def takes_all(self) -> bool:
        """Whether kernels are given all those columns, so that their launches can be replayed."""
        return self.is_padded and self._tables is not None and self._tables.is_fixed

    @property
    def presumes_mask(self) -> bool:
        return self.is_padded and self.layer.model.attention is None

    @property
    def fuses(self) -> bool:
        return not self.is_first

    @property
    def is_current(self) -> bool:
        return self.sequences.length == self.length and self.sequences.revision == self.revision

    @property
    def is_open(self) -> bool:
        return self.ticket is not None and self.layer.open_call is self.ticket

    def filled(self, size: int) -> bool:
        return size >= self.skipped + self.size

    @property
    def tables(self) -> Tables:
        tables = self._tables
        assert tables
        if self.is_current:
            return tables
        if tables.is_fixed:
            raise RuntimeError(
                "what update() of a preallocated cache returns is valid until that layer next changes; keep a clone()"
            )
        return tables.with_lengths(torch.full_like(tables.lengths, self.length))

    def follow(self) -> None:
        """Attend through the layer as it is now, so as not to keep a prompt dense."""
        self.own, self.is_first, self._tables = (), False, self.sequences.tables

    def tensors(self) -> list[Tensor]:
        return [*self.own, *(self._tables.memory if self._tables else ())]

    def _span(self, shown: int) -> tuple[int, int]:
        return (0, shown) if self.takes_all else (self.origin, self.size)

    def _narrow(self, x: Tensor) -> Tensor:
        return x.narrow(-1, self.skipped, self.size) if self.is_padded and not self.takes_all else x

    def _widen(self, x: Tensor, axis: int, size: int) -> Tensor:
        if x.shape[axis] == size:
            return x
        return pad(x, (0, 0) * (3 - axis) + (self.skipped, size - self.skipped - x.shape[axis]))

    def _run(self, operation: Callable[..., tuple[Tensor, str]], *inputs: Tensor | None) -> Tensor:
        """An operation on the cache, which runs outside autograd and autocast."""
        if torch.is_autocast_enabled(self.sequences.device_type):
            dtype = torch.get_autocast_dtype(self.sequences.device_type)
            with torch.autocast(self.sequences.device_type, enabled=False):
                return self._run(
                    operation, *(x.to(dtype) if x is not None and x.is_floating_point() else x for x in inputs)
                )
        if torch.is_grad_enabled() and (self.tracked or any(x is not None and x.requires_grad for x in inputs)):
            with torch.no_grad():
                result = self._run(operation, *(None if x is None else x.detach() for x in inputs))
            return _NoGradient.apply(result, *inputs, *self.tracked)
        result, self.layer.path = operation(*inputs)
        return result

    def _shows(self, query: Tensor) -> bool:
        """Take notice of the call's queries. Returns whether the kernels are to note them."""
        sequences = self.sequences
        if self.is_observed or not self.is_current:
            return False
        if not query_group(query, sequences.forms[KEYS].heads, self.tokens):
            return False
        if not sequences.settings.has_queries:
            sequences.learn(has_queries=True)
        if self.tokens > STEP_TOKENS or self.is_first or attention.is_many(self.tables, KEYS, query):
            self.query = query.detach()
            return False
        return True

    def _end(self, scale: float, look: Callable[[], Sight] | None = None, is_unmasked: bool = False) -> None:
        """`look` says what the queries saw. It costs a pass over the mask."""
        layer, sequences, query = self.layer, self.sequences, self.query
        is_due = not self.is_observed and (query is not None or self.is_open)
        self.is_observed, self.query = True, None
        if not is_due or sequences is not layer.sequences or not self.is_current:
            return
        marks = None
        if query is not None:
            query = query.reshape(len(query), sequences.forms[KEYS].heads, -1, self.tokens, query.shape[3])
        if sequences.geometry.layouts and self.tokens and (query is not None or self.tokens > STEP_TOKENS):
            if is_unmasked:
                marks = torch.full((1, self.size), SEEN, dtype=torch.int16, device=sequences.device)
            elif look:
                marks = look().marks(self.tokens)
        layer.finish(Observation(self.tokens, query, scale, marks), self.peers)

    def attend(self, query: Tensor, mask: Tensor | None, manner: Manner) -> Tensor:
        scale, causal, softcap, sinks = manner
        mask, notes = None if mask is None else self._narrow(mask), self._shows(query)
        if self.is_first:
            keys, values = self.own
            # Only flash-attention takes grouped heads. What it refuses falls to the kernel that builds every logit.
            is_flash = mask is None and keys.shape[3] == values.shape[3] <= _WIDEST_FLASH_HEAD
            if not is_flash and query.shape[1] != keys.shape[1]:
                keys, values = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (keys, values))
            grouped = query.shape[1] != keys.shape[1]
            out = scaled_dot_product_attention(
                query, keys, values, mask, is_causal=causal, scale=scale, enable_gqa=grouped
            )
        else:
            origin, size = self._span((self.layer.max_cache_len or 0) if mask is None else mask.shape[3])
            if causal:
                mask = torch.ones(1, 1, query.shape[2], size, dtype=torch.bool, device=query.device).tril(
                    self.origin - origin
                )

            def run(query: Tensor, mask: Tensor | None, sinks: Tensor | None) -> tuple[Tensor, str]:
                queries = Queries(query, self.tokens, origin, size, scale, mask, None, notes, softcap, sinks)
                return attention.attend(self.backend, self.tables, queries)

            out = self._run(run, query, mask, sinks)
        self._end(scale, None if mask is None else lambda: Sight.from_mask(mask), mask is None or causal)
        return out

    def attend_first(self, run: Callable[..., Any], size: int, query: Tensor, mask: Tensor | None, scale: float) -> Any:
        """`run` is the model's own attention, over so many keys and values. The mask need only show the padding."""
        self._shows(query)
        out = run(*(self._widen(x, 2, size) for x in self.own))
        self._end(scale, None if mask is None else lambda: Sight.from_mask(mask[..., : self.tokens]), mask is None)
        return out

    def product(self, left: Tensor, side: int, size: int) -> Tensor:
        narrow, notes = (left, self._shows(left)) if side == KEYS else (self._narrow(left), False)
        if self.is_first:
            exact = self.own[side].repeat_interleave(left.shape[1] // self.own[side].shape[1], 1)
            out = narrow @ (exact.mT if side == KEYS else exact)
        else:

            def run(x: Tensor) -> tuple[Tensor, str]:
                queries = Queries(x, self.tokens, *self._span(size), eager_scale(x), notes=notes)
                return attention.product(self.backend, self.tables, side, queries)

            out = self._run(run, narrow)
        if side == KEYS:
            return self._widen(out, 3, size)
        self._end(self.sequences.forms[KEYS].width ** -0.5, lambda: Sight.from_weights(narrow))
        return out

    def dense(self, side: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        def run() -> tuple[Tensor, str]:
            span = self._span(shape[2])
            return attention.dequantize(self.backend, self.tables, side, *span, not self.takes_all), "dequantized"

        out, settings = (
            self._widen(self.own[side] if self.is_first else self._run(run), 2, shape[2]),
            self.sequences.settings,
        )
        if side == KEYS and not self.is_observed and not settings.is_blind:
            self.sequences.learn(is_blind=True)
        if side == VALUES:
            self._end(self.sequences.forms[KEYS].width ** -0.5)
        return out


class Step(Call):
    """A few tokens after others. At small batch a GPU waits for this code, so the usual case takes a straight path."""

    def attend(self, query: Tensor, mask: Tensor | None, manner: Manner) -> Tensor:
        scale, causal, softcap, sinks = manner
        sequences, tables = self.sequences, self._tables
        is_wrapped = torch.is_grad_enabled() or torch.is_autocast_enabled(sequences.device_type)
        is_usual = self.tokens == 1 and self.is_current and sequences.settings.has_queries
        if is_wrapped or causal or not (is_usual and tables and attention.is_direct(tables, query)):
            return super().attend(query, mask, manner)
        origin, size = self.origin, self.size
        if self.is_padded:
            origin, size = 0, (self.layer.max_cache_len or 0) if mask is None else mask.shape[3]
        notes, self.is_observed, self.layer.path = not self.is_observed, True, attention.direct_route(self.backend)
        return self.backend.attend(tables, Queries(query, 1, origin, size, scale, mask, None, notes, softcap, sinks))


class Prompt(Call):
    """A call that leaves its layer work to do, even if no attention follows."""

    def __init__(
        self, layer: "PackedLayer", sequences: Sequences, keys: Tensor, values: Tensor, peers: Sequence[Any]
    ) -> None:
        tokens, self.peers = keys.shape[2], peers
        self.is_first = sequences.length == tokens
        # A first call is the model's own, on its own tokens: the same numbers, and the same gradients.
        self.own = (keys, values) if self.is_first else ()
        super().__init__(layer, sequences, tokens, None if self.is_first else sequences.call_tables(tokens))
        self.ticket = layer.open_call = Observation(tokens)

    def __del__(self) -> None:
        """Once the stand-ins are dropped no attention can come, as when a cache is filled by hand."""
        if self.is_open and not sys.is_finalizing():
            for layer in (*waiting.among(self.peers), self.layer):
                layer.settle()
