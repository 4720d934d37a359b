"""Keys and values that a user assigns to a layer, as cache-pruning libraries do."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.nn.functional import pad

from turboquant_hf.kernels.tables import ENDLESS
from turboquant_hf.policy.queries import Observation
from turboquant_hf.storage.pool import bookkeeping
from turboquant_hf.storage.upkeep import upkeep

if TYPE_CHECKING:
    from turboquant_hf.hf.layer import PackedLayer


def _logs(layer: "PackedLayer", keys: Tensor) -> list[Tensor]:
    """The queries that each row has logged, if they can be these keys'."""
    if not (old := layer.sequences) or not old.settings.has_queries:
        return []
    logs = [row.tail.parts.log[0].to(keys.device) for row in old.rows]
    logs = [log[:, log[0].any(-1)] for log in logs]
    fits = len(logs) == len(keys) and all(log.numel() and log.shape[::2] == keys.shape[1::2] for log in logs)
    return logs if fits else []


def _budget(layer: "PackedLayer", keys: Tensor, values: Tensor) -> int:
    """The least that a row was allotted, if that was for tokens like these."""
    old = layer.sequences
    if not old or not old.geometry.is_allotted or layer.mismatch(keys, values):
        return ENDLESS
    return min((segment.budget for row in old.rows if (segment := row.history.segment)), default=ENDLESS)


def adopt(layer: "PackedLayer") -> None:
    """Pack what was assigned, for the same queries. A side that was not is packed anew, from its dequantized tokens."""
    keys, values, gone = layer.keys, layer.values, layer.visible_from()
    if keys is None or values is None or not (keys.numel() or values.numel()):
        return layer.forget()
    if keys.dim() != 4 or values.dim() != 4 or (len(keys), keys.shape[2]) != (len(values), values.shape[2]):
        raise ValueError(
            f"the layer was left with keys {list(keys.shape)} and values {list(values.shape)}; "
            "assign both, as [batch, heads, tokens, width] with the same batch and tokens"
        )
    # What has left a sliding window still counts toward the length.
    if gone and keys.shape[2] != layer.length - gone:
        raise ValueError(f"a full sliding window takes {layer.length - gone} tokens, and was assigned {keys.shape[2]}")
    length, logs, budget = gone + keys.shape[2], _logs(layer, keys), _budget(layer, keys, values)
    layer.check_room(length - layer.length)
    layer.forget()
    sequences = layer.accept(keys, values)
    sequences.settings.oldest, sequences.settings.most_budget = gone, budget
    sequences.learn(has_queries=bool(logs), is_blind=True)
    upkeep([sequences], length)
    sequences.append(pad(keys, (0, 0, gone, 0)), pad(values, (0, 0, gone, 0)))
    with bookkeeping(keys.device):
        for row, log in zip(sequences.rows, logs, strict=False):
            row.tail.parts.log.copy_(log[:, torch.arange(row.tail.shape.log_size, device=log.device) % log.shape[1]])
    layer.finish(Observation(length))
