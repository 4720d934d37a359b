"""`enable` and `disable`."""

import copy
import gc
import pickle
import warnings
import weakref

import pytest
import torch
from helpers import DEVICE, FINE, error, packed_tokens, paths, random_tokens, rows, tiny_config, tiny_model
from peft import LoraConfig, get_peft_model
from test_families import FAMILIES, build, phi
from test_masks import flash_model  # noqa: F401
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache, GenerationMixin, pipeline

from turboquant_hf import TurboQuantCache, disable, enable
from turboquant_hf.hf.running import CACHE_KEYWORD

SETTINGS = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def generate(model, tokens=None, **settings):
    output = model.generate(input_ids=random_tokens(1, 400) if tokens is None else tokens, **SETTINGS | settings)
    return output, output.past_key_values


def two_turns(model, mask, cache=None, **settings):
    """The logits of a padded batch's first and second turns. Each is told what to say, so that they can be compared."""
    tokens, logits = random_tokens(2, mask.shape[1]), []
    for length in (430, mask.shape[1] - 4):
        own = {"prefix_allowed_tokens_fn": lambda row, ids: [int(tokens[row, len(ids)])], CACHE_KEYWORD: cache}
        output, cache = generate(model, tokens[:, :length], attention_mask=mask[:, :length], **own, **settings)
        logits += output.logits
    return torch.stack(logits), cache


def check_fused(model):
    mask = (torch.arange(520, device=DEVICE) >= torch.tensor([[0], [150]], device=DEVICE)).long()
    expected, _ = two_turns(model, mask)
    enable(model, FINE)
    actual, cache = two_turns(model, mask)
    assert 0 < error(actual, expected) < 0.03
    return cache


def test_each_call_gets_a_fresh_cache_until_disabled():
    enable(model := tiny_model(), "compact")
    (first, cache), (second, other) = generate(model), generate(model)
    assert cache is not other and cache.recipe.name == "compact" and packed_tokens(cache)
    assert other.get_seq_length() == 403 and torch.equal(first.sequences, second.sequences)
    disable(model)
    assert type(generate(model)[1]) is DynamicCache and vars(model).keys() == vars(tiny_model()).keys()


def test_the_callers_choice_wins():
    enable(model := tiny_model())
    for cache in (DynamicCache(), TurboQuantCache(model.config, "extreme")):
        assert generate(model, **{CACHE_KEYWORD: cache})[1] is cache
    assert generate(model, use_cache=False)[1] is None


@pytest.mark.parametrize("settings", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 128}])
def test_ways_of_generating(settings):
    expected, _ = generate(model := tiny_model(), **settings)
    enable(model, FINE)
    actual, cache = generate(model, **settings)
    assert torch.equal(actual.sequences, expected.sequences) and packed_tokens(cache)


def test_an_enabled_assistant_with_a_sliding_window():
    model, assistant = tiny_model(), tiny_model("mistral", sliding_window=300)
    expected, _ = generate(model, max_new_tokens=12)
    enable(assistant)
    assert torch.equal(generate(model, assistant_model=assistant, max_new_tokens=12)[0].sequences, expected.sequences)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_static_is_preallocated_and_compiles(family):
    torch._dynamo.reset()
    expected, _ = generate(model := build(family))
    enable(model, FINE)
    model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True)
    actual, cache = generate(model, cache_implementation="static")
    assert cache.max_cache_len >= 403 and paths(cache) == {"fused"}
    assert 0 < error(torch.stack(actual.logits), torch.stack(expected.logits)) < 0.03


@pytest.mark.parametrize("family", FAMILIES)
def test_eager_models_decode_fused(family):
    (model := build(family)).set_attn_implementation("eager")
    unrouted = {"gpt2": "packed, in steps", "deepseek_v3": "dequantized"}
    assert paths(check_fused(model)) == {unrouted.get(family, "fused")}


@pytest.mark.parametrize("flash_model", [None, 400], indirect=True)
def test_flash_attention_decodes_fused_and_shows_its_queries_and_padding(flash_model):  # noqa: F811
    cache = check_fused(flash_model)
    assert paths(cache) == {"fused"} and not cache.layers[0].sequences.settings.is_blind
    assert rows(cache)[0].tally.real - rows(cache)[1].tally.real == 150


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_flex_attention_too(family):
    (model := build(family)).set_attn_implementation("flex_attention")
    with torch.compiler.set_stance("force_eager"):
        cache = check_fused(model)
        assert paths(cache) == {"fused"} and not cache.layers[1].sequences.settings.is_blind
        assert rows(cache, 1)[0].tally.real - rows(cache, 1)[1].tally.real == 150
        static, cache = generate(model, cache_implementation="static")
        assert error(torch.stack(static.logits), torch.stack(generate(model)[0].logits)) < 1e-3


