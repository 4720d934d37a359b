"""The attention function of an enabled model: its own for a first prompt, and ours for what the cache holds.

Only the attention modules are told of it. The model's config and masks stay as they are, and so does any other model.
SDPA needs none of this, since stand-ins catch it.
"""

import inspect
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_mask
from transformers import AttentionInterface, PreTrainedConfig

from turboquant_hf.hf.call import Call
from turboquant_hf.hf.lazy import StandIn, packed_attention

# Models look for "flash" in the name.
_NAME, _FLASH_NAME = "turboquant_hf", "turboquant_hf over flash"
_IMPLEMENTATIONS = {"eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4"}
# Arguments that we honour, or that say nothing about attention. With any other, the model's own function runs.
_UNDERSTOOD = {
    *("scaling", "softcap", "s_aux", "sliding_window", "is_causal", "position_ids", "cache_position", "use_cache"),
    *("output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep", "kernel_options"),
}
_OF_BATCHING = {
    *("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "read_index", "write_index", "block_table"),
    *("logits_indices", "logits_processor_args"),
}


class _View:
    """An object, but for the attributes that the view has itself."""

    def __init__(self, viewed: Any, **own: Any) -> None:
        self.__dict__.update(own, viewed=viewed)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "viewed":
            raise AttributeError(name)
        return getattr(self.viewed, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.viewed, name, value)


class _RoutedConfig(_View):
    @property
    def _attn_implementation(self) -> str | None:
        own = self.viewed._attn_implementation
        if own in (None, "sdpa") or (own == "eager" and not self.fuses_eager):
            return own
        return _FLASH_NAME if "flash" in own else _NAME if own in _IMPLEMENTATIONS else own


def _forward(module: nn.Module) -> Any:
    return inspect.unwrap(type(module).forward)


def _attention_modules(model: nn.Module) -> list[nn.Module]:
    return [x for x in model.modules() if {"get_interface", "update"} <= {*_forward(x).__code__.co_names}]


def route(model: Any) -> None:
    """A module that tests its implementation's name is left alone, since it would take another branch."""
    # Only such models promise that the arguments say all that their eager attention does.
    fuses_eager = model._supports_attention_backend or model._supports_sdpa
    for module in _attention_modules(model):
        code = _forward(module).__code__
        is_usual = "eager_attention_forward" in code.co_names and not _IMPLEMENTATIONS & {*code.co_consts}
        if is_usual and isinstance(getattr(module, "config", None), PreTrainedConfig):
            module.config = _RoutedConfig(module.config, fuses_eager=fuses_eager)  # type: ignore[assignment]


def unroute(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), _RoutedConfig):
            module.config = config.viewed


def is_routed(model: nn.Module) -> bool:
    modules = _attention_modules(model)
    return bool(modules) and all(isinstance(vars(module).get("config"), _RoutedConfig) for module in modules)


def _from_flash(padding: Tensor | None, query: Tensor, size: int, window: int | None, is_causal: bool) -> Tensor | None:
    """Flash-attention is given only the padding, and aligns the last query with the last key."""
    mask, count = None if padding is None else padding[:, None, None].bool(), query.shape[2]
    if count > 1 or (window and window < size):
        band = torch.ones(count, size, dtype=torch.bool, device=query.device).triu(size - count - (window or size) + 1)
        band = band.tril(size - count + (0 if is_causal else (window or count) - 1))
        mask = band if mask is None else mask & band
    return mask


def _from_flex(mask: BlockMask, query: Tensor, size: int) -> Tensor:
    """Kept with the block mask, which all layers share."""
    if (dense := getattr(mask, "turboquant_dense", None)) is None:
        dense = create_mask(mask.mask_mod, len(query), mask.shape[1], query.shape[2], size, query.device)
        mask.turboquant_dense = dense  # type: ignore[attr-defined]
    return dense


def _real_tokens(mask: Any, query: Tensor) -> Tensor | None:
    """Of a first prompt, as a mask of one row. Under flex-attention, those are the tokens that see themselves."""
    if isinstance(mask, BlockMask):
        sees = mask.mask_mod
        return create_mask(lambda b, h, _, k: sees(b, h, k, k), len(query), 1, 1, query.shape[2], query.device)
    return mask[:, None, None].bool() if mask is not None and mask.dim() == 2 else mask


def _is_set(value: Any) -> bool:
    return isinstance(value, Tensor) or bool(value)


def _attend(module: Any, query: Tensor, key: Any, value: Any, attention_mask: Any, *args: Any, **kwargs: Any) -> Any:
    config, names = module.config.viewed, _forward(module).__globals__
    own, mask = config._attn_implementation, attention_mask
    step = key.step if isinstance(key, StandIn) and isinstance(value, StandIn) else None
    others = {*kwargs} - _UNDERSTOOD - (_OF_BATCHING if step and step.is_served else set())
    is_understood = not (args or config.output_attentions or any(_is_set(kwargs[name]) for name in others))
    scale = query.shape[3] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
    if step and step.fuses and is_understood:
        if isinstance(mask, BlockMask):
            mask = _from_flex(mask, query, key.shape[2])
        elif "flash" in own and not step.is_served:
            is_causal = module.is_causal if kwargs.get("is_causal") is None else kwargs["is_causal"]
            mask = _from_flash(mask, query, key.shape[2], kwargs.get("sliding_window"), is_causal)
        softcap, sinks = kwargs.get("softcap") or 0.0, kwargs.get("s_aux")
        if (out := packed_attention(query, key, value, mask, 0, False, scale, True, softcap, sinks)) is not None:
            return out.transpose(1, 2).contiguous(), None

    function = names["ALL_ATTENTION_FUNCTIONS"].get_interface(own, names["eager_attention_forward"])
    if own == "eager":
        return function(module, query, key, value, attention_mask, *args, **kwargs)

    def run(keys: Tensor, values: Tensor) -> Any:
        return function(_View(module, config=config), query, keys, values, attention_mask, *args, **kwargs)

    if isinstance(step, Call) and step.is_first and key.shape == key.stored and value.shape == value.stored:
        return step.attend_first(run, key.shape[2], query, _real_tokens(attention_mask, query), scale)
    return run(*(x.materialize() if isinstance(x, StandIn) else x for x in (key, value)))


AttentionInterface.register(_NAME, _attend)
AttentionInterface.register(_FLASH_NAME, _attend)
