"""Fidelity on SmolLM2-135M-Instruct and pythia-410m, which are downloaded at first use.

Bounds on ordinary text are one and a half to two times the KL measured.
"""

import pytest
import torch
from helpers import CODE, DEVICE, PROSE, feed, kl, packed_tokens
from transformers import DynamicCache, pipeline

from turboquant_hf import TurboQuantCache
from turboquant_hf.eval.feeding import score_window
from turboquant_hf.hf.running import forward


def tokens_of(tokenizer, text, count):
    return tokenizer(text[: 10 * count], return_tensors="pt").input_ids[:, :count].to(DEVICE)


def mean_kl(model, window, recipes, prefill, step, last=256):
    caches = {"exact": DynamicCache(config=model.config)} | {
        name: TurboQuantCache(model.config, name) for name in recipes
    }
    scores = score_window(model, window, caches, prefill, step)
    assert all(packed_tokens(caches[name]) > len(window) - 230 for name in recipes)
    return {name: sum(scores[name]["kl"][-last:]) / len(scores[name]["kl"][-last:]) for name in recipes}


@pytest.mark.parametrize(
    ("name", "text", "length", "bounds"),
    [
        ("smollm", PROSE, 2048, {"quality": 0.00075, "default": 0.001, "compact": 0.0015, "extreme": 0.003}),
        ("smollm", CODE, 2048, {"quality": 0.0005, "default": 0.0009, "compact": 0.003, "extreme": 0.0075}),
        ("pythia", PROSE, 1024, {"default": 0.0003, "compact": 0.001, "extreme": 0.0035}),
    ],
    ids=["smollm-prose", "smollm-code", "pythia-prose"],
)
def test_the_presets_keep_their_kl(name, text, length, bounds, request):
    model, tokenizer = request.getfixturevalue(name)
    found = mean_kl(model, tokens_of(tokenizer, text, length)[0], bounds, length - 256, 32)
    assert all(bound / 4 < found[recipe] < bound for recipe, bound in bounds.items()), found


@pytest.mark.parametrize(
    ("name", "before", "dull", "repeats"),
    [
        ("smollm", 0, "\n", 260),
        ("pythia", 0, " the same old story,", 100),
        ("smollm", 260, "\n", 300),
        ("pythia", 260, " the", 500),
    ],
    ids=["newlines", "a phrase", "in mid-text", "a word in mid-text"],
)
def test_a_dull_stretch_does_not_spoil_the_text_after_it(name, before, dull, repeats, request):
    model, tokenizer = request.getfixturevalue(name)
    prose, stretch = tokens_of(tokenizer, PROSE, 661)[0], tokens_of(tokenizer, dull, 9)[0].repeat(repeats)
    window = torch.cat([prose[:before], stretch, prose[260:]])
    found = mean_kl(model, window, ["default", "compact", "extreme"], before or len(stretch), 50, last=48)
    assert found["default"] < 0.01 and max(found["compact"], found["extreme"]) < 0.03


@pytest.mark.parametrize("name", ["smollm", "pythia"])
def test_continuing_the_first_of_two_documents(name, request):
    model, tokenizer = request.getfixturevalue(name)
    first, second = tokens_of(tokenizer, PROSE, 348), tokens_of(tokenizer, CODE, 100)
    tokens = torch.cat([first[:, :300], second, first[:, 300:]], 1)
    positions = torch.tensor([[*range(300), *range(100), *range(300, 348)]], device=DEVICE)
    document = torch.tensor([0] * 300 + [1] * 100 + [0] * 48, device=DEVICE)
    mask, cache = (document[:, None] == document).tril()[None, None], TurboQuantCache(model.config, "default")
    for part in (slice(0, 400), slice(400, 448)):
        inputs = {"attention_mask": mask[..., part, : part.stop], "position_ids": positions[:, part]}
        logits = forward(model, tokens[:, part], cache, **inputs)
    assert packed_tokens(cache) and kl(model(first).logits[:, 300:], logits) < 0.003


def test_a_one_token_prompt_and_a_switch_from_prose_to_code(smollm):
    model, tokenizer = smollm
    window = torch.cat([tokens_of(tokenizer, PROSE, 1300), tokens_of(tokenizer, CODE, 700)], 1)[0]
    assert mean_kl(model, window, ["default"], 1, 64)["default"] < 0.0023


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
