"""The kernels in plain PyTorch: the specification, and the back end of devices that have no other.

`backend.Backend` documents them. Given float64 operands, they compute in float64.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from turboquant_hf.format.bases import Encoder
from turboquant_hf.format.layout import KEYS, PAGE, VALUES, Layout
from turboquant_hf.kernels.reference.softmax import masked, softened, weights_of
from turboquant_hf.kernels.reference.tokens import BLOCK, Layer
from turboquant_hf.kernels.tables import Geometry, Queries, Side, Tables, blank_page

NAME = "torch"
FOLLOWS_ADDRESSES = False
IS_ASYNCHRONOUS = True
MOST_TOKENS = 64


def serves(side: Side) -> bool:
    return True


def prepare(geometry: Geometry, device: torch.device) -> None:
    geometry.constants(device)
    for _, _, dtype, layout in geometry.sides:
        if layout and not layout.method.is_allotted:
            layout.method.levels(
                layout, blank_page(layout, device).mT.contiguous(), torch.promote_types(dtype, torch.float32)
            )


def split_pages(device: torch.device, head_pages: int, tokens: int = 1) -> int:
    return max(head_pages, 1)


def rounds_to_bytes(geometry: Geometry) -> bool:
    return False


def outruns_sdpa(tables: Tables, packed: int, exact: int, queries: int) -> bool:
    return False


def _lockstep(layer: Layer, vectors: Tensor, tokens: int, starts: Tensor | None) -> tuple[Tensor, Tensor]:
    """A ragged batch with each row padded to `tokens`, and each row's own count."""
    if starts is None:
        return vectors, torch.full_like(layer.lengths, tokens)
    index = (starts[:-1, None] + layer.arange(tokens)).clamp_max(vectors.shape[2] - 1)
    return vectors[0][:, index].transpose(0, 1), starts.diff()[:, None, None]


def _grouped(layer: Layer, side: int, x: Tensor) -> Tensor:
    """[rows, query heads, queries, n] to [rows, heads, queries of the group, n], in float32 or wider."""
    heads = layer.tables.geometry.sides[side].heads
    return x.reshape(len(x), heads, -1, x.shape[3]).to(torch.promote_types(x.dtype, torch.float32))


def _columns(positions: Tensor, origin: int, size: int) -> Tensor:
    """[rows, heads or 1, tokens]. What is not in the span goes to a spare column just past it."""
    columns = positions.flatten(2) - origin
    return columns.where((columns >= 0) & (columns < size), size)


def append(tables: Tables, keys: Tensor, values: Tensor, starts: Tensor | None) -> None:
    layer = Layer(tables)
    (keys, counts), (values, _) = (_lockstep(layer, x, x.shape[2], starts) for x in (keys, values))
    layer.append((keys, values), counts)


def _logits(layer: Layer, query: Tensor, origin: int, size: int) -> Tensor:
    rows = _grouped(layer, KEYS, query)
    out = rows.new_zeros(*rows.shape[:3], size + 1)

    def place(positions: Tensor, scores: Tensor) -> None:
        out.scatter_(3, _columns(positions, origin, size)[:, :, None].expand_as(scores), scores)

    # Queries go into the keys' coordinates; keys never come out of them.
    for positions, levels, basis, mean in layer.packed(KEYS, rows.dtype):
        scores = rows[:, :, None] @ basis.mT @ levels.mT + rows[:, :, None] @ mean.mT
        place(positions, scores.transpose(2, 3).flatten(3))
    positions, exact = layer.exact(KEYS)
    place(positions, rows @ exact.to(rows.dtype).mT)
    return out[..., :size].reshape(*query.shape[:3], size)


def _weighted_sum(layer: Layer, weights: Tensor, origin: int) -> Tensor:
    rows, size = pad(_grouped(layer, VALUES, weights), (0, 1)), weights.shape[3]

    def columns_of(positions: Tensor) -> Tensor:
        return _columns(positions, origin, size)[:, :, None].expand(*rows.shape[:3], -1)

    positions, exact = layer.exact(VALUES)
    out = rows.gather(3, columns_of(positions)) @ exact.to(rows.dtype)
    rows.scatter_(3, columns_of(positions), 0)
    for positions, levels, basis, mean in layer.packed(VALUES, rows.dtype):
        shares = rows.gather(3, columns_of(positions)).unflatten(3, (-1, PAGE)).transpose(2, 3)
        out += (shares @ levels @ basis + shares.sum(4, keepdim=True) * mean).sum(2)
    return out.reshape(*weights.shape[:3], -1)


def _note(layer: Layer, queries: Queries, query: Tensor, counts: Tensor, seen: Tensor | None) -> None:
    layer.note(_grouped(layer, KEYS, query).unflatten(2, (-1, queries.tokens)) * queries.scale, counts, seen)


