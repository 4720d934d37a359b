"""Refined pins, scales of a byte, and means that two pages share."""

from dataclasses import replace

import pytest
import torch
from backends import Backend, encoder_of
from dense import decode
from helpers import DEVICE, error, feed, random_tokens, rows, tiny_model
from torch.nn.functional import scaled_dot_product_attention as sdpa

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.format import byte_scales, refined
from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.kernels import reference
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.tails import Tails
from turboquant_hf.storage.upkeep import filled, take_prompt

EXTREME = Recipe.load("extreme")


def rounded(sides, is_held):
    words = refined.encoded(sides, refined.suitable(sides, is_held))
    return [refined.decoded(words, side) for side in (KEYS, VALUES)]


def pin_errors(layer, tokens, side):
    """The relative errors of the first row's refined pins, and of its other packed tokens."""
    tail, end = Tails.of([layer.rows[0].tail], layer.length), layer.rows[0].history.end
    found, positions = decode(layer, side)[0], tail.parts.pins[0, :, : tail.shape.refined, None].long()
    assert (positions >= 0).float().mean() > 0.9
    own = (x.take_along_dim(positions.clamp_min(0), 1) * (positions >= 0) for x in (found, tokens[0]))
    return error(*own), error(found[:, :end], tokens[0, :, :end])


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_refined_pins_keep_each_channel_whatever_its_size_and_offset(size):
    spreads, offsets = torch.logspace(-3, 3, 32) * size, torch.randn(32) * 30
    sides = [(torch.randn(64, 32) + offsets) * spreads for _ in range(2)]
    for found, wanted, most in zip(rounded(sides, torch.ones(64, dtype=torch.bool)), sides, (0.008, 0.13), strict=True):
        assert ((found - wanted) / spreads).abs().max() <= most


def test_a_pin_that_stays_while_others_come_and_go_loses_no_more():
    first, is_held = [torch.randn(64, 32) for _ in range(2)], torch.ones(64, dtype=torch.bool)
    sides = rounded(first, is_held)
    once = [error(found[:16], wanted[:16]) for found, wanted in zip(sides, first, strict=True)]
    for turn in range(300):
        sides = rounded([torch.cat([x[:16], torch.randn(48, 32) + turn % 3 / 2]) for x in sides], is_held)
    assert all(error(x[:16], y[:16]) < 3 * least for x, y, least in zip(sides, first, once, strict=True))


@pytest.mark.parametrize("side", [KEYS, VALUES])
@pytest.mark.parametrize("odd", [1e4, torch.inf, torch.nan])
def test_an_outlier_is_left_to_its_page(side, odd):
    sides, is_held = [torch.randn(16, 32) for _ in range(2)], torch.ones(16, dtype=torch.bool)
    sides[side][0, 5] = odd
    assert refined.suitable(sides, is_held).tolist() == [False] + [True] * 15
    assert error(rounded(sides, is_held)[side][1:], sides[side][1:]) < 0.04


@pytest.mark.parametrize("chunk", [2048, 128])
def test_refined_pins_are_far_finer_than_their_pages(chunk):
    tokens = [torch.randn(1, 2, 2048, 32, device=DEVICE) for _ in range(2)]
    layer = filled(Settings(EXTREME), *(x[:, :, :chunk] for x in tokens))
    for start in range(chunk, 2048, chunk):
        take_prompt(layer, *(x[:, :, start : start + chunk] for x in tokens))
    assert layer.rows[0].tail.shape.refined == 64
    assert all(len(set(held := head[head >= 0].tolist())) == len(held) for head in layer.rows[0].tail.parts.pins[0])
    for side, most in ((KEYS, 0.005), (VALUES, 0.07)):
        own, others = pin_errors(layer, tokens[side], side)
        assert 0 < own < most and others > 0.2


@pytest.mark.parametrize(
    ("recipe", "value_width"), [(replace(EXTREME, bits=4), 32), (replace(EXTREME, key_bits=2), 32), (EXTREME, 48)]
)
def test_nothing_is_refined_where_it_could_not_pay(recipe, value_width):
    assert not Backend("reference").layer(recipe, 32, 1100, value_width=value_width).rows[0].tail.shape.refined


@pytest.mark.parametrize(("width", "count"), [(32, 64), (72, 19)])
def test_kernels_read_refined_pins(backend, float_loops, width, count):
    layer = backend.layer(replace(EXTREME, refined=count), width, 1700 if count > 32 else 1100, batch=1)
    assert layer.rows[0].tail.shape.refined == count
    backend.check_reading(layer)


def test_rows_with_and_without_refined_pins_share_a_launch(backend):
    layer = backend.layer(EXTREME, 32, 1100, dtype=torch.bfloat16, skip=0.01)
    layer.rows[1] = backend.layer(replace(EXTREME, refined=0), 32, 1100, dtype=torch.bfloat16).rows[1]
    layer.changed()
    backend.check_attention(layer, backend.randn(2, 4, 1, 32).bfloat16(), tolerance=0.01)


