"""When a row is packed, in which layouts, and how much room its exact tokens and logged queries get."""

import math
from collections.abc import Sequence

from turboquant_hf.format import allotted
from turboquant_hf.format.layout import CHUNK, MOST_HEAD_WIDTH, PAGE, Layout, padded
from turboquant_hf.format.notes import LOG_SPACING
from turboquant_hf.recipe import Recipe

# A call of at most so many tokens is a step, which the device can take alone. A longer one is a prompt.
STEP_TOKENS = 16
# A prompt of so many brings all the queries that a fit needs.
LONG_PROMPT = 256
# Packing begins at four tokens a channel, within these bounds. Any sooner, a basis would cost more
# bytes than packing saves, and rest on too few tokens.
EARLIEST_FIT, LATEST_FIT = 256, 1024
# Without queries to fit to, rounding error lands where they look. These bits make up for it.
BLIND_KEY_BITS = 2
# Below so many bits, a mean of keys for each page costs more bytes than it is worth.
_SHARING_BITS = 2
# Query vectors a head that are kept for a fit that is near, and otherwise, to choose pins by.
FIT_QUERIES, PIN_QUERIES = 256, 32


def layouts(
    recipe: Recipe,
    heads: Sequence[int],
    widths: Sequence[int],
    sliding_window: int,
    is_latent: bool,
    extra_key_bits: int,
) -> tuple[Layout | None, Layout | None]:
    """For keys and values. None stands for a side that stays exact, as both do where packing could not save memory.

    In latent attention the "keys" are latents, and the "values" RoPE keys.
    """
    if not 0 < min(widths) <= max(widths) <= MOST_HEAD_WIDTH or heads[0] != heads[1]:
        return None, None
    # A sliding layer may hold two bases for as long as it lives.
    if sliding_window < max(EARLIEST_FIT, 4 * max(widths), recipe.window + PAGE):
        return None, None
    if is_latent and recipe.value_bits != "exact":
        return recipe.key_layout(widths[0]), recipe.key_layout(widths[1], BLIND_KEY_BITS)
    if recipe.is_allotted:
        pairs = zip(widths, allotted.METHODS, strict=True)
        keys, values = (Layout(width, (0,) * (padded(width) // CHUNK), method) for width, method in pairs)
        return keys, values
    return recipe.key_layout(widths[0], extra_key_bits), recipe.value_layout(widths[1])


def mean_pages(recipe: Recipe) -> int:
    """How many pages of allotted keys share a mean, if they are packed together."""
    return 2 if recipe.mean_bits < _SHARING_BITS else 1


def packing_length(recipe: Recipe, width: int, end: int) -> int:
    """The length at which a row that is packed up to `end` packs again."""
    next_page = (end // PAGE + 1) * PAGE + recipe.window
    return next_page if end else max(next_page, min(max(4 * width, EARLIEST_FIT), LATEST_FIT))


def packing_end(recipe: Recipe, length: int) -> int:
    return (length - recipe.window) // PAGE * PAGE


def slack(tokens: int, is_fixed: bool) -> int:
    """Room beyond `tokens` in a window that packing does not empty. Replays are interrupted whenever it runs out."""
    return PAGE if is_fixed else max(tokens // 16, min(tokens // 4, 14), 8)


def capacity(recipe: Recipe, tokens: int, packs: bool, is_packed: bool, is_fixed: bool, is_lean: bool = False) -> int:
    """Of a side's window that must hold so many. No step may follow a prompt, so its window `is_lean`."""
    if packs and is_packed:
        usual = max(tokens, recipe.window + PAGE)
        return min(usual, tokens + slack(0, is_fixed)) if is_lean and not is_fixed else usual
    if packs and not is_fixed and tokens >= 190:
        return tokens + max(tokens // 64, 8)  # From 200 tokens on, this and the log add only a twentieth at width 128.
    return tokens + slack(tokens, is_fixed)


def first_log_size(recipe: Recipe, width: int, tokens: int) -> int:
    """For a row that has room for so many, and has not been packed. It logs just the last queries before that."""
    most = max((length := packing_length(recipe, width, 0)) // 16, PIN_QUERIES)
    return min(max(most - (length - tokens) // LOG_SPACING, 0), most, FIT_QUERIES)


def log_size(recipe: Recipe, is_adaptive: bool, tokens: int, until_fit: float = -math.inf) -> int:
    """For a row that will have seen so many real `tokens` by its next packing, and is so many from its next fit."""
    if is_adaptive and until_fit < LOG_SPACING * FIT_QUERIES:
        return min(tokens // LOG_SPACING + 1, FIT_QUERIES)
    return PIN_QUERIES if is_adaptive or recipe.pinned else 0
