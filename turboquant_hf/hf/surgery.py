"""Keys and values that a user assigns to a layer, as cache-pruning libraries do."""

from dataclasses import replace

from torch import Tensor
from torch.nn.functional import pad

from turboquant_hf.store import Store


def rebuilt(old: Store, keys: Tensor, values: Tensor) -> Store:
    """A store of these tokens [batch, heads, tokens, width] in place of `old`'s, packed for the same queries."""
    if keys.dim() != 4 or values.dim() != 4 or (len(keys), keys.shape[2]) != (len(values), values.shape[2]):
        raise ValueError(
            f"the layer was left with keys {list(keys.shape)} and values {list(values.shape)}; "
            "assign both, as [batch, heads, tokens, width] with the same batch and tokens"
        )
    # What has left a sliding window still counts toward the length.
    gone = old.visible_from(old.length)
    if gone and keys.shape[2] != old.length - gone:
        raise ValueError(f"a full sliding window takes {old.length - gone} tokens, and was assigned {keys.shape[2]}")
    length = gone + keys.shape[2]
    # The log's positions only say which queries were padding, so they all move to the last token.
    entries = [
        (query, range(length - 1, length))
        for kept, _ in old.queries.entries
        if (*kept.shape[:2], kept.shape[4], kept.device) == (*keys.shape[:2], keys.shape[3], keys.device)
        for query in kept.split(1, 3)
    ]
    store = Store(old.recipe, old.sliding_window, old.reserve, old.latent, blind=True)
    store.queries = replace(old.queries, entries=entries)
    store.append(*(pad(x, (0, 0, gone, 0)) for x in (keys, values)))
    store.settle()
    store.evict()
    return store
