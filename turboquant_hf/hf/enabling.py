"""`enable` and `disable`. They set attributes of the model that they are given, and nothing else."""

import copy
import os
import weakref
from importlib import import_module
from inspect import signature, unwrap
from typing import Any

import transformers
from torch import nn
from transformers import GenerationMixin, PreTrainedModel

from turboquant_hf.hf import routing
from turboquant_hf.hf.cache import TurboQuantCache
from turboquant_hf.hf.running import CACHE_KEYWORD
from turboquant_hf.recipe import Recipe

_PREPARE = "_prepare_cache_for_generation"
_PREPARE_ARGUMENTS = ["self", "generation_config", "model_kwargs", "generation_mode", "batch_size", "max_cache_length"]


class _Hook:
    """Stands in for a method of one model. It does not keep the model alive, and a copy follows the model's copy."""

    NAME: str

    def __init__(self, model: Any, recipe: Recipe) -> None:
        self.model, self.recipe = weakref.ref(model), recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model(), self.recipe)

    @property
    def __wrapped__(self) -> Any:
        """The model's own method. generate() reads its signature."""
        return getattr(type(model := self.model()), self.NAME).__get__(model)


class _PrepareCache(_Hook):
    NAME = _PREPARE

    def __call__(self, generation_config: Any, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        model: Any = self.model()
        kind, cache = generation_config.cache_implementation or "", model_kwargs.get(CACHE_KEYWORD)
        is_ours = cache is None and generation_config.use_cache is not False and kind != "quantized"
        if is_ours:
            given = signature(self.__wrapped__).bind(generation_config, model_kwargs, *args, **kwargs).arguments
            room = max(given["max_cache_length"], getattr(generation_config, "max_cache_len", None) or 0)
            is_static = kind in transformers.generation.configuration_utils.ALL_STATIC_CACHE_IMPLEMENTATIONS
            cache = model_kwargs[CACHE_KEYWORD] = TurboQuantCache(
                model.config, self.recipe, max_cache_len=room if is_static else None, offloading="offloaded" in kind
            )
            if generation_config.is_assistant:
                _record_past(cache, generation_config)
            generation_config = copy.copy(generation_config)
            generation_config.cache_implementation = None
        result = self.__wrapped__(generation_config, model_kwargs, *args, **kwargs)
        if isinstance(cache, TurboQuantCache):
            cache._is_user_defined = not is_ours
            cache.model.is_routed = routing.is_routed(model)
            if cache.model.first_context and not isinstance(model.prepare_inputs_for_generation, _PrepareInputs):
                # Here and not in `enable`, since PEFT puts its own in that place for the length of a call.
                model.prepare_inputs_for_generation = _PrepareInputs(model, self.recipe)
        return result


def _record_past(cache: TurboQuantCache, generation_config: Any) -> None:
    """An assistant's tokens may be taken back. transformers 5.17 is not told how many."""
    takes_count = len(signature(cache.activate_past_recording).parameters) > 0
    cache.activate_past_recording(
        **{"recurrent_states_to_keep": generation_config.num_assistant_tokens} if takes_count else {}
    )


class _PrepareInputs(_Hook):
    """Where a Phi-3 discards its cache to compute every key again, it gets the same one back, emptied."""

    NAME = "prepare_inputs_for_generation"

    def __init__(self, model: Any, recipe: Recipe) -> None:
        super().__init__(model, recipe)
        self.replaced = vars(model).get(self.NAME)

    @property
    def __wrapped__(self) -> Any:
        return self.replaced or super().__wrapped__

    def __call__(self, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        cache: Any = kwargs.get(CACHE_KEYWORD)
        is_ours = isinstance(cache, TurboQuantCache) and cache.model.changes_rope
        if is_ours and 0 < cache.get_seq_length() <= cache.model.first_context < input_ids.shape[1]:
            cache.reset()
            kwargs["next_sequence_length"] = None
        return self.__wrapped__(input_ids, *args, **kwargs)


class _InitBatching(_Hook):
    NAME = "init_continuous_batching"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        import_module("turboquant_hf.hf.serving").check_release()
        return import_module("turboquant_hf.hf.serving.manager").manager_for(self.model(), self.recipe, *args, **kwargs)


def _generators(model: nn.Module) -> list[Any]:
    """The model itself, or what a wrapper such as PEFT's holds, and any that it generates with in turn."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    if found := [x for x in modules if isinstance(x, GenerationMixin) and isinstance(x, PreTrainedModel)]:
        return found
    raise TypeError(f"expected a transformers model that can generate, not a {type(model).__name__}")


def _check_hooks() -> None:
    prepare = getattr(GenerationMixin, _PREPARE, None)
    is_called = _PREPARE in unwrap(GenerationMixin.generate).__code__.co_names
    if not (prepare and is_called and [*signature(prepare).parameters] == _PREPARE_ARGUMENTS):
        raise RuntimeError(
            f"enable() does not know how transformers {transformers.__version__} makes its caches. "
            "Upgrade turboquant_hf, or pass generate() a TurboQuantCache yourself"
        )


def enable(model: nn.Module, recipe: "str | os.PathLike[str] | Recipe | None" = None) -> None:
    """Make `generate()`, pipelines and continuous batching use packed caches on this model.

    Each call gets a fresh cache, unless it is passed one. A model that cannot be packed is refused, and left as it was.
    """
    _check_hooks()
    generators = _generators(model)
    loaded = TurboQuantCache(generators[0].config, recipe).recipe
    for each in generators:
        if not each._supports_default_dynamic_cache():
            raise ValueError(f"{type(each).__name__} keeps a cache of its own kind, which cannot be packed")
        TurboQuantCache(each.config, loaded)
    disable(model)
    routing.route(generators[0])
    for each in generators:
        for hook in (_PrepareCache, _InitBatching):
            setattr(each, hook.NAME, hook(each, loaded))


def disable(model: nn.Module) -> None:
    """Undo `enable`. A model that is not enabled stays as it is."""
    for each in _generators(model):
        each.destroy_cached_continuous_batching_manager()
        for name in [name for name, value in vars(each).items() if isinstance(value, _Hook)]:
            if replaced := getattr(vars(each).pop(name), "replaced", None):
                setattr(each, name, replaced)
    routing.unroute(model)
