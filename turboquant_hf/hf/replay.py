"""Upkeep for a whole cache, and steps that run without the host: compiled, or replayed from a CUDA graph."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from turboquant_hf.policy.schedule import STEP_TOKENS
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.upkeep import upkeep

if TYPE_CHECKING:
    from turboquant_hf.hf.layer import PackedLayer


def is_capturing(layer: Sequences) -> bool:
    return layer.device_type == "cuda" and torch.cuda.is_current_stream_capturing()


def check_capture(layer: "PackedLayer", tokens: int, is_step: bool) -> None:
    if not (is_step and layer.sequences and layer.sequences.fixed and layer.is_compileable):
        raise ValueError(
            f"a CUDA graph can capture only a step of up to {STEP_TOKENS} tokens, "
            "on a cache that has max_cache_len and holds its prompt"
        )
    layer.is_replayed, layer.step_tokens = True, max(layer.step_tokens, tokens)
    # If they are replaced, the graph will find them emptied, and not whatever else has come to lie there.
    layer.captured.add(layer.sequences.fixed)


def due_with(layer: "PackedLayer", peers: Iterable[Any], tokens: int) -> list[Sequences]:
    """The layer, and those of its peers that are about to take the same step and need upkeep too."""
    others = (peer for peer in peers if peer is not layer and getattr(peer, "sequences", None))
    ready = (peer for peer in others if peer.length == layer.length and not (peer.open_call or peer.offloads))
    due = [peer.sequences for peer in ready if not peer.is_replayed and peer.sequences.needs_upkeep(tokens)]
    return [*filter(None, [layer.sequences]), *due]


def read_lengths(layers: Sequence[Sequences]) -> None:
    """Learn how far replays have gone. It waits once for each device."""
    by_device = defaultdict(list)
    for layer in layers:
        by_device[layer.device].append(layer)
    for group in by_device.values():
        for layer, length in zip(
            group, torch.stack([each.device_lengths[0, 0] for each in group]).tolist(), strict=True
        ):
            layer.count([length] * len(layer.rows))
    for layer in layers:
        if layer.length > (limit := min(layer.settings.max_length or 0, *(row.tail.limit for row in layer.rows))):
            raise RuntimeError(
                f"replayed steps have reached {layer.length} tokens where there was room for {limit}, and gave NaN. "
                "Call cache.upkeep() before each replay, and stay within max_cache_len; this cache must be reset()"
            )


def _prepare(layers: Sequence["PackedLayer"], tokens: int) -> None:
    if due := [x.sequences for x in layers if x.sequences and x.sequences.needs_upkeep(tokens)]:
        upkeep(due, tokens)


def between_replays(layers: Sequence["PackedLayer"]) -> None:
    for layer in layers:
        if layer.open_call or layer.assigned:
            layer.settle()
        layer.is_replayed = bool(layer.sequences and layer.sequences.fixed)
    read_lengths([layer.sequences for layer in layers if layer.is_replayed and layer.sequences])
    if held := [layer for layer in layers if layer.is_replayed or (layer.length and not layer.offloads)]:
        _prepare(held, max(layer.step_tokens for layer in held))


def before_compiled_step(layers: Sequence["PackedLayer"], tokens: int) -> None:
    """The graph's other operators never reach a layer, so this one counts their tokens for them."""
    stepping = {layer: layer.sequences for layer in layers if layer.sequences}
    if any(is_capturing(sequences) for sequences in stepping.values()):
        for layer in stepping:
            check_capture(layer, tokens, is_step=True)
        return
    for layer, sequences in stepping.items():
        layer.settle()
        layer.check_room(tokens)
        layer.traced_call = None
        sequences.settings.has_queries |= not sequences.settings.is_blind and layer.model.shows_queries
    _prepare(list(stepping), tokens)
    for sequences in stepping.values():
        sequences.length += tokens
