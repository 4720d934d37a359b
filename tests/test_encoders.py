"""Each back end's encoder against the reference."""

import pytest
import torch
from backends import LAYOUTS, encoder_of
from helpers import error

from turboquant_hf import Recipe
from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.kernels import reference


def levels_of(layout, encoder, words):
    """[heads * PAGE, columns], of one page of one row."""
    if encoder.plan is None:
        return reference.unpack(layout, words.flatten(0, 2))
    rows = words[0, 0, 0, layout.method.code_rows(encoder.plan[0])]
    return layout.method.scaled_levels(encoder.plan[0], rows, torch.float32).flatten(0, 1)


@pytest.mark.parametrize("name", [name for name in LAYOUTS if "polar" not in name])  # which the reference encodes
@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
def test_encode_writes_float64s_codes(backend, name):
    recipe, width = LAYOUTS[name]
    layer = backend.layer(recipe, width, batch=1)
    for side in (KEYS, VALUES):
        layout, encoder = encoder_of(layer, side)
        vectors, means = (
            backend.randn(1, PAGE, 2, width).transpose(1, 2).bfloat16(),
            backend.randn(1, 2, 1, layout.padded),
        )
        vectors[0, 0, 3] = (means := means.bfloat16())[0, 0, 0, :width]  # encodes a zero vector
        actual = backend.kernels.encode(layout, vectors, means, encoder)
        expected = reference.encode(layout, vectors, means, encoder._replace(matrix=encoder.matrix.double()))
        # A coordinate on a cell's edge may round either way.
        decoded, wanted = (levels_of(layout, encoder, words) for words in (actual, expected))
        assert (decoded != wanted).any(-1).float().mean() < 0.04
        assert error(decoded, wanted) < 0.02 and not decoded[3].any()


@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
@pytest.mark.parametrize("recipe", ["extreme", Recipe(3, 3)], ids=["allotted", "stated"])
def test_encode_gives_each_row_and_page_its_own_basis_and_mean(backend, recipe):
    layout, encoder = encoder_of(backend.layer(recipe, 32), KEYS)
    operands = (layout, backend.randn(2, 2, 2 * PAGE, 32), backend.randn(2, 2, 2, 32).bfloat16(), encoder)
    assert (backend.kernels.encode(*operands) != reference.encode(*operands)).float().mean() < 2e-3
