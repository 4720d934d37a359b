"""Saved caches."""

import json
import os
from pathlib import Path

import pytest
import torch
from helpers import (
    DEVICE,
    attend,
    error,
    feed,
    one_layer,
    packed_tokens,
    python,
    randn,
    random_tokens,
    tiny_config,
    tiny_model,
)

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.hf import saving

DATA = Path(__file__).parent / "data"
CONTINUE = """
import sys, torch
from helpers import *
model = tiny_model()
with torch.no_grad():
    cache = TurboQuantCache.load(sys.argv[1], model.config)
    torch.save(feed(model, random_tokens(2, 1400), cache, [1, 1390, 9]), sys.argv[2])
"""


@pytest.fixture
def saved(tmp_path):
    model = tiny_model()
    cache = TurboQuantCache(model.config)
    feed(model, random_tokens(2, 401), cache, [400, 1])
    cache.save(tmp_path / "cache.safetensors")
    return model, cache, tmp_path / "cache.safetensors"


def test_a_new_process_continues_through_a_refit_with_the_same_logits(saved, tmp_path):
    model, cache, path = saved
    python("-c", CONTINUE, path, tmp_path / "logits")
    assert error(torch.load(tmp_path / "logits"), feed(model, random_tokens(2, 1400), cache, [1, 1390, 9])) < 1e-5


@pytest.mark.parametrize("length", [0, 20, 400])
@pytest.mark.parametrize("recipe", ["paper-2.5", "polar", Recipe(value_bits="exact", layers={1: {"key_bits": [5, 2]}})])
def test_every_kind_of_recipe_round_trips(tmp_path, recipe, length):
    model = tiny_model(dtype=torch.bfloat16)
    cache = TurboQuantCache(model.config, recipe)
    if length:
        model(random_tokens(1, length), past_key_values=cache)
    cache.save(tmp_path / "cache")
    loaded = TurboQuantCache.load(tmp_path / "cache", model.config)
    assert loaded.recipe == cache.recipe
    assert torch.equal(*(feed(model, random_tokens(1, 302), each, [1, 300, 1]) for each in (cache, loaded)))
    assert packed_tokens(loaded)


def test_a_file_of_format_1_decodes_as_it_did_when_written():
    """Never regenerate these two files: they stand for what users have saved."""
    config = tiny_config(num_hidden_layers=4, num_key_value_heads=1)
    cache = TurboQuantCache.load(DATA / "format-1.safetensors", config, device=DEVICE)
    for index, expected in enumerate(json.loads((DATA / "format-1.json").read_text())):
        layer = cache.layers[index]
        assert error(torch.stack([layer.keys, layer.values])[:, 0, 0, 5::60].cpu(), torch.tensor(expected)) < 5e-3
    assert all(row.packed for row in cache.layer_reports())


def test_a_failed_save_keeps_the_old_file(saved, monkeypatch):
    _, cache, path = saved
    before = path.read_bytes()

    def fail(tensors, draft, metadata):
        draft.write_bytes(b"half")
        raise OSError("disk full")

    monkeypatch.setattr(saving, "save_file", fail)
    with pytest.raises(OSError, match="disk full"):
        cache.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o002, 0o664), (0o077, 0o600)])
def test_a_new_file_follows_the_umask_which_is_never_changed(tmp_path, monkeypatch, umask, mode):
    set_umask = os.umask
    monkeypatch.setattr(os, "umask", lambda mask: pytest.fail("other threads would make files under this umask"))
    before = set_umask(umask)
    try:
        TurboQuantCache(tiny_config()).save(tmp_path / "cache")
    finally:
        set_umask(before)
    assert (tmp_path / "cache").stat().st_mode & 0o777 == mode


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_that_is_replaced_keeps_its_mode(saved, mode):
    _, cache, path = saved
    path.chmod(mode)
    cache.save(path)
    assert path.stat().st_mode & 0o777 == mode


def test_names_at_the_file_systems_limits(tmp_path):
    path, recipe = tmp_path / ("x" * 255), Recipe(name=os.fsdecode(b"caf\xe9.yaml"))
    TurboQuantCache(tiny_config(), recipe).save(path)
    assert TurboQuantCache.load(path, tiny_config()).recipe.name == recipe.name


def test_a_layer_that_was_given_no_tokens(tmp_path):
    cache = TurboQuantCache(tiny_config())
    cache.update(*torch.zeros(2, 1, 2, 0, 32, device=DEVICE), 0)
    cache.save(tmp_path / "cache")
    assert TurboQuantCache.load(tmp_path / "cache", tiny_config()).get_seq_length() == 0


@pytest.mark.parametrize("kept", [0, 100, -1])
def test_a_truncated_file(saved, kept):
    model, _, path = saved
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match="truncated or damaged"):
        TurboQuantCache.load(path, model.config)


@pytest.mark.parametrize(
    "change", [{"family": "qwen2"}, {"num_hidden_layers": 3}, {"head_dim": 16}, {"rope_theta": 5e5}]
)
def test_another_models_cache(saved, change):
    with pytest.raises(ValueError, match="another model's cache"):
        TurboQuantCache.load(saved[2], tiny_config(**change))


def test_hub_models_of_one_shape_are_told_apart_by_name(tmp_path):
    TurboQuantCache(tiny_config(name_or_path="maker/base")).save(tmp_path / "cache")
    TurboQuantCache.load(tmp_path / "cache", tiny_config(name_or_path=str(tmp_path)))
    with pytest.raises(ValueError, match="'base', and this model's is 'instruct'"):
        TurboQuantCache.load(tmp_path / "cache", tiny_config(name_or_path="maker/instruct"))


def test_a_cache_that_was_cropped_into_its_padding(tmp_path):
    vectors, mask = randn(1, 2, 400, 32), torch.ones(400, 400, dtype=torch.bool, device=DEVICE).tril()
    vectors[:, :, :200], mask[:, :200] = vectors[:, :, :1].clone(), False
    attend(cache := TurboQuantCache(config := one_layer(32)), vectors, vectors, mask=mask)
    cache.crop(-300)
    cache.save(tmp_path / "cache")
    assert torch.equal(
        TurboQuantCache.load(tmp_path / "cache", config, device=DEVICE).layers[0].keys, cache.layers[0].keys
    )
