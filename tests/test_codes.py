"""Codebooks, rotations and packing."""

import numpy as np
import pytest
import torch

from turboquant_hf import Recipe, build_lloyd_max_codebook, generate_rotation_matrix
from turboquant_hf.format.codebooks import curve_levels, sphere_levels
from turboquant_hf.format.codes import pack_codes, unpack_codes
from turboquant_hf.format.layout import spread_bits
from turboquant_hf.format.rotations import HadamardRotation


@pytest.mark.parametrize("bits", range(1, 9))
def test_codes_form_one_little_endian_bit_stream(bits):
    codes = torch.randint(2**bits, (5, 48))
    words = pack_codes(codes, bits)
    assert words.shape == (5, 3 * bits)
    for row, packed in zip(codes.tolist(), words, strict=True):
        stream = sum(code << (i * bits) for i, code in enumerate(row))
        assert int.from_bytes(packed.numpy().astype("<i2").tobytes(), "little") == stream
    assert torch.equal(unpack_codes(words, bits).long(), codes)


@pytest.mark.parametrize("dimension", [2, 3, 16, 128])
def test_levels_are_the_centroids_of_real_coordinates(dimension):
    samples = torch.nn.functional.normalize(torch.randn(2_000_000 // dimension, dimension), dim=1).flatten()
    levels = build_lloyd_max_codebook(dimension, 3)
    cells = torch.bucketize(samples, (levels[1:] + levels[:-1]) / 2)
    centroids = torch.stack([samples[cells == cell].mean() for cell in range(8)])
    torch.testing.assert_close(centroids, levels, atol=0.005 * dimension**-0.5, rtol=0)


@pytest.mark.parametrize(("bits", "excess"), [(1, 1.001), (2, 1.002), (3, 1.02), (4, 1.07), (5, 1.13), (8, 1.5)])
def test_the_formula_is_close_to_lloyd_max(bits, excess):
    samples = torch.distributions.Normal(0.0, 1.0).icdf((torch.arange(10**6).double() + 0.5) / 10**6).numpy()

    def distortion(levels):
        return np.mean((samples - levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, samples)]) ** 2)

    assert distortion(curve_levels(bits)) < excess * distortion(sphere_levels(10**6, bits) * 1000)


@pytest.mark.parametrize("width", [1, 7, 72, 128])
def test_rotations_are_orthogonal_seeded_and_leave_global_state_alone(width):
    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    rotation = generate_rotation_matrix(width, seed=3)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(width))
    assert torch.equal(rotation, generate_rotation_matrix(width, seed=3))
    assert width == 1 or not torch.equal(rotation, generate_rotation_matrix(width, seed=4))
    assert torch.equal(before[0], torch.get_rng_state()) and (before[1] == np.random.get_state()[1]).all()


@pytest.mark.parametrize("width", [16, 80, 128, 2048])
def test_hadamard_rotation_is_orthogonal(width):
    rotation, x = HadamardRotation(width, 0), torch.randn(4, width)
    torch.testing.assert_close(rotation.forward(x) @ rotation.forward(x).T, x @ x.T, atol=2e-3, rtol=1e-4)
    torch.testing.assert_close(rotation.backward(rotation.forward(x)), x)


def test_shares_keep_their_average_at_any_width():
    assert spread_bits([4, 2, 2, 2], 128) == (4, 4, 2, 2, 2, 2, 2, 2)
    assert spread_bits([4, 2, 2, 2], 96) == (4, 3, 2, 2, 2, 2)
    assert spread_bits([3], 72) == (3,) * 5


@pytest.mark.parametrize(
    ("preset", "sizes"), [("default", (66, 50)), ("compact", (42, 34)), ("paper", (68, 50)), ("polar", (68, 52))]
)
def test_bytes_a_vector_at_width_128(preset, sizes):
    recipe = Recipe.load(preset)
    assert (2 * recipe.key_layout(128).rows, 2 * recipe.value_layout(128).rows) == sizes
