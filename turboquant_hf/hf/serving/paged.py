"""What transformers' scheduler and batch processor ask of their cache, answered in packed bytes."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from transformers.generation.continuous_batching.cache import PagedAttentionCache

from turboquant_hf.format.layout import KEYS, VALUES
from turboquant_hf.hf.lazy import LazyTensor
from turboquant_hf.hf.serving.batch import Batch, LayerCall, Piece, Steps
from turboquant_hf.hf.serving.memory import Memory
from turboquant_hf.hf.serving.requests import Request

_ALLOCATOR = "full_attention"


class PackedPagedCache(PagedAttentionCache):
    """It uses nothing of its base class but the type, by which models know to make no mask."""

    # No token is read by index or by block table, so neither gets any memory or limits a batch.
    max_blocks_per_request = max_block_table_length = read_cache_limit = 0
    max_tokens_read = bytes_per_sector = 1

    def __init__(self, memory: Memory, new_request: Callable[[], Request], max_batch_tokens: int) -> None:
        self.memory, self.new_request, self.max_batch_tokens = memory, new_request, max_batch_tokens
        self.max_single_request_tokens, self.use_prefix_sharing = memory.longest, memory.shares
        self.pool = SimpleNamespace(try_to_free_sectors=lambda: None)
        self.cache_allocators = {
            _ALLOCATOR: SimpleNamespace(  # whose blocks are bytes
                needs_new_blocks=lambda name, past, tokens: memory.missing(name, past + tokens),
                get_seqlen_k=lambda past, tokens: 0,
                block_table={},
                read_trash_index=0,
                write_trash_index=0,
            )
        }
        self.admits = True  # further prompts to the batch that is being scheduled
        self.requests: dict[str, Request] = {}
        self._steps, self._batch = Steps(), list[Batch]()
        self._scheduled: list[tuple[str, int, int]] = []
        self._prefixes: dict[str, dict[int, Any]] = {}
        self._forks: list[tuple[str, str, int]] = []

    # For the scheduler

    def can_hold_request(self, num_tokens: int) -> bool:
        return num_tokens <= self.memory.longest

    def compute_free_capacity(self, relative: bool = True) -> float:
        return (self.memory.capacity - self.memory.claimed) / (self.memory.capacity if relative else 1)

    def search_prefix_match(self, request_id: str, prompt_ids: list[int]) -> int:
        if not (layers := self.memory.start_from_prefix(request_id)):
            return 0
        self._prefixes[request_id] = layers
        return layers[0].length

    def can_store_request_tokens(self, state: Any, request_len: int, dry_run: bool = False) -> bool:
        """A block is never cut, so one that this batch has no room for waits, and later prompts behind it."""
        if waiting := len(state.remaining_prefill_tokens):
            self.admits &= request_len >= min(waiting, self.memory.block)
            if not self.admits:
                return False
        return self.memory.grow(state.request_id, state.current_len() + request_len)

    def count_storable_requests(self, list_blocks_needed: list[dict[str, int]]) -> int:
        free = self.compute_free_capacity(relative=False)
        return sum(total <= free for total in accumulate(each[_ALLOCATOR] for each in list_blocks_needed))

    def evict_cached_blocks(self) -> bool:
        """Prefixes count as free, and `Memory` forgets them as it needs to."""
        return False

    def count_new_complete_blocks(self, state: Any, request_len: int) -> dict[str, int]:
        return {}

    def mark_complete_blocks(self, state: Any, complete_blocks: dict[str, int]) -> None:
        """The pass is over, and must keep no request alive."""
        self._batch.clear()

    def free_blocks(self, request_id: str, no_cache: bool = False) -> None:
        self.memory.free(request_id)
        self._prefixes.pop(request_id, None)
        if self.requests.pop(request_id, None) in self._steps.requests:
            self._steps = Steps()

    def free_all_requests(self, clear_ledgers: bool = False) -> None:
        self.memory.clear()
        self._steps = Steps()
        for held in (self.requests, self._batch, self._scheduled, self._prefixes, self._forks):
            held.clear()

    reset = free_all_requests

    def prepare_fork_request(self, src_state: Any, dst_req_ids: list[str], copy_src_and_dst: Any) -> list[str]:
        children = [child for child in dst_req_ids if self.memory.fork(src_state.request_id, child)]
        self._forks += [(src_state.request_id, child, src_state.current_len()) for child in children]
        return children

    def perform_cache_copy(self, copy_src_and_dst: Any) -> None:
        while self._forks:
            parent, child, length = self._forks.pop()
            self.requests[child] = self._request(parent).fork(length)

    def release_memory(self) -> int:
        raise ValueError("a packed cache cannot be moved off its device during a pause: leave release_memory off")

    def restore_memory(self) -> bool:
        return True

    # For a pass. Only the model's own calls run on its stream, so tensors are touched no sooner.

    def extend_read_and_write_indices(
        self, request_id: str, past_length: int, query_length: int, *indices: Any
    ) -> None:
        if query_length:
            self._scheduled.append((request_id, past_length, query_length))

    def _request(self, name: str) -> Request:
        if name not in self.requests:
            self.requests[name] = request = self.new_request()
            for index, layer in self._prefixes.pop(name, {}).items():
                request.layers[index].share(layer)
        return self.requests[name]

    def _pieces(self) -> Sequence[Piece]:
        pieces, first, block = [], 0, self.memory.block
        for name, past, count in self._scheduled:
            for start in range(past, past + count, block):
                tokens = range(first, first := first + min(block, past + count - start))
                is_step = start >= self.memory.claims[name].prompt_length
                prefix = self.memory.end_block(name, start + len(tokens))
                pieces.append(Piece(self._request(name), start, tokens, is_step, prefix))
        self._scheduled.clear()
        return pieces

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any) -> Any:
        if self._scheduled:
            self._batch[:] = [Batch(self._pieces(), self._steps)]
        # Kernels would write past a window that was made for other tokens.
        layer = self._batch[0].request.layers[layer_idx]
        found = [(x.shape[1], x.shape[3], x.dtype) for x in (key_states, value_states)]
        if found != [form[:3] for form in layer.forms] or key_states.device != layer.device:
            raise ValueError("the model's dtype or device has changed since this manager was made: make a new one")
        call = LayerCall(self._batch[0], layer_idx, key_states, value_states)
        pair = ((KEYS, key_states), (VALUES, value_states))
        return tuple(LazyTensor.of(call, side, tuple(x.shape), x.shape, False, x.dtype, x.device) for side, x in pair)
