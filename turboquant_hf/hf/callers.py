"""What a few models do to a cache, which only the call stack gives away.

The frames are read and never changed. A model that uses its cache in the ordinary way depends on none of this.
"""

import warnings
from itertools import pairwise
from traceback import walk_stack
from types import FrameType

from torch import nn

from turboquant_hf.hf.model import ModelFacts

_PREFILLS_TWICE = "MusicgenForConditionalGeneration.generate"


def calling_module(frame: FrameType | None) -> nn.Module | None:
    """The module that called `Cache.update` from `frame`, through any subclass's own `update`."""
    while frame and frame.f_code.co_name == "update":
        frame = frame.f_back
    module = frame.f_locals.get("self") if frame else None
    return module if isinstance(module, nn.Module) else None


def check_single_prefill(frame: FrameType) -> None:
    """Refuse MusicGen's `generate()`, which runs the prompt itself and then has the sampling loop run it again."""
    for (inner, _), (outer, _) in pairwise(walk_stack(frame)):
        if (inner.f_code.co_name, outer.f_code.co_qualname) == ("_prefill", _PREFILLS_TWICE):
            raise ValueError(
                f"{_PREFILLS_TWICE} writes its prompt twice into any cache that it is given, and so generates "
                "wrongly. Call it without a cache, or pass the cache to the model's forward in a loop of your own"
            )


def warn_of_prefix_tuning(frame: FrameType) -> None:
    """PEFT asks an empty cache for its size only to put its own, with the prefix in it, in that cache's place."""
    if frame.f_globals.get("__name__") == "peft.peft_model":
        warnings.warn(
            "PEFT's prefix tuning replaces an empty cache, so this generate() goes on unpacked, in a DynamicCache. To "
            "stay packed, update() the cache with each layer of model.get_prompt(), and generate with the base model",
            stacklevel=3,
        )


def truth_value(frame: FrameType, model: ModelFacts) -> bool:
    """The truth value, for the test at `frame`, of a cache that is no longer than `model.first_context`.

    Once the sequence is longer than that, Phi-3's `generate()` discards such a cache if it is true, and computes
    every key again in a `DynamicCache`. A false cache would stay, but be given only the new tokens.
    """
    code = frame.f_code
    if code.co_name != "prepare_inputs_for_generation" or not frame.f_globals["__name__"].startswith("transformers."):
        return True
    tokens = frame.f_locals.get("input_ids")
    if tokens is None or tokens.shape[1] <= model.first_context:
        return True
    if not model.changes_rope:
        return False  # the keys would come out the same
    event = f"a {model.fields['model_type']} model discards its cache when it passes {model.first_context:,} tokens"
    advice = "To go on packed, call cache.reset() and give generate() the whole sequence, once it is longer than that"
    if "next_sequence_length" not in (*code.co_consts, *code.co_varnames):
        # It would still feed the new tokens alone, whatever the cache.
        raise ValueError(f"{event}, and in this version of transformers it then forgets them. {advice}")
    warnings.warn(f"{event}, so this generate() goes on unpacked, in a DynamicCache. {advice}", stacklevel=3)
    return True