@pytest.mark.parametrize("max_cache_len", [None, 1500])
def test_refined_pins_are_saved_and_cropped(tmp_path, max_cache_len):
    model, tokens = tiny_model(), random_tokens(1, 1400)
    feed(model, tokens, cache := TurboQuantCache(model.config, "extreme", max_cache_len=max_cache_len), [1200])
    cache.crop(700)
    row = rows(cache)[0]
    assert 0 < (row.tail.parts.pins[..., : row.tail.shape.refined] >= 0).float().mean() < 1
    cache.save(tmp_path / "cache")
    loaded = TurboQuantCache.load(tmp_path / "cache", model.config)
    assert torch.equal(*(feed(model, tokens[:, 700:], own, [1, 600, 9]) for own in (cache, loaded)))


def test_every_byte_is_its_own_scale():
    scales = byte_scales.decoded(codes := torch.arange(0xF8))
    assert (
        torch.equal(byte_scales.encoded(scales.float()), codes.int())
        and (scales.diff() > 0).all()
        and scales[-1] == byte_scales.LARGEST
    )
    assert byte_scales.decoded(byte_scales.encoded(torch.tensor([torch.nan, -torch.nan, torch.inf]))).isnan().all()


@pytest.mark.parametrize("heads", [1, 3])
def test_scales_of_a_byte_reach_from_zero_to_their_limit(backend, float_loops, heads):
    tokens = backend.randn(1, heads, 400, 32)
    layer = filled(Settings(Recipe(bits=4)), tokens, tokens)
    layout, encoder = encoder_of(layer, VALUES)
    sizes = torch.cat([torch.logspace(-2, 5, PAGE - 4), torch.tensor([1e-5, 1e-9, 1e8, torch.nan])]).to(backend.device)
    vectors, means = tokens[:, :, :PAGE] * sizes[:, None], tokens.new_zeros(1, heads, 1, 32).bfloat16()
    words, expected = (kernels.encode(layout, vectors, means, encoder) for kernels in (backend.kernels, reference))
    scale_rows = slice(-layout.method.scale_rows(heads), None)
    assert (words != expected)[..., scale_rows, :].float().mean() < 0.02
    rows = words[0, 0, 0, layout.method.code_rows(encoder.plan[0])]
    levels = layout.method.scaled_levels(encoder.plan[0], rows, torch.float32)
    z = reference.transform(vectors, means, encoder)[0]
    similarity = torch.cosine_similarity(levels[:, :-4], z[:, :-4], -1)
    assert similarity.min() > 0.8 and not levels[:, -3].any() and levels[:, -1].isnan().all()
    assert levels[:, -2].isfinite().all() and levels[:, -2].abs().amax(1).min() > 1e4
    take_prompt(layer, tokens[:, :, :1], tokens[:, :, :1])
    backend.check_attention(layer, backend.randn(1, heads, 1, 32))


@pytest.mark.parametrize("size", [1e-7, 1])
def test_a_sink_that_is_far_too_large_for_its_scale_spoils_nothing(backend, float_loops, size):
    keys, values = backend.randn(1, 2, 400, 32), backend.randn(1, 2, 400, 32) * size
    values[:, :, 0] *= 1e8
    layer, query = filled(Settings(Recipe()), keys, values), backend.randn(1, 2, 1, 32)
    assert error(backend.check_attention(layer, query), sdpa(query, keys, values, scale=0.3)) < 0.2


def test_values_that_outgrow_their_scales_are_refitted():
    tokens = torch.randn(1, 2, 1024 + 56, 32, device=DEVICE)
    tokens[:, :, 768:] *= 1e7
    layer = filled(Settings(Recipe(pinned=0)), *[tokens[:, :, : 768 + 56]] * 2)
    take_prompt(layer, *[tokens[:, :, 768 + 56 :]] * 2)
    assert error(decode(layer, VALUES)[0][:, 768:1024], tokens[0, :, 768:1024]) < 0.3


@pytest.mark.parametrize("pages", [4, 5, 11])
@pytest.mark.parametrize("cut", [0, 1, 2])
def test_two_pages_share_their_mean_through_a_crop(backend, float_loops, pages, cut):
    tokens = backend.randn(1, 2, pages * PAGE + 56, 32)
    layer = filled(Settings(Recipe(bits=1.5, pinned=0)), tokens, tokens)
    means = torch.cat([run.means[KEYS].tensor for run in layer.rows[0].history.runs])
    pairs = tokens[0, :, : pages * PAGE].split(2 * PAGE, 1)
    assert error(means, torch.stack([pair.mean(1) for pair in pairs])) < 0.01
    before, length = decode(layer, KEYS)[0], (pages - cut) * PAGE - 9
    layer.crop([length])
    assert torch.equal(decode(layer, KEYS)[0], before[:, :length])
    take_prompt(layer, tokens[:, :, :80], tokens[:, :, :80])
    backend.check_attention(layer, backend.randn(1, 2, 1, 32))
