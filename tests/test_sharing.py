"""Copies, beams and padded rows share what they can, and never see one another's tokens."""

import copy
import gc
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from helpers import DEVICE, attend, error, feed, fill, held_bytes, one_layer, randn, random_tokens, rows, tiny_model

from turboquant_hf import TurboQuantCache
from turboquant_hf.format.constants import constant
from turboquant_hf.storage import pool


def filled(tokens, width=128, dtype=torch.bfloat16):
    cache = TurboQuantCache(one_layer(width))
    fill(cache, randn(1, 2, tokens, width, dtype=dtype))
    return cache


def decode(cache, steps, after=lambda: None):
    for _ in range(steps):
        token = randn(len(rows(cache)), 2, 1, cache.layers[0].sequences.forms[0].width, dtype=cache.layers[0].dtype)
        attend(cache, token, token)
        after()


def test_a_copy_costs_little():
    cache = filled(16384)
    alone, twin = cache.nbytes, copy.deepcopy(cache)
    decode(twin, 70)
    assert alone < held_bytes(cache, twin) <= 1.25 * alone


def test_beams_cost_little_and_reordering_copies_no_page():
    cache = filled(16384)
    alone, runs = cache.nbytes, rows(cache)[0].history.runs
    cache.batch_repeat_interleave(4)
    decode(cache, 140, lambda: cache.reorder_cache(torch.randint(4, (4,))))
    assert all(row.history.runs[: len(runs)] == runs for row in rows(cache))
    assert alone < cache.nbytes <= 1.4 * alone


@pytest.mark.parametrize("chunk", [None, 500])
def test_padding_costs_little(chunk):
    model, held = tiny_model(head_dim=128, dtype=torch.bfloat16), []
    tokens = random_tokens(4, 4000)
    tokens[1:, :-100] = 0
    for batch in (tokens[:1], tokens):
        cache, settings = TurboQuantCache(model.config), {"max_new_tokens": 2, "prefill_chunk_size": chunk}
        model.generate(batch, attention_mask=(batch != 0).long(), past_key_values=cache, **settings)
        held.append(cache.nbytes)
    assert held[0] < held[1] <= 1.7 * held[0]


@pytest.mark.parametrize("length", [0, 5, 200, 256, 480])
def test_a_crop_into_blank_pages(length):
    model, tokens = tiny_model(), random_tokens(1, 1000)
    tokens[:, :500], mask = 0, (torch.arange(1000, device=DEVICE) >= 500).long()[None]
    cache = TurboQuantCache(model.config, "quality")
    first = feed(model, tokens, cache, [990, 10], mask)
    assert rows(cache)[0].history.runs[0].segment.is_blank
    cache.crop(length - 1000)
    inputs = {"attention_mask": mask[:, :990], "position_ids": (mask.cumsum(1) - 1).clamp_min(0)[:, length:990]}
    model(tokens[:, length:990], past_key_values=cache, **inputs)
    inputs = {"attention_mask": mask, "position_ids": mask.cumsum(1)[:, 990:] - 1}
    exact = model(tokens[:, 500:]).logits[:, -10:]
    assert error(model(tokens[:, 990:], past_key_values=cache, **inputs).logits, exact) < 1.5 * error(first, exact)


def test_no_sharer_changes_another_and_pages_go_with_their_last_user():
    cache = filled(3000, 32, torch.float32)
    before, (cropped, grown) = cache.layers[0].keys.clone(), (copy.deepcopy(cache) for _ in range(2))
    cropped.crop(-2000)
    for each in (cropped, grown):
        decode(each, 300)
    assert torch.equal(cache.layers[0].keys, before)
    slabs = [weakref.ref(run.codes[0].slab.memory) for run in rows(cache)[0].history.runs]
    gc.disable()  # memory must not wait for a collection
    try:
        del cache, each
        assert all(slab() is not None for slab in slabs)
        del grown
        assert not any(slab() is not None for slab in slabs)
    finally:
        gc.enable()
    assert error(cropped.layers[0].keys[:, :, :1000], before[:, :, :1000]) < 0.1


