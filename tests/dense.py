"""A dense model of a layer's bytes. It reads the rows as the format defines them, and never a table."""

import torch

from turboquant_hf.format.allotted import Record
from turboquant_hf.format.bases import plain_basis
from turboquant_hf.format.layout import PAGE
from turboquant_hf.storage.tails import Tails


def decode_run(layer, run, side):
    layout, frame = layer.geometry.sides[side].layout, run.segment.frames[side]
    means = frame.mean.tensor.expand(run.pages, -1, -1) if frame.mean else run.means[side].tensor
    means = means if frame.mean else means.repeat_interleave(layer.settings.mean_pages(layer.geometry), 0)[: run.pages]
    pages = means[:, :, None].double().expand(-1, -1, PAGE, -1)
    if layout.method.is_allotted and not run.segment.is_blank:
        record = Record.of(frame.basis.tensor, layout.padded)
        words = run.codes[side].tensor[:, 0, layout.method.code_rows(record.plan)]
        pages = pages + layout.method.scaled_levels(record.plan, words, torch.float64) @ record.matrix(torch.float64)
    elif not run.segment.is_blank:
        basis = frame.basis.tensor if frame.basis else plain_basis(layout, layer.geometry.seed, layer.device).matrix
        pages = (
            pages + layout.method.levels(layout, run.codes[side].tensor.mT.contiguous(), torch.float64) @ basis.double()
        )
    return pages.transpose(0, 1).flatten(1, 2)[..., : layout.width]


def decode(layer, side):
    """Each row's tokens in float64, [heads, length, width], with NaN for those that a sliding window has dropped."""
    heads, width, _, layout = layer.geometry.sides[side]
    rows = []
    for row, length in zip(layer.rows, layer.lengths, strict=True):
        dense = torch.full((heads, length + PAGE, width), torch.nan, dtype=torch.float64, device=layer.device)
        for page, run in row.history.placed() if layout else ():
            dense[:, page * PAGE : (page + run.pages) * PAGE] = decode_run(layer, run, side)
        tail = Tails.of([row.tail], length)
        dense[:, tail.starts[side] : length] = tail.recent(side, tail.starts[side], length)[0]
        pinned = torch.cat([*tail.refined(side), tail.parts[side]], 2)[0]
        for head, slot in (tail.parts.pins[0] >= 0).nonzero().tolist() if layout else ():
            dense[head, tail.parts.pins[0, head, slot]] = pinned[head, slot].double()
        rows.append(dense[:, :length])
    return rows


def sdpa_by_row(query, keys, values, counts, scale, window):
    """Causal attention for a ragged batch [1, query heads, all new tokens, width]."""
    outputs = []
    for own, row_keys, row_values, count in zip(query[0].split(counts, 1), keys, values, counts, strict=True):
        first = max(row_keys.shape[1] - count - window + 1, 0)
        positions = torch.arange(first, row_keys.shape[1], device=query.device)
        distance = positions[len(positions) - count :, None] - positions
        operands = (x[None].double() for x in (own, row_keys[:, first:], row_values[:, first:]))
        mask = (distance >= 0) & (distance < window)
        outputs += (
            [torch.nn.functional.scaled_dot_product_attention(*operands, mask, scale=scale, enable_gqa=True)]
            if count
            else []
        )
    return torch.cat(outputs, 2)
