"""Pages whose values go unread."""

from functools import partial

import pytest
import torch
from backends import Backend
from dense import decode
from helpers import attend, error, one_layer, randn

from turboquant_hf import Recipe, RecipeError, TurboQuantCache
from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.kernels.tables import Queries
from turboquant_hf.storage.upkeep import upkeep

pytestmark = pytest.mark.usefixtures("float_loops")
compiled = pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)


def with_shares(backend, shares, skip=0.2):
    """Attention under which query q gives page p about `shares[q][p]` of the most that could be skipped."""
    layer = backend.layer(Recipe(pinned=0), 32, length=900, batch=1, skip=skip)
    end, count = layer.rows[0].history.end, len(shares)
    weights = torch.tensor(shares).repeat_interleave(PAGE, 1)[:, :end] * 0.2 / end
    weights = torch.cat([weights, torch.zeros(count, layer.length - end - 1), torch.ones(count, 1)], 1)
    weights, query = weights.to(backend.device), backend.randn(1, 2, count, 32)
    actual = backend.kernels.attend(layer.tables, Queries(query, 1, 0, layer.length, 0, weights.log()[None, None]))
    return layer, actual, (weights / weights.sum(1, keepdim=True)).double()


@compiled
def test_a_page_counts_as_the_mean_only_if_no_query_needs_it(backend):
    layer, actual, weights = with_shares(backend, [[0.9, 1.1, 0.5, 0.5, 0.9, 0.1], [0.1, 0.1, 50, 0.9, 0.0, 0.9]])
    values = (held := decode(layer, VALUES)[0]).clone()
    for page in (0, 3, 4, 5):
        stop = min((page + 1) * PAGE, layer.rows[0].history.end)
        values[:, page * PAGE : stop] = layer.rows[0].history.segment.frames[VALUES].mean.tensor[:, None]
    assert error(actual, weights @ values) < error(actual, weights @ held) / 20
    assert layer.skipped_share == 4 / 6


@compiled
def test_a_page_of_few_tokens_gets_no_larger_share(backend):
    """As after a crop to a short shared prefix. With even attention, these 10 tokens hold a third of it."""
    layer = backend.layer(Recipe(pinned=0), 32, batch=1, skip=0.25)
    layer.crop([10])
    for _ in range(2):
        upkeep([layer], 10)
        layer.append(*backend.randn(2, 1, 2, 10, 32))
    backend.check_attention(layer, backend.randn(1, 2, 1, 32), scale=0.0)
    assert layer.rows[0].history.end == 10 and layer.skipped_share == 0


@compiled
def test_skip_0_reads_every_page_that_has_any_weight(backend):
    layer, actual, weights = with_shares(backend, [[0.9] * 6], skip=0)
    backend.close(actual, (weights @ decode(layer, VALUES)[0])[None])
    assert layer.skipped_share == 0


@compiled
def test_exact_tokens_that_a_mask_hides_justify_no_skipping(backend):
    layer, query = backend.layer(Recipe(pinned=0), 32, length=900, batch=1, skip=0.5), backend.randn(1, 2, 1, 32)
    layer.rows[0].tail.parts.keys[:] = 100 * query
    backend.check_attention(layer, query, (torch.arange(layer.length, device=backend.device) < 600).expand(1, 1, 1, -1))


@compiled
def test_a_nan_key_is_never_skipped(backend):
    layer, query = backend.layer("default", 32, batch=1, skip=0.5), backend.randn(1, 2, 1, 32)
    layer.rows[0].tail.parts.keys[:] = 100 * query
    layer.rows[0].history.runs[0].codes[KEYS].tensor[0, ..., 50:90] = 0x7FC1
    assert backend.kernels.attend(layer.tables, Queries(query, 1, 0, layer.length)).isnan().all()


def test_threads_agree_on_what_is_skipped(request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    cpu, outputs = Backend("cpu"), []
    layer, query = cpu.layer("default", 32, length=3000, skip=0.5), cpu.randn(2, 2, 1, 32)
    for row, own in zip(layer.rows, query, strict=True):
        row.tail.parts.keys[0, :, 0] += 4 * own[:, 0]
    for threads in (1, 7, 7, 7):
        torch.set_num_threads(threads)
        outputs.append(cpu.kernels.attend(layer.tables, Queries(query, 1, 0, layer.length, 0.2)))
    assert layer.skipped_share > 0 and all(torch.equal(outputs[0], other) for other in outputs)


@pytest.mark.parametrize("max_cache_len", [None, 1100])
@pytest.mark.parametrize(("recipe", "share"), [("default", 1), (Recipe(skip=0), 0), ("paper", 0), (Recipe(3, 3), 0)])
def test_the_report_shows_the_share_skipped(recipe, share, max_cache_len):
    cache = TurboQuantCache(one_layer(32), recipe, max_cache_len=max_cache_len)
    attend(cache, *randn(2, 1, 2, 1000, 32))
    token = randn(1, 2, 1, 32)
    attend(cache, token * 4, token, token)
    assert cache.layer_reports()[0].skipped == share and f"{share:.0%}" in cache.report()
    cache.reset()
    attend(cache, *randn(2, 1, 2, 1000, 32))
    assert cache.layer_reports()[0].skipped == 0


def test_random_keys_skip_nothing():
    attend(cache := TurboQuantCache(one_layer(64)), *randn(2, 1, 2, 2000, 64))
    attend(cache, *randn(2, 1, 2, 1, 64))
    assert cache.layer_reports()[0].skipped == 0 and "fused" in cache.report()


@pytest.mark.parametrize("skip", [-0.1, 0.6, True, "off", float("nan")])
def test_a_share_out_of_range_is_refused(skip):
    with pytest.raises(RecipeError, match=r"skip must be a number from 0 to 0\.5"):
        Recipe(skip=skip)
