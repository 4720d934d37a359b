"""Which layers end a prompt together.

Packing takes hundreds of operations, whatever their size. So after a short prompt a layer waits for its next peers.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from turboquant_hf.policy.queries import Observation
from turboquant_hf.storage import upkeep

if TYPE_CHECKING:
    from turboquant_hf.hf.layer import PackedLayer


def among(peers: Sequence[Any]) -> list["PackedLayer"]:
    return [peer for peer in peers if getattr(peer, "is_waiting", False)]


def may_wait(layer: "PackedLayer", seen: Observation, peers: Sequence[Any]) -> bool:
    """Not if it is the last to run, nor if its prompt would fill the reserve that the others' pages need."""
    assert layer.sequences
    running = (x for index, x in enumerate(peers[: layer.model.depth]) if index not in layer.model.cross_layers)
    packing = [x for x in running if hasattr(x, "sequences")]
    if layer not in packing[:-1] or layer.sequences.fixed:
        return False
    return len(among(peers)) + 1 < upkeep.most_at_once(layer.sequences, seen)


def finish(layers: Sequence["PackedLayer"]) -> None:
    """End their open calls."""
    prompts = {x.sequences: x.open_call for x in layers if x.sequences and x.open_call}
    for layer in layers:
        layer.open_call, layer.is_waiting = None, False
    upkeep.finish(prompts)
    for layer in layers:
        if layer.offloads:
            layer.offload()
