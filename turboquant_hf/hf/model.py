"""What the cache needs to know about a model, read from its config alone."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

# What makes one model's cache meaningless to another.
_IDENTITY = (
    "model_type",
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
    "sliding_window",
)
_CROSS_ATTENTION = ("cross_attention_hidden_size", "encoder_hidden_size", "encoder_layers")


def _numbers(value: Any, name: str = "") -> list[tuple[str, int]]:
    """Every positive whole number in a config, however nested, with the name of its field."""
    if isinstance(value, dict):
        return [entry for key, item in value.items() for entry in _numbers(item, str(key))]
    if isinstance(value, list | tuple):
        return [entry for item in value for entry in _numbers(item, name)]
    return [(name, value)] if type(value) is int and value > 0 else []


def may_cross_attend(config: PreTrainedConfig) -> bool:
    """Whether a decoder can be given an encoder's states. A yes that is wrong costs nothing.

    Few configs say so outright: BLIP's, TrOCR's and MusicGen's only have a size for those states, and a
    decoder taken from BART or Whisper only has its encoder's depth.
    """
    text = config.get_text_config(decoder=True)
    says_so = config.is_encoder_decoder or text.is_encoder_decoder or getattr(text, "add_cross_attention", False)
    return says_so or any(hasattr(text, name) for name in _CROSS_ATTENTION)


class ModelFacts:
    def __init__(self, config: PreTrainedConfig) -> None:
        self.whole_config, text = config, config.get_text_config(decoder=True)
        self.is_routed = False  # the model is enabled, so any attention of its own comes to us
        # A flat encoder-decoder's `text` is a copy, which would not follow a change of attention.
        self.config = text if any(text is getattr(config, name, None) for name in config.sub_configs) else config
        if text.is_encoder_decoder and text is self.config:  # one nested in another model
            text = text.get_text_config(decoder=True)
        # The `num_hidden_layers` of T5, and of a BART decoder used alone, is the encoder's.
        depth = getattr(text, "num_decoder_layers", None)
        if own := vars(text).get("decoder_layers"):
            depth = max(own, text.num_hidden_layers)
        if depth and depth != text.num_hidden_layers:
            text = copy.copy(text)
            text.num_hidden_layers = depth
        self.decoder = text
        self.depth: int | None = own  # if not all of the cache's layers may run
        self.fields: dict[str, Any] = text.to_dict()
        self.fields |= {alias: self.fields[name] for alias, name in text.attribute_map.items() if name in self.fields}
        # A hub model has a name that means the same everywhere; a folder's name does not.
        folder = Path(config.name_or_path)
        self.hub_name = None if folder.exists() else folder.name.lower()
        # Layers that hold an image's tokens in place of the text's (Mllama).
        self.cross_layers: list[int] = self.fields.get("cross_attention_layers") or []
        self.latent_width: int | None = self.fields.get("kv_lora_rank")
        # Past this many tokens, a Phi-3 discards a cache that is no longer. Other models have 0.
        self.first_context: int = self.fields.get("original_max_position_embeddings") or 0
        self.rope: dict[str, Any] = self.fields.get("rope_parameters") or {}
        self.changes_rope = self.rope.get("rope_type") != "default"

    def is_latent(self, heads: int, width: int) -> bool:
        """Of a layer's keys."""
        return heads == 1 and width == self.latent_width

    @property
    def steady_context(self) -> int | None:
        """Past so many tokens, if ever, RoPE changes with the longest row of a pass."""
        if self.rope.get("rope_type") == "longrope":
            return self.rope["original_max_position_embeddings"]
        return self.fields["max_position_embeddings"] if self.rope.get("rope_type") == "dynamic" else None

    @property
    def attention(self) -> str | None:
        """The model's implementation, which can change at any time."""
        if torch.compiler.is_compiling():
            return self.config._attn_implementation
        # The config's own lookup would be a tenth of a step's time on the host.
        return object.__getattribute__(self.config, "_attn_implementation_internal")

    @property
    def shows_queries(self) -> bool:
        """Whether attention goes through operations that a stand-in can catch."""
        return self.attention in ("sdpa", "eager", None) or self.is_routed

    @property
    def takes_masks(self) -> bool:
        """Whether attention applies any mask that transformers makes. Flash-attention knows only padding."""
        return self.attention in ("sdpa", "eager", None, "flex_attention")

    @property
    def identity(self) -> dict[str, Any]:
        identity = {name: self.fields.get(name) for name in _IDENTITY}
        identity["rope_theta"] = self.rope.get("rope_theta")
        return json.loads(json.dumps({**identity, "hub_name": self.hub_name}))

    def mismatch(self, detail: str) -> str:
        return f"the {self.fields['model_type']} config given to the cache is not this model's: {detail}"

    def check(self, keys: Tensor) -> None:
        """Refuse keys that no reading of the config explains.

        Families name these sizes in many ways, and tensor parallelism divides the heads, so this
        takes any field that could be meant.
        """
        if keys.dim() != 4:
            raise ValueError(f"keys must be [batch, heads, tokens, width], and this model's are {list(keys.shape)}")
        numbers = _numbers(self.fields)
        counts = {value for name, value in numbers if name.endswith(("head", "heads"))}
        widths = {value for name, value in numbers if "dim" in name or name in ("d_kv", "kv_lora_rank", "kv_channels")}
        if not self.fields.get("head_dim"):
            widths |= {value // count for name, value in numbers if name.endswith("hidden_size") for count in counts}
        widths.add(self.fields.get("qk_nope_head_dim", 0) + self.fields.get("qk_rope_head_dim", 0))
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        shards = range(1, torch.distributed.get_world_size() + 1) if is_distributed else (1,)
        if counts and keys.shape[1] > 1 and not any(keys.shape[1] * shard in counts for shard in shards):
            raise ValueError(self.mismatch(f"it has no head count that gives the model's {keys.shape[1]} KV heads"))
        if counts and keys.shape[3] not in widths:
            raise ValueError(self.mismatch(f"it has no head width of {keys.shape[3]}, which the model's keys have"))
