"""Bits go where attention needs them, and never add up to more than the recipe says."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import DEVICE, attend, error, fill, one_layer, randn, rows, tiny_config
from torch.nn.functional import scaled_dot_product_attention as sdpa

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.format.allotted import BITS, Record
from turboquant_hf.policy import allotting


def widths(cache, side, layer=0, row=0):
    basis = rows(cache, layer)[row].history.segment.frames[side].basis.tensor
    return Record.of(basis, cache.layers[layer].sequences.geometry.layouts[side].padded).plan[..., BITS]


def mean_bits(cache):
    return [(row.key_bits + row.value_bits) / 2 for row in cache.layer_reports()]


def text(sharpness, tokens=700, width=64):
    """Keys, values and queries for heads whose logits have these spreads."""
    keys, values, queries = randn(3, 1, len(sharpness), tokens, width)
    return keys, values, queries * torch.tensor(sharpness, device=DEVICE)[:, None, None]


def loss(recipe, keys, values, queries):
    cache = TurboQuantCache(one_layer(keys.shape[3], keys.shape[1]), recipe)
    attend(cache, keys[:, :, :-1], values[:, :, :-1], queries[:, :, :-1])
    out = attend(cache, keys[:, :, -1:], values[:, :, -1:], queries[:, :, -16:])
    return error(out, sdpa(queries[:, :, -16:], keys, values)), cache


def test_a_sharp_head_gets_more_bits_than_a_flat_one_and_that_pays():
    given = text([3.0, 0.1, 0.1, 0.1])
    (allotted, cache), (stated, _) = (loss(recipe, *given) for recipe in (Recipe(bits=2), Recipe(2, 2, "none")))
    assert all(widths(cache, side)[0].sum() > 2 * widths(cache, side)[1:].sum(1).max() for side in (0, 1))
    assert allotted < stated / 2


def test_values_get_a_basis_and_chunks_that_hold_nothing_are_dropped():
    keys, values, queries = text([1.0, 1.0])
    values = values[..., :16] @ randn(16, 64)
    cache = loss(Recipe(bits=1.5), keys, values, queries)[1]
    assert not widths(cache, 1)[:, 1:].any() and error(cache.layers[0].values, values) < 0.2


@pytest.mark.parametrize("width", [64, 72])
def test_the_dial_is_continuous_and_never_passed(width):
    given, dial = text([2.0, 1.0, 1.0, 0.5], width=width), [1, 1.9, 2.6, 3.5, 4.75, 6]
    losses, caches = zip(*(loss(Recipe(bits=bits), *given) for bits in dial), strict=True)
    assert list(losses) == sorted(losses, reverse=True)
    for bits, cache in zip(dial, caches, strict=True):
        assert bits - 1 / 32 < mean_bits(cache)[0] * width / (width + -width % 16) <= bits + 1e-9


def four_layers(ranks, through=lambda cache: cache, **options):
    """Keys and values that lie in a few directions need few bits."""
    torch.manual_seed(0)
    cache = through(TurboQuantCache(tiny_config(num_hidden_layers=4, head_dim=64), Recipe(bits=2.5), **options))
    for layer, rank in enumerate(ranks):
        keys, values, queries = text([1.0, 1.0])
        mask = torch.ones(700, cache.get_mask_sizes(700, layer)[0], dtype=torch.bool, device=DEVICE).tril()
        keys[..., rank:] = values[..., rank:] = 0
        attend(cache, keys, values, queries, mask, layer)
    return cache


def test_layers_pass_on_what_they_save_and_never_borrow():
    bits = mean_bits(four_layers(ranks := [64, 16, 16, 64]))
    assert bits[1] < 2.2 and bits[3] > 3 and sum(bits) <= 10
    assert mean_bits(four_layers(ranks, lambda cache: pickle.loads(pickle.dumps(cache)))) == bits
    assert mean_bits(four_layers(ranks, max_cache_len=2000)) == bits
    (unfinished := four_layers([16, 64])).upkeep()
    assert mean_bits(unfinished)[:2] == [2.5, 2.5]


def test_a_preallocated_layer_with_more_bits_takes_the_room_of_one_with_fewer():
    even, uneven = (four_layers(ranks, max_cache_len=16384) for ranks in ([64] * 4, [64, 16, 16, 64]))
    for cache in (even, uneven):
        for layer in range(4):
            cache.update(*randn(2, 1, 2, 15600, 64), layer)
    assert uneven.nbytes < 1.025 * even.nbytes


@pytest.mark.parametrize("seed", range(20))
def test_no_run_of_first_layers_is_over_its_budget(seed):
    rng = np.random.default_rng(seed)
    bits, heads, chunks, layers = rng.uniform(1, 6), *rng.integers(1, 9, 3)
    allotting.link(accounts := [allotting.Account() for _ in range(layers)])
    total = 0
    for done, account in enumerate(accounts, 1):
        importance = [-np.sort(-rng.lognormal(0, 3, (heads, chunks))) for _ in range(2)]
        worths = allotting.worth(importance, rng.lognormal(rng.normal(0, 5), 4, (2, heads)), bits, 0)
        found = allotting.widths(worths, account.budget(0, 1000, worths, bits)).reshape(heads, 2, chunks)
        total += found.sum()
        assert total <= done * bits * found.size + 1e-5 and found[..., 0].all() and (np.diff(found) <= 0).all()


def test_size_is_bounded_when_every_page_is_new_text():
    cache, tokens = TurboQuantCache(one_layer(64), "extreme"), 8192
    for _ in range(tokens // 128):
        fill(cache, randn(1, 2, 128, 8, dtype=torch.bfloat16) @ randn(8, 64, dtype=torch.bfloat16))
    segments = len(rows(cache)[0].history.stretches)
    bound = tokens * (Recipe.load("extreme").bits * 16 + 4 + 1.3) + segments * 2 * 74 * 64 + 256 * (184 + 48 + 128)
    assert 4 < segments <= 6 + tokens // 8192 + 3 and cache.nbytes / 2 < bound


def test_hidden_queries_give_keys_two_more_bits():
    cache, (keys, values, _) = TurboQuantCache(one_layer(64), "extreme"), text([1.0, 1.0])
    for part in cache.update(keys, values, 0):
        part.materialize()
    assert mean_bits(cache)[0] == pytest.approx(2.59, abs=1 / 16) and widths(cache, 0).min() > widths(cache, 1).max()


@pytest.mark.parametrize(
    ("preset", "keys", "values"),
    [("default", (4, 4, 4, 4), 3), ("compact", (4, 2, 2, 2), 2), ("quality", (5, 4, 4, 4), 4)],
)
def test_stating_one_side_leaves_the_other_as_in_the_first_release(tmp_path, preset, keys, values):
    (tmp_path / "keys.yaml").write_text(f"extends: {preset}\nkey_bits: exact")
    (tmp_path / "values.yaml").write_text(f"extends: {preset}\nvalue_bits: 7")
    assert Recipe.load(tmp_path / "keys.yaml").value_layout(64).bits == (values,) * 4
    for recipe in (Recipe.load(tmp_path / "values.yaml"), replace(Recipe.load(preset), value_bits=7)):
        report = loss(recipe, *text([3.0, 0.1]))[1].layer_reports()[0]
        assert recipe.key_layout(64).bits == keys and (report.key_bits, report.value_bits) == (sum(keys) / 4, 7)


def test_a_later_bits_replaces_stated_widths(tmp_path):
    (tmp_path / "base.yaml").write_text("key_bits: 8\nlayers: {1: {value_bits: 8}}")
    (tmp_path / "child.yaml").write_text("extends: base.yaml\nbits: 2\nlayers: {1: {bits: 3}}")
    layers = [Recipe.load(tmp_path / "child.yaml").for_layer(index) for index in range(2)]
    assert [(layer.is_allotted, layer.bits) for layer in layers] == [(True, 2), (True, 3)]


@pytest.mark.parametrize("width", [64, 80, 128])
@pytest.mark.parametrize("recipe", ["default", "extreme", Recipe(3, 3)], ids=["default", "extreme", "stated"])
def test_one_repeated_token_leaves_a_basis_that_can_be_inverted(recipe, width):
    """RoPE turns a quarter of the channels, most of them slowly, and the rest never change."""
    rates = 1e4 ** -torch.linspace(0, 1, width // 8, device=DEVICE)
    turns = torch.polar(torch.ones_like(rates), torch.arange(701, device=DEVICE)[:, None] * rates)
    keys, values, queries = (randn(3, 1, 16, 1, width) * randn(width).exp()).repeat(1, 1, 1, 701, 1)
    for vectors in (keys, queries):
        torch.view_as_complex(vectors[..., : width // 4].unflatten(3, (-1, 2))).mul_(turns)
    found, cache = loss(recipe, keys, values, queries)
    assert found < 0.01 and error(cache.layers[0].keys, keys) < 0.5


def test_padding_on_the_right_changes_no_allotment():
    given, found = text([3.0, 0.1, 0.1, 0.1], tokens=1080), []
    for length in (568, 1080):
        mask = torch.ones(length, length, dtype=torch.bool, device=DEVICE).tril()
        mask[:, 568:] = False
        attend(cache := TurboQuantCache(one_layer(64, 4), "compact"), *(x[:, :, :length] for x in given), mask)
        found.append(torch.stack([widths(cache, side).sum(1) for side in (0, 1)]))
    assert (found[0] - found[1]).abs().max() <= 2


def test_one_infinite_value_starves_no_layer():
    cache = TurboQuantCache(tiny_config(num_hidden_layers=3, head_dim=64), "compact")
    for layer in range(3):
        keys, values, queries = text([1.0, 1.0])
        values[0, 0, -10, 0] = torch.inf if layer == 1 else 0
        attend(cache, keys, values, queries, layer=layer)
    assert mean_bits(cache)[1] == 2.25


def test_a_layer_that_is_assigned_to_takes_back_no_bits_that_others_have_spent():
    layer = (cache := four_layers([64, 16, 16, 64])).layers[1]
    layer.keys, layer.values = randn(2, 1, 2, 700, 64)
    assert sum(mean_bits(cache)) <= 10


def test_default_drops_no_chunk():
    keys, values, queries = text([1.0, 0.01])
    cache = loss("default", keys, values[..., :16] @ randn(16, 64), queries)[1]
    assert widths(cache, 1).min() == 1


def test_rows_that_are_fitted_together_get_what_each_would_alone():
    pair, caches = [text([3.0, 0.1]), text([0.1, 1.0])], [TurboQuantCache(one_layer(64), "compact") for _ in range(3)]
    for cache, given in zip(caches, [*pair, map(torch.cat, zip(*pair, strict=True))], strict=True):
        attend(cache, *given)
    for row, side in np.ndindex(2, 2):
        assert torch.equal(widths(caches[row], side), widths(caches[2], side, row=row))
