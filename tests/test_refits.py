"""A basis is renewed when the keys change, and only so often."""

import pytest
import torch
from helpers import DEVICE, attend, error, fill, one_layer, randn, rows, segments
from torch.nn.functional import scaled_dot_product_attention as sdpa

from turboquant_hf import Recipe, TurboQuantCache

WIDTH = 64


def topic(tokens, seed, batch=1):
    """Keys and queries that are each large where the other is small, along directions that `seed` chooses."""
    directions = torch.linalg.qr(torch.randn(WIDTH, WIDTH, generator=torch.Generator().manual_seed(seed))).Q.to(DEVICE)
    sizes = torch.logspace(-0.7, 0.7, WIDTH, device=DEVICE)
    keys, values, queries = randn(3, batch, 2, tokens, WIDTH)
    return torch.stack([keys * sizes @ directions, values, queries / sizes @ directions])


def feed(cache, text, step=128):
    for part in text.split(step, 3):
        start, tokens = cache.get_seq_length(), part.shape[3]
        attend(cache, *part, torch.ones(tokens, start + tokens, dtype=torch.bool, device=DEVICE).tril(start))


def loss_on_the_last(tokens, text, recipe):
    """For each row, the error of attention to those tokens alone."""
    cache = TurboQuantCache(one_layer(WIDTH), recipe)
    feed(cache, text[..., :-1, :])
    query, mask = text[2, :, :, -32:], torch.arange(text.shape[3], device=DEVICE) >= text.shape[3] - tokens
    out = attend(cache, *text[:2, :, :, -1:], query, mask[None])
    return [error(*pair) for pair in zip(out, sdpa(query, text[0], text[1], mask[None]), strict=True)]


# Refined pins help only the steady row, since the other's go to old tokens, which are not among those judged.
@pytest.mark.parametrize("recipe", ["default", Recipe(bits=2.25, pinned=48)], ids=["default", "few bits"])
def test_a_row_whose_keys_change_is_refitted_long_before_it_has_grown(recipe):
    steady, changing = topic(2200, 1), torch.cat([topic(1280, 0), topic(920, 1)], 3)
    steady_loss, changing_loss = loss_on_the_last(920, torch.cat([steady, changing], 1), recipe)
    assert changing_loss < 1.5 * steady_loss


@pytest.mark.parametrize(("kind", "most"), [("one token", 4), ("one phrase", 4), ("always new", 16)])
def test_bases_do_not_pile_up(kind, most):
    text = {
        "one token": lambda: topic(1, 0).repeat(1, 1, 1, 8192, 1),
        "one phrase": lambda: topic(8, 0).repeat(1, 1, 1, 1024, 1),
        "always new": lambda: torch.cat([topic(128, seed) for seed in range(64)], 3),
    }[kind]()
    cache, ordinary = TurboQuantCache(one_layer(WIDTH)), TurboQuantCache(one_layer(WIDTH))
    feed(cache, text)
    feed(ordinary, topic(8192, 0))
    basis_bytes = 2 * WIDTH * WIDTH * 2
    assert cache.nbytes - ordinary.nbytes < (most - 3) * basis_bytes


def test_a_shift_of_the_values_mean_is_evidence():
    text, spreads = topic(1500, 0), torch.logspace(0, -1.3, WIDTH, device=DEVICE)
    text[1] *= spreads
    text[1, :, :, 768:] += spreads.norm() / WIDTH**0.5
    feed(cache := TurboQuantCache(one_layer(WIDTH), "compact"), text)
    assert error(cache.layers[0].values[:, :, 768:].mean(2), text[1, :, :, 768:].mean(2)) < 0.1


def test_a_repeated_value_is_not_rounded_the_same_way_500_times():
    text = topic(1100, 0)
    text[1, :, :, 512:1024] = text[1, :, :, 511:512]
    feed(cache := TurboQuantCache(one_layer(WIDTH), "extreme"), text)
    assert error(cache.layers[0].values[:, :, 512:1024].mean(2), text[1, :, :, 511]) < 0.05


def test_text_that_is_added_and_taken_back_leaves_few_bases(tmp_path):
    cache, text = TurboQuantCache(config := one_layer(16, 1), max_cache_len=16384), randn(1, 1, 12000, 16)
    for length in range(200, 3100, 128):
        fill(cache, text[:, :, : 3 * length + 600])
        cache.crop(length - cache.get_seq_length())
    assert len(segments(rows(cache)[0])) <= 9
    cache.save(tmp_path / "cache")
    assert torch.equal(
        TurboQuantCache.load(tmp_path / "cache", config, device=DEVICE).layers[0].keys, cache.layers[0].keys
    )
