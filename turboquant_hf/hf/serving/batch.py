"""One forward pass over many requests: a launch a layer for all that take a step, and then each block of a prompt."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from turboquant_hf.format.layout import VALUES
from turboquant_hf.hf.lazy import Manner
from turboquant_hf.hf.serving.requests import Request, take_block
from turboquant_hf.kernels.tables import Queries, Tables
from turboquant_hf.storage.pool import bookkeeping
from turboquant_hf.storage.sequences import Sequences


class Piece(NamedTuple):
    """What a request adds in this pass."""

    request: Request
    past: int
    tokens: range  # among the pass's
    is_step: bool  # or else a block of its prompt
    prefix: dict[int, Sequences] | None  # that it completes; see `Memory.end_block`


class Steps:
    """The requests that take a step. Their tables last until one of them joins, leaves or has upkeep."""

    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.tables: list[Tables] = []
        self.longest = 0

    def prepare(self, pieces: Sequence[Piece]) -> None:
        requests = [piece.request for piece in pieces]
        if requests != self.requests or any(piece.past >= piece.request.due for piece in pieces):
            self.requests, self.tables = requests, []
            for piece in pieces:
                piece.request.prepare_step(piece.past)
            for layers in zip(*(request.layers for request in requests), strict=True):
                heads, device = layers[0].forms[VALUES].heads, layers[0].device
                with bookkeeping(device):
                    lengths = torch.tensor([[x.past] * heads for x in pieces], device="cpu").to(
                        device, non_blocking=True
                    )
                self.tables.append(layers[0].tables_for([layer.rows[0] for layer in layers], lengths))
        self.longest = max((piece.past + 1 for piece in pieces), default=0)

    def attend(self, index: int, query: Tensor, keys: Tensor, values: Tensor, manner: Manner) -> Tensor:
        """All are [1, heads, requests, width]."""
        tables, backend = self.tables[index], self.requests[0].layers[index].backend
        backend.append(tables, keys.transpose(0, 2), values.transpose(0, 2), None)
        own = (manner.scale, None, None, True, manner.softcap, manner.sinks)
        return backend.attend(tables, Queries(query.transpose(0, 2), 1, 0, self.longest, *own)).transpose(0, 2)


class Batch:
    def __init__(self, pieces: Sequence[Piece], steps: Steps) -> None:
        self.steps, self.blocks = steps, [piece for piece in pieces if not piece.is_step]
        self.request = pieces[0].request  # any one
        steps.prepare(stepping := [piece for piece in pieces if piece.is_step])
        self.places = [piece.tokens.start for piece in stepping]
        for piece in self.blocks:
            piece.request.due = 0

    def attend(self, index: int, query: Tensor, keys: Tensor, values: Tensor, manner: Manner) -> Tensor:
        if not self.blocks:
            return self.steps.attend(index, query, keys, values, manner)
        out = query.new_empty(*query.shape[:3], values.shape[3])
        if self.places:
            own = [x[:, :, self.places] for x in (query, keys, values)]
            out[:, :, self.places] = self.steps.attend(index, own[0], own[1], own[2], manner)
        for request, _, tokens, _, prefix in self.blocks:
            layer, span = request.layers[index], slice(tokens.start, tokens.stop)
            out[:, :, span] = take_block(layer, query[:, :, span], keys[:, :, span], values[:, :, span], manner)
            if prefix is not None and index in prefix:
                layer.share(prefix[index])  # another request has computed the same
            elif prefix is not None:
                prefix[index] = copy.deepcopy(layer)
        return out


@dataclass
class LayerCall:
    """A `lazy.Source` for one layer of a batch."""

    batch: Batch
    layer: int
    keys: Tensor
    values: Tensor

    fuses = is_served = True
    presumes_mask = False

    def filled(self, size: int) -> bool:
        return False

    def attend(self, query: Tensor, mask: Tensor | None, manner: Manner) -> Tensor:
        if mask is not None:
            self._refuse()
        unfolded = query.reshape(1, -1, self.keys.shape[2], query.shape[3])
        return self.batch.attend(self.layer, unfolded, self.keys, self.values, manner).reshape(*query.shape[:3], -1)

    def _refuse(self, *args: object) -> NoReturn:
        raise ValueError(
            "this model's attention is of a kind that continuous batching cannot serve from a packed cache"
        )

    product = dense = _refuse
