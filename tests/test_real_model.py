"""Fidelity on SmolLM2-135M-Instruct, which is downloaded at first use."""

import argparse
import inspect

import pytest
import torch
from helpers import DEVICE, PROSE, feed, kl, packed_tokens
from transformers import DynamicCache, pipeline

from turboquant_hf import TurboQuantCache
from turboquant_hf.eval.feeding import score_window

CODE = inspect.getsource(argparse)[20000:]


def tokens_of(tokenizer, text, count):
    return tokenizer(text[: 10 * count], return_tensors="pt").input_ids[:, :count].to(DEVICE)


def mean_kl(model, window, recipes, prefill, step, last=256):
    caches = {"exact": DynamicCache(config=model.config)} | {
        name: TurboQuantCache(model.config, name) for name in recipes
    }
    scores = score_window(model, window, caches, prefill, step)
    assert all(packed_tokens(caches[name]) > 0.7 * len(window) for name in recipes)
    return {name: sum(scores[name]["kl"][-last:]) / len(scores[name]["kl"][-last:]) for name in recipes}


@pytest.mark.parametrize("text", [PROSE, CODE], ids=["prose", "code"])
def test_the_presets_keep_their_kl(smollm, text):
    model, tokenizer = smollm
    found = mean_kl(model, tokens_of(tokenizer, text, 2048)[0], ["quality", "default", "compact", "paper"], 1792, 16)
    assert 0 < found["quality"] < 0.0025 and found["default"] < 0.005 and found["compact"] < 0.02 < found["paper"]


def test_a_one_token_prompt_and_a_switch_from_prose_to_code(smollm):
    model, tokenizer = smollm
    window = torch.cat([tokens_of(tokenizer, PROSE, 1300), tokens_of(tokenizer, CODE, 700)], 1)[0]
    assert mean_kl(model, window, ["default"], 1, 64)["default"] < 0.007


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_padded_row_is_as_faithful_as_alone(smollm, attention, request):
    model, tokenizer = smollm
    model.set_attn_implementation(attention)
    request.addfinalizer(lambda: model.set_attn_implementation("sdpa"))
    row, padding = tokens_of(tokenizer, PROSE, 728), 300
    exact, cache = model(row).logits[:, 600:], TurboQuantCache(model.config, "default")
    alone = kl(exact, feed(model, row, cache, [600, *[16] * 8]))
    pads = torch.stack([torch.full((padding,), tokenizer.eos_token_id), torch.randint(1000, (padding,))]).to(DEVICE)
    batch = torch.cat([pads, row.expand(2, -1)], 1)
    mask = (torch.arange(batch.shape[1], device=DEVICE) >= padding).long().expand(2, -1)
    padded = feed(model, batch, TurboQuantCache(model.config, "default"), [900, *[16] * 8], mask)
    assert packed_tokens(cache) and all(0 < kl(exact[0], logits) < 2 * alone for logits in padded)


def test_pipeline(smollm):
    model, tokenizer = smollm
    prompt = f"The password is tangerine.\n{PROSE[:2500]}\nAs said above, the password is"
    cache, generator = TurboQuantCache(model.config), pipeline("text-generation", model, tokenizer=tokenizer)
    text = generator(prompt, past_key_values=cache, max_new_tokens=5, do_sample=False, return_full_text=False)
    assert "tangerine" in text[0]["generated_text"] and packed_tokens(cache)
