"""`Sequences` behind transformers' interface for one cache layer. Its rows are in lockstep."""

import pickle
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, LinearAttentionAndFullAttentionLayer, LinearAttentionLayer

from turboquant_hf.format.layout import KEYS, VALUES
from turboquant_hf.hf import compiled, replay, surgery, waiting
from turboquant_hf.hf.call import Call, Prompt, Step
from turboquant_hf.hf.lazy import LazyTensor
from turboquant_hf.hf.model import ModelFacts
from turboquant_hf.hf.readonly import ReadOnlyTensor
from turboquant_hf.kernels.tables import ENDLESS, Tables
from turboquant_hf.policy.allotting import Account
from turboquant_hf.policy.queries import Observation
from turboquant_hf.policy.schedule import STEP_TOKENS
from turboquant_hf.recipe import Recipe
from turboquant_hf.storage import attention
from turboquant_hf.storage.pool import Commons, bookkeeping
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.upkeep import upkeep

_CPU = torch.device("cpu")


class PackedLayer(CacheLayerMixin):
    is_croppable = True

    def __init__(
        self, model: ModelFacts, recipe: Recipe, sliding_window: int | None, max_cache_len: int | None, offloading: bool
    ) -> None:
        self.model, self.recipe, self.max_cache_len, self.offloading = model, recipe, max_cache_len, offloading
        self.is_sliding, self.sliding_window = sliding_window is not None, sliding_window
        self.sequences: Sequences | None = None
        self.account, self.commons = Account(), Commons()
        self._records_past = False
        self.home: torch.device | None = None  # where offloaded tensors return to
        self.offloads = False
        self.arrival: torch.cuda.Event | None = None  # of a prefetch, which runs on another stream
        self.is_replayed = False  # then only the device knows the length
        self.step_tokens = 1  # the most that a captured step takes
        self.captured: set[Tables] = set()
        with bookkeeping(_CPU):
            # Until there are fixed tables, compiled code reads the length from `counter`.
            self.handle, self.counter = compiled.register(self), torch.tensor(0, device=_CPU)
        self.forget()

    def reset(self) -> None:
        self.forget()

    def forget(self) -> None:
        """Drop every token. A preallocated layer keeps its memory, where a CUDA graph may be looking for it."""
        if (sequences := self.sequences) and sequences.fixed:
            sequences.clear()
        else:
            self.sequences = None
        self.path = "exact"
        self.assigned: dict[int, Tensor | None] = {}  # by side: what a user has set, until the other side follows
        self.open_call: Observation | None = None  # what to finish a call with, if it shows no more
        self.is_waiting = False  # that call has ended, and later layers are to finish it with theirs
        self.traced_call: Call | None = None
        self.unchanged = 0  # the tokens that have stayed as they were since the cache was told their ids
        self._accepted: tuple[Any, ...] = ()
        self.counter.fill_(0)

    def __getstate__(self) -> dict[str, Any]:
        self.catch_up()
        return {
            **self.__dict__,
            "traced_call": None,
            "is_replayed": False,
            "captured": set(),
            "arrival": None,
            "counter": int(self.counter),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        with bookkeeping(_CPU):
            self.__dict__.update(
                state, handle=compiled.register(self), counter=torch.tensor(state["counter"], device=_CPU)
            )

    @property
    def is_compileable(self) -> bool:
        """Whether the model is shown `max_cache_len` tokens at every step, and masks those that are not there yet.

        Flash-attention takes no such mask, and offloading moves tensors behind a graph's back.
        """
        return self.max_cache_len is not None and not self.offloading and self.model.takes_masks

    @property
    def length(self) -> int:
        return self.sequences.length if self.sequences else 0

    @property
    def is_initialized(self) -> bool:
        return bool(self._accepted or self.length or self.assigned)

    def __getattr__(self, name: str) -> Any:
        """`device` and `dtype`. They cannot be properties, since a recurrent state assigns its own."""
        if name not in ("device", "dtype"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if not self.sequences:
            return None
        return self.home or self.sequences.device if name == "device" else self.sequences.forms[KEYS].dtype

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing: shapes and dtypes come from the first real tokens."""

    @property
    def record_past(self) -> bool:
        return self._records_past

    @record_past.setter
    def record_past(self, wanted: bool) -> None:
        if self.__dict__.get("sequences") and self.sequences and wanted != self._records_past:
            self.sequences.set_horizon(self.length if wanted else None)
        self._records_past = wanted

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def new_settings(self) -> Settings:
        max_length, horizon = None if self.offloading else self.max_cache_len, 0 if self.record_past else None
        return Settings(
            self.recipe,
            min(self.sliding_window or ENDLESS, ENDLESS),
            max_length,
            horizon=horizon,
            account=self.account,
            commons=self.commons,
        )

    def check_room(self, tokens: int) -> None:
        if self.max_cache_len and self.length + tokens > self.max_cache_len:
            raise ValueError(
                f"{tokens} more tokens after {self.length} would pass "
                f"max_cache_len={self.max_cache_len}; raise it, or leave it out for a cache that grows"
            )

    def mismatch(self, keys: Tensor, values: Tensor) -> str | None:
        """Why these tokens cannot follow those held, if they cannot."""
        assert self.sequences is not None
        for name, new, form in zip(("keys", "values"), (keys, values), self.sequences.forms, strict=True):
            found, held = (new.shape[0], new.shape[1], new.shape[3], new.dtype), (len(self.sequences.rows), *form[:3])
            for fact, now, before in zip(("batch size", "head count", "head width", "dtype"), found, held, strict=True):
                if now != before:
                    return f"the cache holds {name} of {fact} {before}, and was given {now}"
        return None

    def accept(self, keys: Tensor, values: Tensor) -> Sequences:
        """The layer's rows, on the device of these tokens, unless they cannot take them."""
        if (len(keys), keys.shape[2], keys.device) != (len(values), values.shape[2], values.device):
            raise ValueError(
                f"got keys {list(keys.shape)} on {keys.device}, and values {list(values.shape)} on {values.device}"
            )
        if self.sequences and (fault := self.mismatch(keys, values)):
            if self.length:
                raise ValueError(f"{fault}; use a new cache, or reset() this one")
            self.sequences = None
        self.home = keys.device
        if not self.sequences:
            settings = self.new_settings()
            settings.is_latent = self.model.is_latent(keys.shape[1], keys.shape[3])
            self.sequences = Sequences.like(settings, keys, values)
        elif self.sequences.device != keys.device:
            self.prefetch()
            self.settle()
        return self.sequences

    def append(self, keys: Tensor, values: Tensor, peers: Any = ()) -> Call:
        """`peers` are the cache's layers. Those about to take the same step have their upkeep with this one."""
        if self.open_call or self.assigned or self.arrival or self.is_replayed:
            self.settle()
        facts = (shape := keys.shape, values.shape, keys.dtype, values.dtype, keys.device, values.device)
        tokens, sequences = shape[2], self.sequences
        if self.max_cache_len:
            self.check_room(tokens)
        if facts != self._accepted or not sequences or self.offloads:
            sequences, self._accepted = self.accept(keys, values), facts
        is_step = (
            tokens <= STEP_TOKENS
            and sequences.length > 0
            and not (sequences.settings.max_length and not sequences.fixed)
        )
        if replay.is_capturing(sequences):
            replay.check_capture(self, tokens, is_step)
        elif sequences.needs_upkeep(tokens):
            upkeep(replay.due_with(self, peers, tokens) if is_step and not self.offloads else [sequences], tokens)
        sequences.append(keys, values)
        call: Call
        if is_step and not self.offloads:
            call = Step(self, sequences, tokens, sequences.fixed or sequences.tables)
        else:
            self.counter.fill_(sequences.length)
            call = Prompt(self, sequences, keys, values, peers)
        if keys.requires_grad or values.requires_grad:
            call.tracked = (keys, values)
        return call

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.take(key_states, value_states, kwargs.get("lazy", True), (), kwargs.get("place"))

    def take(self, keys: Tensor, values: Tensor, lazy: bool, peers: Any, place: Any = None) -> Any:
        """`update`. With `lazy` false, the tensors returned are real, and the model's queries go unseen."""
        step: Any
        if torch.compiler.is_compiling():
            make, step, size = compiled.TracedTensor.of, compiled.append(self, keys, values, place), self.max_cache_len
        else:
            make, step = LazyTensor.of, self.append(keys, values, peers)
            size = self.max_cache_len if step.is_padded else step.size
        (rows, key_heads, _, key_width), (_, value_heads, _, value_width) = keys.shape, values.shape
        key_shape, value_shape = (rows, key_heads, size, key_width), (rows, value_heads, size, value_width)
        # A latent layer's "values" have a mean for each page, which attention's kernels would not read.
        if not lazy or self.model.is_latent(key_heads, key_width):
            return step.dense(KEYS, key_shape, keys.dtype), step.dense(VALUES, value_shape, values.dtype)
        return (
            make(step, KEYS, key_shape, key_shape, False, keys.dtype, device := keys.device),
            make(step, VALUES, value_shape, value_shape, False, values.dtype, device),
        )

    def finish(self, seen: Observation, peers: Sequence[Any] = ()) -> None:
        """End a call: pack, evict and offload, now or with the next `peers`."""
        if waiting.may_wait(self, seen, peers):
            queries = None if seen.queries is None else seen.queries.clone()  # the model may reuse their buffer
            self.open_call, self.is_waiting = seen._replace(queries=queries), True
        else:
            self.open_call = seen
            waiting.finish([*waiting.among(peers), self])

    def catch_up(self) -> None:
        if self.is_replayed and self.sequences and not replay.is_capturing(self.sequences):
            replay.read_lengths([self.sequences])

    def settle(self) -> None:
        """Finish whatever is under way. All that changes the layer from the host calls this first."""
        if self.arrival:
            self.arrival.wait()
            self.arrival = None
        self.catch_up()
        if self.assigned:
            surgery.adopt(self)
        if self.open_call:
            self.finish(self.open_call)

    def offload(self) -> None:
        """transformers asks for this before attention, so it waits for the end of the call."""
        self.offloads = True
        if self.sequences and not self.open_call and self.sequences.device != _CPU:
            self.sequences.move(_CPU, is_offloading=True)

    def prefetch(self) -> None:
        if self.sequences and (home := self.home) and self.sequences.device != home:
            self.sequences.move(home, self.offloads)
            self.arrival = torch.cuda.current_stream(home).record_event() if home.type == "cuda" else None

    def get_seq_length(self) -> Any:
        sequences = self.sequences
        if torch.compiler.is_compiling() and self.is_compileable:
            return sequences.fixed.lengths[0, 0] if sequences and sequences.fixed else self.counter
        if sequences and sequences.fixed and replay.is_capturing(sequences):
            return sequences.fixed.lengths[0, 0]
        self.catch_up()
        if (keys := self.assigned.get(KEYS)) is not None:
            return self.visible_from() + keys.shape[2]
        return self.length

    def visible_from(self) -> int:
        return self.sequences.settings.visible_from(self.length) if self.sequences else 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        # Masks are made before any layer runs, so recurrent layers have not moved on yet.
        if not torch.compiler.is_compiling():
            if self.assigned:
                surgery.adopt(self)
            self.catch_up()
            self.check_room(query_length)
        if self.max_cache_len and self.is_compileable:
            return self.max_cache_len, 0
        return self.length - self.visible_from() + query_length, self.visible_from()

    def get_max_length(self) -> int:
        return self.max_cache_len or self.sliding_window or -1

    @torch.compiler.disable
    def _dense(self, side: int) -> Any:
        self.catch_up()
        if side in self.assigned or not (sequences := self.sequences) or not self.is_initialized:
            return self.assigned.get(side)
        with torch.autocast(sequences.device.type, enabled=False):
            span = self.visible_from(), self.length - self.visible_from()
            dense = attention.dequantize(sequences.backend, sequences.tables, side, *span, is_full=True)
        return dense.as_subclass(ReadOnlyTensor)

    def _assign(self, side: int, tokens: Tensor | None) -> None:
        if self.is_waiting:  # Its queries are not logged yet.
            self.settle()
        self.assigned[side] = tokens
        if len(self.assigned) == 2:
            surgery.adopt(self)

    keys = property(
        lambda self: self._dense(KEYS),
        lambda self, tokens: self._assign(KEYS, tokens),
        doc="A read-only, dequantized copy. Assigning it replaces the layer's keys.",
    )
    values = property(
        lambda self: self._dense(VALUES),
        lambda self, tokens: self._assign(VALUES, tokens),
        doc="A read-only, dequantized copy. Assigning it replaces the layer's values.",
    )

    def length_after_crop(self, tokens_to_remove: int) -> int:
        """A negative number is tokens to remove, and a positive one a length to keep (transformers 5.17)."""
        self.settle()
        count = int(tokens_to_remove)
        length = min(count, self.length) if count > 0 else max(self.length + count, 0)
        if self.sequences and length < self.length:
            self.sequences.check_crop([length] * len(self.sequences.rows))
        return length

    def can_crop(self, length: int) -> bool:
        return not self.sequences or self.sequences.oldest <= self.sequences.settings.visible_from(length)

    def crop(self, tokens_to_remove: int) -> None:
        if not (length := self.length_after_crop(tokens_to_remove)) or not self.sequences:
            return self.forget()
        if length < self.length:
            self.traced_call, self.unchanged = None, min(self.unchanged, length)
            self.sequences.crop([length] * len(self.sequences.rows))
        if self.record_past:
            self.sequences.set_horizon(length)

    def batch_select_indices(self, indices: Any) -> None:
        self.settle()
        if self.sequences:
            self.traced_call, self._accepted = None, ()  # the call would keep the old rows alive
            self.unchanged, rows = 0, torch.arange(len(self.sequences.rows), device=_CPU)
            self.sequences.select(rows[indices.cpu() if isinstance(indices, Tensor) else indices].tolist())

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.settle()
        if self.sequences:
            self.batch_select_indices(torch.arange(len(self.sequences.rows), device=_CPU).repeat_interleave(repeats))


class PackedHybridLayer(PackedLayer, LinearAttentionAndFullAttentionLayer):
    """Attention and a recurrent state in one layer. The state is transformers' own, untouched."""

    def __init__(self, states: int, *args: Any) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=states)
        PackedLayer.__init__(self, *args)

    supports_early_init = False
    lazy_initialization = LinearAttentionLayer.lazy_initialization
    activate_past_recording = LinearAttentionLayer.activate_past_recording

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        self.forget()

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        PackedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        PackedLayer.reorder_cache(self, beam_idx)


def _by_value(layer: PackedLayer) -> tuple[Any, ...]:
    """How `multiprocessing` sends a layer.

    Left to itself it would move each tensor to shared memory: from under the addresses that kernels hold,
    and to where both processes would write their next tokens.
    """
    return pickle.loads, (pickle.dumps(layer),)


ForkingPickler.register(PackedLayer, _by_value)
ForkingPickler.register(PackedHybridLayer, _by_value)
