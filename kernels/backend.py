"""What a back end offers, and which one serves a layer. Each is imported at its first use."""

import os
import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from importlib import import_module
from typing import Protocol

import torch
from torch import Tensor

from turboquant_hf.format.bases import Encoder
from turboquant_hf.format.layout import Layout
from turboquant_hf.kernels.tables import Geometry, Queries, Side, Tables

VARIABLE = "TURBOQUANT_BACKEND"


class Backend(Protocol):
    """`kernels.reference` is the specification. Given fixed `Tables`, no function waits for the device."""

    NAME: str
    # Whether it reads any address. One that does not can replay a step only within `Tables.memory`.
    FOLLOWS_ADDRESSES: bool
    # Whether the host runs ahead of it, so that launches and syncs are dear and work is best done in large batches.
    IS_ASYNCHRONOUS: bool
    # Whose queries `attend` should be given at once, since it keeps a partial result for each query and split.
    MOST_TOKENS: int

    def serves(self, side: Side) -> bool: ...

    def prepare(self, geometry: Geometry, device: torch.device) -> None:
        """Make the constants that steps will need. Nothing that is allocated inside a CUDA graph may outlive it."""

    def split_pages(self, device: torch.device, head_pages: int, tokens: int = 1) -> int:
        """The most pages that a split should have, if all rows and heads have so many, and a call so many tokens."""

    def outruns_sdpa(self, tables: Tables, packed: int, exact: int, queries: int) -> bool:
        """Whether, for a row of so many tokens, `attend` beats dequantizing even for so many queries a KV head."""

    def rounds_to_bytes(self, geometry: Geometry) -> bool:
        """Whether `attend` and `logits` round queries and weights to 8 bits, for an error of about 1%."""

    def append(self, tables: Tables, keys: Tensor, values: Tensor, starts: Tensor | None) -> None:
        """Write tokens, shaped as `Queries.vectors`, into the windows, and advance the lengths."""

    def attend(self, tables: Tables, queries: Queries) -> Tensor:
        """As SDPA with `enable_gqa`, where both sides are packed or neither. A query that sees nothing gets zeros.

        It may count a page's values as their mean, unread, if for each query the page's share of the attention is
        under `Geometry.skip` over the row's count of pages.
        """

    def logits(self, tables: Tables, queries: Queries) -> Tensor:
        """`queries @ keys.mT` for a lockstep batch, unscaled. Positions that are not held get zero."""

    def weighted_sum(self, tables: Tables, weights: Queries) -> Tensor:
        """`weights @ values` for a lockstep batch."""

    def dequantize(self, tables: Tables, side: int, origin: int, first_head: int, out: Tensor) -> None:
        """Write the tokens held from position `origin` on into `out`, [rows, some heads, size, width]."""

    def encode(self, layout: Layout, vectors: Tensor, means: Tensor, encoder: Encoder) -> Tensor:
        """Whole pages [batch, heads, tokens, width], with means [batch, heads, pages, padded], to their words.

        Those are [pages, batch, heads, rows, PAGE], or [pages, batch, 1, `encoder.page_rows`, PAGE] if it has a plan.
        """

    # The rest serve plain vectors, which have no mean and no basis. Their slabs are [pages, rows, PAGE].

    def quantize(self, layout: Layout, z: Tensor, encoder: Encoder) -> Tensor:
        """`encode`, for any number of vectors that are transformed already. It may overwrite them."""

    def unpack(self, layout: Layout, slab: Tensor) -> Tensor:
        """Scaled levels, [tokens, columns] float32."""

    def score(self, layout: Layout, slabs: Sequence[Tensor], count: int, coded: Tensor) -> Tensor:
        """Products of the first `count` scaled levels with queries [n, columns]: [n, count].

        For polar's signs, a query repeats its coordinates.
        """

    def accumulate(self, layout: Layout, slabs: Sequence[Tensor], weights: Tensor) -> Tensor:
        """Sums of the scaled levels under weights [n, count]: [n, columns]."""


def load(name: str) -> Backend:
    if name == "triton":
        from turboquant_hf.kernels import gpu

        return gpu
    if name == "cpu":
        from turboquant_hf.kernels import cpu

        return cpu
    if name == "reference":
        from turboquant_hf.kernels import reference

        return reference
    raise ValueError(f"{VARIABLE} must be 'triton', 'cpu' or 'reference', not {name!r}")


@cache
def _triton_starts(device: torch.device) -> bool:
    try:
        import_module("turboquant_hf.kernels.gpu.start").start(device)
    # Triton has no error class for a missing compiler, header or driver library: each raises something else.
    except Exception as error:
        # These are faults of the moment and not of the installation, and a slower back end would only hide them.
        if isinstance(error, MemoryError | torch.AcceleratorError) or "out of memory" in str(error):
            raise
        warnings.warn(
            f"Triton cannot start, so packed attention runs in plain PyTorch, which is slower. "
            f"{type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=1,
        )
        return False
    return True


def backend_for(device: torch.device, sides: Iterable[Side] = ()) -> Backend:
    """The device's own back end, or the one that the environment names. What that cannot serve gets the reference."""
    if not (name := os.environ.get(VARIABLE, "").strip().lower()):
        has_triton = device.type == "cuda" and _triton_starts(device)
        name = "cpu" if device.type == "cpu" else "triton" if has_triton else "reference"
    elif name == "cpu" and device.type != "cpu":
        raise ValueError(f"{VARIABLE}=cpu cannot read tensors on {device}")
    backend = load(name)
    return backend if all(map(backend.serves, sides)) else load("reference")
