"""Reading, filling and rewriting a cache from outside, as `DynamicCache` allows."""

import copy
import gc

import pytest
import torch
from helpers import FINE, attend, error, feed, one_layer, packed_tokens, randn, random_tokens, tiny_model
from peft import PrefixTuningConfig, get_peft_model
from transformers import DynamicCache

from turboquant_hf import TurboQuantCache
from turboquant_hf.hf.running import CACHE_KEYWORD
from turboquant_hf.storage.upkeep import upkeep


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def both(model, tokens, **options):
    caches = TurboQuantCache(model.config, FINE, **options), DynamicCache(config=model.config)
    for cache in caches:
        feed(model, random_tokens(2, tokens), cache, [tokens])
    return caches


def difference(model, caches):
    return error(*(feed(model, random_tokens(2, 3, seed=1), cache, [3]) for cache in caches))


@pytest.mark.parametrize("window", [None, 700])
def test_iterating_and_converting(window):
    model = tiny_model("mistral", sliding_window=window)
    ours, exact = both(model, 600)
    for (keys, values, sliding), expected in zip(ours, exact, strict=True):
        assert 0 < error(keys, expected[0]) < 0.02 and 0 < error(values, expected[1]) < 0.02 and sliding == window
    assert 0 < difference(model, [DynamicCache(ours), exact]) < 0.03
    assert (ours.layers[0].device, ours.layers[0].dtype) == (exact.layers[0].device, torch.float32)


@pytest.mark.parametrize("tokens", [20, 600])
@pytest.mark.parametrize(
    "edit",
    [
        lambda x: x.__setitem__((..., slice(10, None), slice(None)), 0),
        lambda x: x[:, :, 10:].zero_(),
        lambda x: x.transpose(1, 2)[0].mul_(0),
        lambda x: x.data.__imul__(0),
        lambda x: x.split(5, 2)[1].copy_(torch.zeros(())),
        lambda x: torch.mul(x, 0, out=x),
        lambda x: torch.nn.init.normal_(x),
        lambda x: torch.nn.functional.relu(x, inplace=True),
    ],
)
def test_editing_in_place_is_refused(model, tokens, edit):
    layer = both(model, tokens)[0].layers[0]
    before = layer.values.clone()
    with pytest.raises(RuntimeError, match="in place"):
        edit(layer.values)
    assert torch.equal(layer.values, before)
    edit(before)


def test_what_update_returns_cannot_be_edited_through_a_slice():
    keys, _ = TurboQuantCache(one_layer(32)).update(*randn(2, 1, 2, 600, 32), 0)
    with pytest.raises(RuntimeError, match="in place"):
        keys[:, :, 10:].zero_()


@pytest.mark.parametrize("options", [{}, {"max_cache_len": 1000}], ids=str)
@pytest.mark.parametrize("kept", [40, 450])
def test_pruning_by_assignment(model, kept, options):
    caches, chosen = both(model, 600, **options), torch.randperm(600)[:kept].sort().values
    for cache in caches:
        for layer in cache.layers:
            layer.keys = layer.keys[:, :, chosen]
            layer.values = layer.values[:, :, chosen]
    assert caches[0].get_seq_length() == kept and bool(packed_tokens(caches[0])) == (kept > 256)
    assert 0 < difference(model, caches) < 0.03


@pytest.mark.parametrize("window", [None, 400])
def test_assigning_one_side(window):
    model = tiny_model("mistral", sliding_window=window)
    caches = both(model, 600)
    untouched = copy.deepcopy(caches[1])
    for cache in caches:
        cache.layers[1].values = cache.layers[1].values.flip(2)
    assert error(caches[0].layers[1].values, caches[1].layers[1].values) < 0.02
    assert difference(model, [copy.deepcopy(caches[0]), untouched]) > 0.1
    assert 0 < difference(model, caches) < 0.03 and packed_tokens(caches[0])


def test_sides_of_different_lengths_are_refused_until_they_agree(model):
    caches = both(model, 600)
    layer = caches[0].layers[0]
    keys, layer.keys = layer.keys, layer.keys[:, :, :100]
    with pytest.raises(ValueError, match="assign both"):
        difference(model, caches)
    layer.keys = keys
    assert 0 < difference(model, caches) < 0.03


def test_a_cache_filled_by_hand_keeps_nothing_dense(model):
    def live_bytes():
        gc.collect()
        storages = [x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor]
        return sum({x.data_ptr(): x.nbytes() for x in storages}.values())

    exact, cache = both(model, 3000)[1], TurboQuantCache(model.config, FINE)
    before = live_bytes()
    for index, (keys, values, _) in enumerate(exact):
        cache.update(keys, values, index)
    assert live_bytes() - before < 0.4 * len(exact) * (keys.nbytes + values.nbytes)
    assert 0 < difference(model, [cache, exact]) < 0.03


def test_reading_the_report_changes_nothing():
    vectors, outputs = randn(3, 1, 2, 601, 32), []
    for reads in (False, True):
        cache = TurboQuantCache(one_layer(32))
        pair = cache.update(*vectors[:2, :, :, :-1], 0)
        assert not reads or (cache.nbytes and not packed_tokens(cache))
        torch.nn.functional.scaled_dot_product_attention(vectors[2, :, :, :-1], *pair, is_causal=True)
        outputs.append(attend(cache, *vectors[..., -1:, :]))
    assert torch.equal(*outputs)


def test_the_report_tells_used_from_reserved(model):
    growing, preallocated = both(model, 2000)[0], both(model, 2000, max_cache_len=50000)[0]
    upkeep([layer.sequences for layer in growing.layers], 12)  # it makes room for steps only once they come
    rows = preallocated.layer_reports()
    used = sum(row.nbytes - row.reserved_nbytes for row in rows)
    assert used == growing.nbytes < preallocated.nbytes / 10
    assert f"{used:,} bytes used, against {2 * 2 * 2 * 2 * 2000 * 32 * 4:,} in float32" in preallocated.report()
    assert f"{preallocated.nbytes:,} held" in preallocated.report()
    assert {row.path for row in rows} == {"packed, not yet attended"}


def test_prefix_tuning():
    model = get_peft_model(tiny_model(), PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8)).eval()
    tokens, cache = random_tokens(1, 500), TurboQuantCache(model.config, FINE)

    def logits(model, tokens, **settings):
        settings |= {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        return torch.cat(model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **settings).logits)

    expected = logits(model, tokens)
    with pytest.warns(UserWarning, match="unpacked"):
        assert torch.equal(logits(model, tokens, **{CACHE_KEYWORD: cache}), expected)
    for index, (keys, values, _) in enumerate(model.get_prompt(1)):
        cache.update(keys, values, index)
    packed = logits(model.get_base_model(), torch.nn.functional.pad(tokens, (8, 0)), **{CACHE_KEYWORD: cache})
    assert 0 < error(packed, expected) < 0.03 and packed_tokens(cache)


def test_what_had_left_a_sliding_window_is_not_made_up_after_an_assignment(tmp_path):
    model = tiny_model("mistral", sliding_window=300)
    cache = both(model, 1000)[0]
    for layer in cache.layers:
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
    cache.save(tmp_path / "cache")
    for each in (cache, TurboQuantCache.load(tmp_path / "cache", model.config)):
        with pytest.raises(ValueError, match="dropped those before 701"):
            each.crop(-20)
