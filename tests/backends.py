"""Layers for kernel tests, and checks of a back end against float64 on the same bytes."""

from dataclasses import replace

import pytest
import torch
from dense import decode
from helpers import DEVICE, error

from turboquant_hf import Recipe
from turboquant_hf.format.bases import Basis, encoder_for, plain_basis
from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.kernels.backend import load
from turboquant_hf.kernels.tables import Queries
from turboquant_hf.policy.queries import Observation
from turboquant_hf.storage import attention
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.tails import Tails
from turboquant_hf.storage.upkeep import finish, upkeep

TOLERANCE = {"reference": 1e-5, "cpu": 1e-5, "gpu": 2e-3}  # the GPU's products take fp16 operands
LAYOUTS = {
    "default-128": ("default", 128),
    "default-72": ("default", 72),
    "extreme-64": ("extreme", 64),
    "six-bits": (Recipe(bits=6), 48),
    "stated-128": (Recipe(3, 3), 128),
    "qjl-fitted": (Recipe(key_bits=[3, 2], key_signs="qjl"), 32),
    "paper-48": ("paper", 48),
    "paper-2.5": ("paper-2.5", 64),
    "polar-80": ("polar", 80),
    "polar-wide": (Recipe(method="polar", key_bits=5, value_bits=1, key_signs="none"), 32),
    "every-width": (Recipe(key_bits=[8, 7, 6, 5], value_bits=[7, 5, 2, 1], key_signs="none"), 64),
    "wide-tables": (Recipe(method="published", key_bits=[8, 5], value_bits=[6, 4], key_signs="none"), 32),
}


def poison(layer):
    """Every unused slot becomes NaN."""
    for row, length in zip(layer.rows, layer.lengths, strict=True):
        tail = Tails.of([row.tail], length)
        for side, form in enumerate(layer.forms):
            tail.parts[side][:, :, tail.shape.pinned(side) + length - tail.starts[side] :] = torch.nan
            if form.packs:
                tail.parts[side][:, :, : tail.shape.pins][tail.parts.pins[..., tail.shape.refined :] < 0] = torch.nan
            if form.packs and row.history.end % PAGE:
                row.history.runs[-1].codes[side].tensor[..., row.history.end % PAGE :] = 0x7FC1


class Backend:
    def __init__(self, name):
        if name == "gpu":
            pytest.importorskip("triton")
        self.kernels = load("triton" if name == "gpu" else name)
        self.device, self.tolerance = "cpu" if name == "cpu" else DEVICE, TOLERANCE[name]

    def randn(self, *shape):
        return torch.randn(shape).to(self.device)

    def tokens(self, batch, count, width):
        """Channels differ in size, and more so in the second head, so that every width gets allotted."""
        sizes = torch.stack([torch.logspace(0, -fall, width) for fall in (0.5, 2)])[:, None]
        return self.randn(batch, 2, count, width) * sizes.to(self.device) + 1

    def layer(
        self,
        recipe,
        width,
        length=None,
        dtype=torch.float32,
        batch=2,
        size=1.0,
        pieces=1,
        value_width=None,
        skip=0,
        **settings,
    ):
        """A layer whose last page is partly filled, and whose unused slots are all NaN."""
        widths = (width, value_width or width)
        length, layer = length or max(4 * max(widths), 256) + 150, None
        for _ in range(pieces):
            keys, values = (self.tokens(batch, length // pieces, n).mul(size).to(dtype) for n in widths)
            layer = layer or Sequences.like(
                Settings(replace(Recipe.load(recipe), skip=skip), has_queries=True, **settings), keys, values
            )
            self.prompt(layer, keys, values)
        layer.crop([layer.rows[0].history.end - 37] * batch)
        upkeep([layer], 45)
        layer.append(keys[:, :, :45], values[:, :, :45])
        poison(layer)
        return layer

    def prompt(self, layer, keys, values, marks=None):
        upkeep([layer], tokens := keys.shape[2])
        layer.append(keys, values)
        finish({layer: Observation(tokens, self.randn(len(keys), 2, 1, tokens, keys.shape[3]), 0.3, marks)})

    def close(self, actual, expected, tolerance=0):
        tolerance = max(tolerance, self.tolerance)
        assert error(actual, expected) < tolerance
        assert (actual - expected).abs().max() < 4 * tolerance * expected.abs().max()

    def check_attention(self, layer, query, mask=None, scale=0.3, tolerance=0, tables=None):
        origin = layer.settings.visible_from(layer.length - 1)
        keys, values = (torch.stack(decode(layer, side))[:, :, origin:] for side in (KEYS, VALUES))
        bias = mask if mask is None or mask.dtype == torch.bool else mask.double()
        expected = torch.nn.functional.scaled_dot_product_attention(
            query.double(), keys, values, bias, scale=scale, enable_gqa=True
        )
        queries = Queries(query, 1, origin, layer.length - origin, scale, mask)
        actual = attention.attend(self.kernels, tables or layer.tables, queries)[0]
        assert actual.dtype == query.dtype
        self.close(actual, expected, tolerance)
        return actual

    def check_reading(self, layer, tables=None):
        """Every kernel that reads pages, for three query heads a group."""
        origin, tables = layer.settings.visible_from(layer.length - 1), tables or layer.tables
        keys, values = (torch.stack(decode(layer, side))[:, :, origin:] for side in (KEYS, VALUES))
        batch, heads, size, width = keys.shape
        query, weights = self.randn(batch, heads, 3, width), self.randn(batch, heads, 3, size) * 50
        self.check_attention(layer, query.view(batch, -1, 1, width), tables=tables)
        self.close(self.kernels.logits(tables, Queries(query, 1, origin, size)), query.double() @ keys.mT)
        self.close(self.kernels.weighted_sum(tables, Queries(weights, 1, origin, size)), weights.double() @ values)
        self.close(attention.dequantize(self.kernels, tables, KEYS, origin, size, True), keys)
        self.kernels.dequantize(tables, VALUES, origin, 1, out := self.randn(*values[:, 1:].shape))
        self.close(out, values[:, 1:])


def encoder_of(layer, side):
    """Each row's."""
    layout, segments = layer.geometry.sides[side].layout, [row.history.segment for row in layer.rows]
    frames = [segment.frames[side] for segment in segments]
    bases = [(x.basis.tensor, x.importance.tensor) if x.basis else plain_basis(layout, 0, layer.device) for x in frames]
    basis = Basis(*map(torch.stack, zip(*bases, strict=True)))
    return layout, encoder_for(layout, basis, max(segment.page_rows[side] for segment in segments))