@pytest.mark.parametrize("kept", [1000, 1450])
@pytest.mark.parametrize("way", ["save", "pickle", "torch.save"])
def test_a_stored_cache_holds_no_other_tokens(way, kept, tmp_path):
    vectors, cache = randn(2, 2, 1500, 32), TurboQuantCache(one_layer(32))
    attend(cache, vectors, vectors)
    twin = copy.deepcopy(cache)
    twin.batch_select_indices(torch.tensor([0]))
    twin.crop(kept - 1500)
    if way == "save":
        twin.save(tmp_path / "cache")
        stored = (tmp_path / "cache").read_bytes()
    else:
        (pickle.dump if way == "pickle" else torch.save)(twin, file := io.BytesIO())
        stored = file.getvalue()

    def count(rows_of_numbers):
        return sum(x.cpu().contiguous().view(torch.uint8).numpy().tobytes() in stored for x in rows_of_numbers)

    own, other = (torch.cat([run.codes[0].tensor for run in row.history.runs])[:, 0, 0] for row in rows(cache))
    assert count(own[:7]) == 7 and count(vectors[0, 0, :4]) == 4
    assert count(other) == count(vectors[1, 0]) == count(vectors[0, 0, kept:]) == 0
    assert count((vectors[0, 0, kept:] * 32**-0.5).bfloat16()) == 0  # logged queries
    assert kept > 1408 or count([*own[8:], own[7, kept % 128 :]]) == 0


def test_copies_in_threads():
    cache, vectors = filled(1000, 32, torch.float32), randn(4, 1, 2, 300, 32)

    def go_on(own):
        twin = copy.deepcopy(cache)
        twin.crop(-200)
        return [attend(twin, token, token) for token in own.split(1, 2)][-1]

    with ThreadPoolExecutor(4) as threads:
        assert all(error(out, go_on(own)) < 1e-5 for out, own in zip(threads.map(go_on, vectors), vectors, strict=True))


def test_stand_ins_go_on_showing_their_own_tokens():
    cache, token = filled(1000, 32, torch.float32), randn(1, 2, 1, 32)
    keys, _ = cache.update(token, token, 0)
    before = keys + 0
    decode(cache, 300)
    assert torch.equal(keys + 0, before)


def failing_allocations(monkeypatch, allowed):
    allocate, count = pool.PagePool.allocate, iter(range(allowed))

    def failing(*args, **options):
        if next(count, None) is None:
            raise torch.OutOfMemoryError("out of memory")
        return allocate(*args, **options)

    monkeypatch.setattr(pool.PagePool, "allocate", failing)


@pytest.mark.parametrize("room", [None, 2000])
@pytest.mark.parametrize(("length", "allocations"), [(256, 16), (440, 4)], ids=["a fit", "a page"])
def test_running_out_of_memory_while_packing_between_steps(monkeypatch, length, allocations, room):
    model, tokens = tiny_model(), random_tokens(2, 1000)
    feed(model, tokens, start := TurboQuantCache(model.config, max_cache_len=room), [length - 1, 1])
    expected = feed(model, tokens[:, length:], copy.deepcopy(start), [1, 1])
    for allowed in range(allocations):
        cache = copy.deepcopy(start)
        with monkeypatch.context() as machine, pytest.raises(torch.OutOfMemoryError):
            failing_allocations(machine, allowed)
            feed(model, tokens[:, length:], cache, [1])
        assert {layer.get_seq_length() for layer in cache.layers} == {length}
        assert error(feed(model, tokens[:, length:], cache, [1, 1]), expected) < 1e-3


@pytest.mark.parametrize("allowed", [2, 4, 5])
def test_running_out_of_memory_while_packing_a_prompt(monkeypatch, allowed):
    model, tokens = tiny_model(num_hidden_layers=1), random_tokens(1, 602)
    cache, exact = TurboQuantCache(model.config, "quality"), model(tokens).logits
    with monkeypatch.context() as machine, pytest.warns(UserWarning, match="out of memory"):
        failing_allocations(machine, allowed)
        assert error(feed(model, tokens, cache, [600]), exact[:, :600]) < 1e-5
    assert 0 < error(feed(model, tokens[:, 600:], cache, [1, 1]), exact[:, 601:]) < 0.3
    assert cache.layer_reports()[0].packed


def test_threads_that_make_a_constant_at_once_get_the_same():
    both = Barrier(2)
    made = constant(lambda: torch.tensor(both.wait()))
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda _: made(), range(2))
    assert first is second is made()
