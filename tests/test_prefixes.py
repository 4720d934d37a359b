"""`save(input_ids=...)` and `keep_prefix`."""

import pytest
import torch
from helpers import DEVICE, FINE, error, feed, random_tokens, tiny_model
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from test_families import build, phi

from turboquant_hf import TurboQuantCache
from turboquant_hf.hf.running import CACHE_KEYWORD


def reloaded(model, tokens, path):
    feed(model, tokens, cache := TurboQuantCache(model.config, FINE), [tokens.shape[1]])
    cache.save(path / "cache", input_ids=tokens)
    return TurboQuantCache.load(path / "cache", model.config, device=DEVICE)


def edited(tokens, position):
    return torch.cat([tokens[:, :position], tokens[:, position:] + 1], 1)


def check_continues(model, cache, tokens):
    settings = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    logits = model.generate(tokens, **{CACHE_KEYWORD: cache}, **settings).logits[0]
    assert cache.get_seq_length() == tokens.shape[1] and error(logits, model(tokens).logits[:, -1]) < 0.03


@pytest.mark.parametrize(
    ("length", "edit", "kept"),
    [(600, 300, 300), (600, 490, 490), (600, 0, 0), (600, 600, 500), (500, 500, 499), (1, 1, 0)],
)
def test_a_document_is_reused_as_far_as_it_is_unchanged(tmp_path, length, edit, kept):
    model, tokens = tiny_model(), random_tokens(2, 600)
    cache, new = reloaded(model, tokens[:, :500], tmp_path), tokens[:, :length].clone()
    new[1:] = edited(new[1:], edit)
    assert cache.keep_prefix(new) == cache.get_seq_length() == kept
    check_continues(model, cache, new)


def test_tokens_that_came_after_the_save_are_never_taken_for_saved_ones(tmp_path):
    model, tokens = tiny_model(), random_tokens(1, 500)
    cache = reloaded(model, tokens, tmp_path)
    assert cache.keep_prefix(edited(tokens, 300)) == 300
    check_continues(model, cache, edited(tokens, 300))
    assert cache.keep_prefix(tokens[0].tolist()) == 300
    cache.reset()
    check_continues(model, cache, edited(tokens, 0))
    assert cache.keep_prefix(tokens) == 0


@pytest.mark.parametrize("change", ["reorder", "assign"])
def test_a_cache_that_was_changed_starts_over(tmp_path, change):
    cache = reloaded(tiny_model(), tokens := random_tokens(2, 500), tmp_path)
    if change == "reorder":
        cache.reorder_cache(torch.tensor([1, 0]))
    else:
        cache.layers[1].keys = cache.layers[1].keys.flip(2)
    assert cache.keep_prefix(tokens) == cache.get_seq_length() == 0


@pytest.mark.parametrize("family", ["mistral", "qwen3_5_text", "falcon_h1"])
def test_layers_that_cannot_go_back_start_over(tmp_path, family):
    model, tokens = build(family), random_tokens(1, 1000)
    for new, kept in ((tokens, 900), (edited(tokens, 350), 0)):
        cache = reloaded(model, tokens[:, :900], tmp_path)
        assert cache.keep_prefix(new) == kept
        check_continues(model, cache, new)


def test_equal_ids_that_may_not_mean_equal_keys(tmp_path):
    tokens = random_tokens(1, 500)
    assert reloaded(phi(), tokens[:, :350], tmp_path).keep_prefix(tokens) == 0
    tokens[0, 200] = 2
    assert reloaded(tiny_model(image_token_id=2), tokens, tmp_path).keep_prefix(tokens) == 200


def test_generates_own_output_is_taken(tmp_path):
    model = tiny_model()
    cache = TurboQuantCache(model.config)
    output = model.generate(random_tokens(1, 40), max_new_tokens=3, **{CACHE_KEYWORD: cache})
    cache.save(tmp_path / "cache", input_ids=output)
    assert cache.keep_prefix(output) == 42


def test_missing_or_wrong_ids_are_refused(tmp_path):
    model, tokens = tiny_model(), random_tokens(1, 40)
    cache = reloaded(model, tokens, tmp_path)
    for wrong in (tokens[:, :30], tokens.repeat(2, 1), tokens.float()):
        with pytest.raises(ValueError, match="ids"):
            cache.save(tmp_path / "cache", input_ids=wrong)
    with pytest.raises(ValueError, match="1 rows"):
        cache.keep_prefix(tokens.repeat(2, 1))
    assert cache.get_seq_length() == 40

    with safe_open(tmp_path / "cache", "pt") as file:
        save_file(
            {**load_file(tmp_path / "cache"), "input_ids": tokens[:, :9].clone()}, tmp_path / "cut", file.metadata()
        )
    with pytest.raises(ValueError, match="damaged: input_ids"):
        TurboQuantCache.load(tmp_path / "cut", model.config)
    cache.save(tmp_path / "plain")
    assert "input_ids" not in load_file(tmp_path / "plain")
    with pytest.raises(ValueError, match="input_ids="):
        TurboQuantCache.load(tmp_path / "plain", model.config).keep_prefix(tokens)