def test_attention_weights_can_still_be_had():
    enable(model := tiny_model(attention="eager"))
    assert generate(model, output_attentions=True)[0].attentions[-1][0].shape == (1, 4, 1, 403)


def test_a_plain_forward_and_its_gradients_are_unchanged():
    model, found = tiny_model(attention="eager"), []
    for change in (disable, enable):
        change(model)
        with torch.enable_grad():
            loss = model(tokens := random_tokens(1, 30), labels=tokens).loss
            found.append(torch.autograd.grad(loss, model.model.embed_tokens.weight)[0])
    assert torch.equal(*found)


@pytest.mark.parametrize("is_wrapped_first", [False, True])
def test_through_peft(is_wrapped_first):
    model = tiny_model()
    if not is_wrapped_first:
        enable(model)
    wrapped = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"]))
    if is_wrapped_first:
        enable(wrapped)
    assert packed_tokens(generate(wrapped)[1])
    disable(wrapped)
    assert type(generate(wrapped)[1]) is DynamicCache


def test_other_models_copies_and_saved_files_are_independent(tmp_path):
    model = tiny_model(attention="eager")
    sibling = AutoModelForCausalLM.from_config(model.config).to(DEVICE)
    model.save_pretrained(tmp_path / "before")
    enable(model)
    model.save_pretrained(tmp_path / "after")
    assert all(x.read_bytes() == (tmp_path / "after" / x.name).read_bytes() for x in (tmp_path / "before").iterdir())
    assert type(generate(sibling)[1]) is DynamicCache and model.config._attn_implementation == "eager"

    twins = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    disable(model)
    del model
    assert all(paths(generate(twin)[1]) == {"fused"} for twin in twins)


def test_an_enabled_model_is_freed_without_the_collector(request):
    request.addfinalizer(gc.enable)
    enable(model := tiny_model(attention="eager"))
    gc.collect()
    gc.disable()
    alive = weakref.ref(model)
    del model
    assert alive() is None


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_phi_stays_packed_past_its_first_context(is_wrapped):
    model = phi()
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules=["o_proj"])) if is_wrapped else model
    enable(model, FINE)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*discards its cache")
        output, cache = generate(model, random_tokens(1, 398), max_new_tokens=6)
    assert packed_tokens(cache) and cache.get_seq_length() == 403
    assert error(output.logits[-1], model(output.sequences[:, :-1], use_cache=False).logits[:, -1]) < 0.03


def test_a_pipeline_carries_no_conversation_along(smollm, request, monkeypatch):
    model, tokenizer = smollm
    request.addfinalizer(lambda: disable(model))
    enable(model)
    lengths, update = [], TurboQuantCache.update
    monkeypatch.setattr(
        TurboQuantCache, "update", lambda x, *args, **kw: lengths.append(x.get_seq_length()) or update(x, *args, **kw)
    )
    ask = pipeline("text-generation", model, tokenizer=tokenizer, max_new_tokens=3, do_sample=False)
    assert ask("The capital of France is") == ask("The capital of France is") and lengths.count(0) == 2


def test_what_cannot_be_packed_is_refused_and_left_alone():
    model = tiny_model("mamba")
    with pytest.raises(ValueError, match="no attention layer"):
        enable(model)
    assert vars(model).keys() == vars(tiny_model("mamba")).keys()
    with pytest.raises(TypeError, match="can generate"):
        enable(AutoModel.from_config(tiny_config()))
    with pytest.raises(ValueError, match="unknown recipe"):
        enable(tiny_model(), "tiny")


def test_unknown_hooks_are_refused(monkeypatch):
    monkeypatch.setattr(GenerationMixin, "_prepare_cache_for_generation", lambda self, settings: None)
    with pytest.raises(RuntimeError, match=r"does not know how transformers 5\."):
        enable(tiny_model())
    monkeypatch.undo()
    enable(model := tiny_model())
    monkeypatch.setattr("turboquant_hf.hf.serving.transformers.__version__", "5.99.0")
    with pytest.raises(RuntimeError, match=r"needs transformers 5\.27, and this is 5\.99\.0"):
        model.generate_batch([[3, 4]], max_new_tokens=1)
