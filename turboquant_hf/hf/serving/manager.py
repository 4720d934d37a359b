"""transformers' continuous batching manager, with a packed cache in place of its paged one."""

import copy
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from transformers import DynamicCache
from transformers.generation.continuous_batching import continuous_api as api
from transformers.generation.continuous_batching.cache import group_layers_by_attn_type
from transformers.generation.continuous_batching.scheduler import SCHEDULER_MAPPING
from transformers.generation.continuous_batching.utils import get_device_and_memory_breakdown, pop_peak_memory

from turboquant_hf.format.layout import PAGE
from turboquant_hf.hf import routing
from turboquant_hf.hf.cache import TurboQuantCache
from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.hf.model import ModelFacts
from turboquant_hf.hf.running import forward
from turboquant_hf.hf.serving.memory import Memory
from turboquant_hf.hf.serving.paged import PackedPagedCache
from turboquant_hf.hf.serving.requests import Request
from turboquant_hf.kernels.tables import ENDLESS
from turboquant_hf.recipe import Recipe
from turboquant_hf.storage.bounds import Bounds
from turboquant_hf.storage.sequences import Sequences

# Tokens of a prompt that are packed, and shared, together.
BLOCK = 4 * PAGE
# The host packs between passes, so none is captured or run ahead. A preempted request is computed again.
_FORCED = {
    **dict.fromkeys(("use_cuda_graph", "use_async_batching"), False),
    **dict.fromkeys(("varlen_compile_config", "decode_compile_config"), None),
    **dict.fromkeys(("default_compile_level", "cpu_offload_space", "max_blocks_per_request"), 0),
}


def _scheduler_type(base: Any) -> Any:
    class PackedScheduler(base):
        def add_waiting_request(self, state: Any) -> None:
            self.cache.memory.expect(state.request_id, state.initial_tokens)
            super().add_waiting_request(state)

        def schedule_batch(self, token_budget: int, cache_budget: int) -> Any:
            # New requests wait for an active one to finish, which none will if all have been cancelled.
            self.block_new_requests &= bool(self.active_requests)
            self.cache.admits = True
            return super().schedule_batch(token_budget, cache_budget)

        def _schedule_request(self, state: Any, request_tokens: list[int], token_budget: int, *args: Any) -> None:
            """A prompt is cut only between blocks."""
            rest = token_budget % self.cache.memory.block * (token_budget < len(request_tokens))
            super()._schedule_request(state, request_tokens, token_budget - rest, *args)

    return PackedScheduler


@torch.no_grad()
def _probe(model: Any, tokens: int) -> list[Any]:
    """A plain cache's layers after so many, which show this rank's heads and each layer's device."""
    with torch.autocast(model.device.type, enabled=False):  # as in the manager's thread
        forward(model, torch.zeros(1, tokens, dtype=torch.long, device=model.device), cache := DynamicCache())
    return cache.layers


def _layers(model: Any, recipe: Recipe) -> tuple[list[Bounds], list[torch.device]]:
    name, layers = type(model).__name__, TurboQuantCache(model.config, recipe).layers
    is_plain = all(type(layer) is PackedLayer and not layer.model.latent_width for layer in layers)
    if not is_plain or len(layers) != model.config.get_text_config().num_hidden_layers:
        raise ValueError(f"continuous batching packs only full and sliding attention, and {name} has other layers")
    group_layers_by_attn_type(model.config.get_text_config())  # which refuses chunked attention
    if model.config._attn_implementation != "sdpa" and not routing.is_routed(model):
        raise ValueError(f"continuous batching can reach {name}'s attention only with attn_implementation='sdpa'")
    found, probed = [], _probe(model, 2)
    for layer, plain in zip(layers, probed, strict=True):
        settings = replace(layer.new_settings(), has_queries=True)
        forms = [(x.shape[1], x.shape[3], x.dtype) for x in (plain.keys, plain.values)]
        found.append(Bounds(settings, settings.geometry(forms)))
    if not all(layer.geometry.is_even for layer in found):
        raise ValueError("continuous batching needs a recipe that packs both keys and values, or neither")
    return found, [plain.keys.device for plain in probed]


