"""After a short prompt, layers wait for each other and are packed together."""

import copy
import pickle

import pytest
import torch
from helpers import attend, error, feed, kl, randn, random_tokens, rows, segments, tiny_config, tiny_model
from transformers import DynamicCache

from turboquant_hf import TurboQuantCache
from turboquant_hf.eval.null_cuda import Operations
from turboquant_hf.storage import upkeep
from turboquant_hf.storage.pool import Commons


def allow(monkeypatch, nbytes):
    monkeypatch.setattr(upkeep, "_WAITING_BYTES", {False: nbytes, True: nbytes})


def packed_layers(cache):
    return [row.packed > 0 for row in cache.layer_reports()]


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 1800}], ids=str)
def test_layers_get_what_each_would_alone(monkeypatch, options):
    model, tokens, found = tiny_model(num_hidden_layers=3), random_tokens(2, 1700), []
    mask = torch.ones_like(tokens)
    mask[1, :150] = 0
    sizes = [300, 500, 860, 20, 10, 10]
    for nbytes in (0, 2**40):
        allow(monkeypatch, nbytes)
        logits = feed(model, tokens, cache := TurboQuantCache(model.config, **options), sizes, mask)
        held = [row for layer in cache.layers for row in layer.sequences.rows]
        found.append(
            (logits, [x.tally for x in held], [[each.budget for each in segments(x)] for x in held], cache.nbytes)
        )
    (alone, *before), (together, *after) = found
    assert before == after and max(map(len, after[1])) > 1
    exact = feed(model, tokens, DynamicCache(), sizes, mask)
    assert kl(exact, together) == pytest.approx(kl(exact, alone), rel=0.1)
    assert kl(exact, together) < 0.03  # Pages of zeros give 0.25.


def test_each_layer_is_packed_for_its_own_queries():
    cache, keys = TurboQuantCache(tiny_config(num_hidden_layers=3)), randn(2, 2, 600, 32)
    sought = torch.arange(6, device=keys.device).view(3, 2) * 50 + 100
    queries = [3 * keys[[0, 1], :, own][:, :, None].expand_as(keys) for own in sought]
    buffer = torch.empty_like(keys)
    for layer, query in enumerate(queries):
        attend(cache, keys, keys, buffer.copy_(query), layer=layer)
    for layer, own, query in zip(cache.layers, sought, queries, strict=True):
        for row, position, vectors in zip(layer.sequences.rows, own, query, strict=True):
            assert (row.tail.parts.pins == position).any(2).all()
            assert error(row.tail.parts.log[0, :, 0], vectors[:, 0] * 32**-0.5) < 0.01


def test_only_so_many_bytes_wait_and_none_after_the_last_layer(monkeypatch):
    cache, keys, counts = TurboQuantCache(tiny_config(num_hidden_layers=5)), randn(1, 2, 600, 32), []
    allow(monkeypatch, 7 * keys.nbytes)  # two layers' keys, values and queries
    for layer in range(5):
        attend(cache, keys, keys, layer=layer)
        counts.append(sum(packed_layers(cache)))
    assert counts == [0, 2, 2, 4, 5]


@pytest.mark.parametrize("copied", [lambda x: x, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_layer_whose_followers_never_run_is_packed_by_its_next_call(copied):
    keys, new = randn(1, 2, 600, 32), randn(1, 2, 1, 32)
    caches = [TurboQuantCache(tiny_config(num_hidden_layers=2), "quality") for _ in range(2)]
    for cache in caches:
        attend(cache, keys, keys)
    attend(caches[1], keys, keys, layer=1)
    left, whole = copied(caches[0]), caches[1]
    assert packed_layers(left) == [False, False]
    assert error(attend(left, new, new), attend(whole, new, new)) < 0.02
    assert packed_layers(left) == [True, False] and rows(left)[0].tally == rows(whole)[0].tally


@pytest.mark.parametrize("order", [(0, 1, 2, 3, 4, 5), (3, 0, 1, 5, 2, 4)])
def test_chunks_of_a_preallocated_cache_crowd_no_page_out_of_its_reserve(order, monkeypatch):
    """Whichever reserve lends first. In the second order, borrowing tails would leave a page no hole."""
    beside = Commons.beside
    monkeypatch.setattr(Commons, "beside", lambda *x: (r for i in order for r in [*beside(*x)][i : i + 1]))
    model = tiny_model(num_hidden_layers=6, head_dim=64)
    cache = TurboQuantCache(model.config, "quality", max_cache_len=4096)
    feed(model, random_tokens(1, 3840), cache, [256] * 15)
    slabs = {run.codes[0].slab for layer in range(6) for run in rows(cache, layer)[0].history.runs}
    assert slabs <= {layer.sequences.pool.reserve for layer in cache.layers}


def test_a_decoder_that_is_shallower_than_its_config_is_packed():
    model = tiny_model("bart", encoder_layers=6, decoder_layers=2, num_hidden_layers="omit", head_dim="omit")
    feed(model, random_tokens(1, 600), cache := TurboQuantCache(model.config), [600])
    assert packed_layers(cache)[:2] == [True, True]


def test_a_layer_that_is_filled_by_hand_ends_the_wait():
    cache, keys = TurboQuantCache(tiny_config()), randn(1, 2, 600, 32)
    attend(cache, keys, keys)
    cache.update(keys, keys, 1)
    assert packed_layers(cache) == [True, True]


def test_layers_that_do_not_fit_in_memory_together_are_packed_alone(monkeypatch):
    def only_one(alike, rows):
        if len(alike) > 1:
            raise torch.OutOfMemoryError
        return alike[0]

    monkeypatch.setattr(upkeep.Observation, "joined", only_one)
    model = tiny_model()
    feed(model, random_tokens(1, 600), cache := TurboQuantCache(model.config), [600])
    assert packed_layers(cache) == [True, True] and rows(cache)[0].tail.parts.log.any()


def test_a_waiting_layer_that_is_assigned_to_keeps_its_queries():
    cache, keys = TurboQuantCache(tiny_config()), randn(1, 2, 600, 32)
    attend(cache, keys, keys)
    layer = cache.layers[0]
    layer.keys, layer.values = layer.keys[:, :, :500], layer.values[:, :, :500]
    assert layer.length == 500 and layer.sequences.settings.has_queries and packed_layers(cache) == [True, False]


def test_a_further_layer_adds_few_operations_and_no_fit():
    def counted(layers):
        cache, keys = TurboQuantCache(tiny_config(num_hidden_layers=layers)), randn(1, 2, 512, 32)
        with Operations() as operations:
            for layer in range(layers):
                attend(cache, keys, keys, layer=layer)
        return operations.launches

    few, many = counted(2), counted(10)
    assert many["_linalg_eigh"] == few["_linalg_eigh"] == 2
    assert many.total() - few.total() < 8 * 40 < few.total()