def logits(tables: Tables, queries: Queries) -> Tensor:
    layer, query = Layer(tables), queries.vectors
    if queries.notes:
        _note(layer, queries, query, torch.full_like(layer.lengths, queries.tokens), None)
    return _logits(layer, query, queries.origin, queries.size).to(query.dtype)


def weighted_sum(tables: Tables, weights: Queries) -> Tensor:
    return _weighted_sum(Layer(tables), weights.vectors, weights.origin).to(weights.vectors.dtype)


def attend(tables: Tables, queries: Queries) -> Tensor:
    """Unlike the others, this back end skips no page, and also attends where only one side is packed."""
    layer, (_, tokens, origin, size, scale, mask, starts, notes, softcap, sinks) = Layer(tables), queries
    query, counts = _lockstep(layer, queries.vectors, tokens, starts)
    scores = softened(_logits(layer, query, origin, size) * scale, softcap)
    own = (layer.lengths - counts + layer.arange(tokens))[..., None]  # each new token's position
    earliest, last = (
        (own, own) if starts is not None else ((layer.lengths - counts)[..., None], layer.lengths[..., None] - 1)
    )
    positions = layer.arange(origin, origin + size)
    scores.masked_fill_((positions <= earliest - tables.geometry.sliding_window) | (positions > last), -torch.inf)
    seen = torch.ones_like(own[..., 0], dtype=torch.bool)
    if mask is not None:
        scores = masked(scores, mask)
    if mask is not None and notes:
        entries = mask[:, :1, :tokens].take_along_dim((own - origin).clamp(0, size - 1), 3)[..., 0]
        seen = entries if mask.dtype == torch.bool else entries > -1e4
    if notes:
        _note(layer, queries, query, counts, seen)
    out = _weighted_sum(layer, weights_of(scores, sinks), origin).to(query.dtype)
    if starts is None:
        return out
    index = layer.arange(queries.vectors.shape[2])
    rows = torch.searchsorted(starts, index, right=True) - 1
    return out[rows, :, index - starts[rows]].transpose(0, 1)[None]


def dequantize(tables: Tables, side: int, origin: int, first_head: int, out: Tensor) -> None:
    layer, heads, size = Layer(tables), range(first_head, first_head + out.shape[1]), out.shape[2]
    spacious = pad(out, (0, 0, 0, 1))

    def place(positions: Tensor, vectors: Tensor) -> None:
        spacious.scatter_(2, _columns(positions, origin, size)[..., None].expand_as(vectors), vectors.to(out.dtype))

    for positions, levels, basis, mean in layer.packed(side, torch.promote_types(out.dtype, torch.float32), heads):
        place(positions, (levels @ basis + mean).flatten(2, 3))
    place(*layer.exact(side, heads))
    out.copy_(spacious[:, :, :size])


def transform(vectors: Tensor, means: Tensor, encoder: Encoder) -> Tensor:
    """`(vectors - means) @ encoder.matrix`, the first step of `encode`."""
    width, dtype = vectors.shape[3], encoder.matrix.dtype
    centred = vectors.to(dtype, copy=True, memory_format=torch.contiguous_format)
    centred.unflatten(2, (-1, PAGE)).sub_(means[..., None, :width].to(dtype))
    return centred @ encoder.matrix[..., :width, :]


def quantize(layout: Layout, z: Tensor, encoder: Encoder) -> Tensor:
    words = pad(layout.method.quantize(layout, z, encoder), (0, 0, 0, -z.shape[2] % PAGE))
    return words.unflatten(2, (-1, PAGE)).permute(2, 0, 1, 4, 3).contiguous()


def encode(layout: Layout, vectors: Tensor, means: Tensor, encoder: Encoder) -> Tensor:
    return quantize(layout, transform(vectors, means, encoder), encoder)


def unpack(layout: Layout, slab: Tensor) -> Tensor:
    return layout.method.levels(layout, slab.mT.contiguous().flatten(0, 1), torch.float32)


def _blocks(layout: Layout, slabs: Sequence[Tensor], count: int) -> Iterator[tuple[slice, Tensor]]:
    done = 0
    for words in (block for slab in slabs for block in slab.split(BLOCK)):
        levels = unpack(layout, words)[: count - done]
        yield slice(done, done := done + len(levels)), levels


def score(layout: Layout, slabs: Sequence[Tensor], count: int, coded: Tensor) -> Tensor:
    return torch.cat([coded @ levels.mT for _, levels in _blocks(layout, slabs, count)], 1)


def accumulate(layout: Layout, slabs: Sequence[Tensor], weights: Tensor) -> Tensor:
    total = weights.new_zeros(len(weights), layout.columns)
    for tokens, levels in _blocks(layout, slabs, weights.shape[1]):
        total += weights[:, tokens] @ levels
    return total
