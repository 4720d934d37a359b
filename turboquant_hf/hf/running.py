"""Running a model on a given cache of any kind, under any supported transformers, and making sure that it did."""

from inspect import signature
from typing import Any

from torch import Tensor
from transformers import GenerationMixin

_OLD_KEYWORD = "past_key_values"
# transformers renamed the argument. Newer releases warn of the old name, and older ones ignore the new.
CACHE_KEYWORD = (
    "cache" if "cache" in signature(GenerationMixin.prepare_inputs_for_generation).parameters else _OLD_KEYWORD
)


def check_ran(model: Any, cache: Any, tokens: int) -> None:
    """Refuse the result of a model that has read `tokens` tokens, unless they went through `cache`."""
    if (held := int(cache.get_seq_length())) < tokens:
        raise ValueError(
            f"{type(model).__name__} ran without the {type(cache).__name__} that it was given, which holds {held} of "
            f"{tokens} tokens, so the result says nothing of that cache. Some models replace their cache on passing "
            "original_max_position_embeddings: choose a length that does not cross it"
        )


def forward(model: Any, tokens: Tensor, cache: Any, **settings: Any) -> Tensor:
    """The logits of `tokens` [batch, tokens], fed after whatever the cache holds."""
    # A model with code of its own may have kept the old name.
    keyword = _OLD_KEYWORD if _OLD_KEYWORD in signature(model.forward).parameters else CACHE_KEYWORD
    total = int(cache.get_seq_length()) + tokens.shape[1]
    logits = model(tokens, **{keyword: cache}, use_cache=True, **settings).logits
    check_ran(model, cache, total)
    return logits


def generate(model: Any, tokens: Tensor, cache: Any, **settings: Any) -> Tensor:
    """`tokens` [batch, tokens], of which the cache may hold some already, and their greedy continuation."""
    settings = {"attention_mask": tokens.new_ones(tokens.shape), "do_sample": False, **settings}
    # Fine-tuning often leaves `use_cache` off in a checkpoint's config.
    sequences = model.generate(tokens, **{CACHE_KEYWORD: cache}, use_cache=True, **settings)
    check_ran(model, cache, sequences.shape[1] - 1)  # the last token is never fed
    return sequences
