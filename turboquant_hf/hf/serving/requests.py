"""One request's tokens in every layer. Nothing here sees another request, so none can change what this one stores."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from turboquant_hf.format.layout import KEYS, PAGE
from turboquant_hf.format.notes import SEEN
from turboquant_hf.hf.lazy import Manner
from turboquant_hf.kernels.tables import Queries
from turboquant_hf.policy.queries import Observation
from turboquant_hf.storage import attention
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.upkeep import finish, upkeep


def take_block(layer: Sequences, query: Tensor, keys: Tensor, values: Tensor, manner: Manner) -> Tensor:
    """Append some of a prompt to a layer of one row, attend causally, and pack."""
    tokens, window = keys.shape[2], layer.settings.sliding_window
    upkeep([layer], tokens)
    origin = layer.settings.visible_from(layer.length)
    layer.append(keys, values)
    size = layer.length - origin
    mask = query.new_ones(1, 1, tokens, size, dtype=torch.bool).tril_(size - tokens)
    if window < size:
        mask.triu_(size - tokens - window + 1)
    queries = Queries(query, tokens, origin, size, manner.scale, mask, softcap=manner.softcap, sinks=manner.sinks)
    out, _ = attention.attend(layer.backend, layer.call_tables(tokens), queries)
    marks = query.new_full((1, tokens), SEEN, dtype=torch.int16)
    finish({layer: Observation(tokens, query.unflatten(1, (layer.forms[KEYS].heads, -1)), manner.scale, marks)})
    return out


class Request:
    def __init__(self, layers: Sequence[Sequences]) -> None:
        self.layers = layers
        self.due = 0  # the length up to which steps need no upkeep

    def count(self, length: int) -> None:
        """Steps run on the batch's tables, and tell these layers nothing."""
        for layer in self.layers:
            layer.count([length])

    def prepare_step(self, length: int) -> None:
        """Until it is packed it gets up to a page of room, since each change costs the whole batch its tables."""
        if length < self.due:
            return
        self.count(length)
        ends = (min(layer.packing_length(layer.rows[0]), layer.settings.sliding_window) for layer in self.layers)
        upkeep(self.layers, min(max(min(ends) - length, 1), PAGE))
        self.due = min(layer.due for layer in self.layers)

    def fork(self, length: int) -> "Request":
        self.count(length)
        return Request(copy.deepcopy(self.layers))