def _new_request(layers: list[Bounds], devices: list[torch.device]) -> Request:
    """With its own copy of the settings, through which layers trade bits."""
    own = zip(copy.deepcopy([layer.settings for layer in layers]), layers, devices, strict=True)
    request = Request([Sequences(settings, layer.geometry, device) for settings, layer, device in own])
    for layer in request.layers:
        layer.join(1)
    return request


class PackedManager(api.ContinuousBatchingManager):
    def __init__(self, model: Any, recipe: Recipe, generation_config: Any, config: Any, hints: Any) -> None:
        (self.layers, self.devices), config = _layers(model.eval(), recipe), copy.copy(config)
        vars(config).update(_FORCED)
        super().__init__(model, generation_config, config, hints)
        self.continuous_batching_config.varlen_compile_config = None  # which a model's own config may have set
        self.continuous_batching_config.decode_compile_config = None

    def switch_to_cb_friendly_attn(self, model: Any, auto_switch_to_flash: bool = True) -> None:
        """Ours serves under any."""

    def _capacity(self) -> int:
        """The bytes that transformers' own cache would be given."""
        config, device = self.continuous_batching_config, self.model.device
        if blocks := config.num_sectors or config.num_blocks:
            sides = (side for layer in self.layers for side in layer.geometry.sides)
            return blocks * config.page_size * sum(side.heads * side.width * side.dtype.itemsize for side in sides)
        _, total, reserved, allocated = get_device_and_memory_breakdown()
        free = (total - max(reserved, allocated)) * config.max_memory_percent
        if before := pop_peak_memory(device):  # where it is tracked, a full batch's activations are set aside
            _probe(self.model, config.max_batch_tokens)
            free -= pop_peak_memory(device)[1] - before[0]
        return int(self.distributed_helper.tp_all_reduce_min(torch.tensor(int(free)), on_cpu=True))

    def _get_batch_processor(self) -> Any:
        if self.batch_processor:
            self.batch_processor.reset()
            return self.batch_processor
        config, model = self.continuous_batching_config, self.model
        # Half a batch is left for steps.
        block = min(BLOCK, max(config.max_batch_tokens // 2, 1))
        longest = ModelFacts(model.config).steady_context or ENDLESS - 1  # or one request would change another's keys
        memory = Memory(self._capacity(), self.layers, block, config.allow_block_sharing, longest)
        if not memory.longest:
            raise MemoryError(f"{memory.capacity:,} bytes of cache hold no request: raise num_blocks or free memory")
        cache = PackedPagedCache(memory, partial(_new_request, self.layers, self.devices), config.max_batch_tokens)
        scheduler = _scheduler_type(SCHEDULER_MAPPING[config.scheduler_type])
        self._use_prefix_sharing = memory.shares
        return api.ContinuousBatchProcessor(
            cache=cache,
            config=SimpleNamespace(_attn_implementation=None),  # so that no mask is built
            generation_config=self.generation_config,
            continuous_batching_config=config,
            logit_processor=self.logit_processor,
            input_queue=self.input_queue if self.is_tp_driver else None,
            cancel_queue=self.cancel_queue if self.is_tp_driver else None,
            output_router=self.output_router,
            background_thread_status=self.background_thread_status,
            model_device=model.device,
            model_dtype=model.dtype,
            scheduler=scheduler(cache, config.safety_margin, config.max_requests_per_batch),
            distributed_helper=self.distributed_helper,
        )


def manager_for(
    model: Any,
    recipe: Recipe,
    generation_config: Any = None,
    continuous_batching_config: Any = None,
    workload_hints: Any = None,
) -> PackedManager:
    """`model.init_continuous_batching`."""
    if isinstance(kept := getattr(model, "_cached_continuous_batching_manager", None), PackedManager):
        return kept
    generation_config = generation_config or model.generation_config
    config = continuous_batching_config or getattr(generation_config, "continuous_batching_config", None)
    return PackedManager(model, recipe, generation_config, config or api.ContinuousBatchingConfig(), workload_hints)
