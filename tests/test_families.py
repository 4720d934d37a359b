"""Model families, each as a tiny random-weight model."""

import copy
import warnings

import pytest
import sweep
import torch
from helpers import (
    DEVICE,
    FINE,
    TINY,
    against_exact,
    attend,
    error,
    feed,
    one_layer,
    packed_tokens,
    paths,
    randn,
    random_tokens,
    tiny_config,
    tiny_model,
)
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import (
    AutoConfig,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    DynamicCache,
    EncoderDecoderCache,
)

from turboquant_hf import TurboQuantCache

SIZES = [430, *[1] * 12, 4, 450, 1, 1]  # two turns, each past the sliding windows
ALTERNATING = {"sliding_window": 300, "layer_types": ["sliding_attention", "full_attention"]}
NO_HEAD_FIELDS = {"head_dim": "omit", "num_key_value_heads": "omit"}
GEMMA4 = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8,
}
LINEAR = {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
LATENT = {
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
    "head_dim": "omit",
}
MAMBA = {"mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 64}
FAMILIES = {
    "llama": ("fused", {}),
    "mistral": ("fused", {"sliding_window": 300}),
    "qwen2": ("fused", {}),
    "qwen3": ("fused", {}),
    "phi3": ("fused", {"head_dim": "omit"}),
    "gpt2": ("fused", NO_HEAD_FIELDS),
    "gpt_neox": ("fused", NO_HEAD_FIELDS),
    "gemma2": (
        "packed, in steps",
        {**ALTERNATING, "attention": "eager", "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 8},
    ),
    "gemma3_text": ("fused", {**ALTERNATING, "query_pre_attn_scalar": 8}),
    "gemma4_text": ("fused", {**GEMMA4, "sliding_window": 300, "layer_types": ALTERNATING["layer_types"] * 2}),
    "gpt_oss": ("packed, in steps", {**ALTERNATING, "num_local_experts": 2, "num_experts_per_tok": 2}),
    "mixtral": ("fused", {"num_local_experts": 2, "num_experts_per_tok": 2}),
    "qwen3_5_text": ("fused", {**LINEAR, "layer_types": ["linear_attention", "full_attention"]}),
    "falcon_h1": ("fused", MAMBA),
    "deepseek_v3": ("dequantized", {**LATENT, "num_key_value_heads": 4}),
}


def build(family):
    model = tiny_model(family, **FAMILIES[family][1])
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.fill_(6)
        if family == "gemma4_text" and name.endswith("q_norm.weight"):
            parameter.data.fill_(0.3)  # it does not scale its logits
    return model


@pytest.mark.parametrize("family", FAMILIES)
def test_family(family, tmp_path):
    model, tokens = build(family), random_tokens(2, sum(SIZES))
    difference, cache = against_exact(model, tokens, SIZES)
    assert 0 < difference < 0.03
    assert paths(cache) == {FAMILIES[family][0]}
    cache.save(tmp_path / "cache")
    loaded = TurboQuantCache.load(tmp_path / "cache", model.config, device=DEVICE)
    assert torch.equal(*(feed(model, tokens, each, [1, 200, 1]) for each in (cache, loaded)))


def test_shared_layers_store_nothing_twice():
    _, cache = against_exact(build("gemma4_text"), random_tokens(1, 431), [430, 1])
    assert [index for index, row in enumerate(cache.layer_reports()) if row.nbytes] == [0, 1]


@pytest.mark.parametrize("window", [100, 600])
def test_a_sliding_layer_stops_growing(window):
    model, tokens = tiny_model("mistral", sliding_window=window), random_tokens(1, 256)
    cache, sizes = TurboQuantCache(model.config), []
    for _ in range(40):
        model(tokens, past_key_values=cache)
        sizes.append(cache.nbytes)
    dense = sum(row.dense_nbytes for row in cache.layer_reports())
    assert max(sizes[20:]) <= max(sizes[:20]) < (1.25 if window == 100 else 0.7) * dense
    assert bool(packed_tokens(cache)) == (window == 600)


def test_speculation_past_a_sliding_window():
    model, tokens = build("gemma3_text"), random_tokens(1, 20).repeat(1, 25)
    cache = TurboQuantCache(model.config, FINE)
    out = model.generate(tokens, past_key_values=cache, max_new_tokens=20, prompt_lookup_num_tokens=6, do_sample=False)
    assert packed_tokens(cache) and torch.equal(out, model.generate(tokens, max_new_tokens=20, do_sample=False))
    with pytest.raises(ValueError, match="sliding window has dropped"):
        cache.crop(-300)
    assert {layer.get_seq_length() for layer in cache.layers} == {519}


def test_passing_max_cache_len_leaves_recurrent_layers_as_they_were():
    model, tokens = build("qwen3_5_text"), random_tokens(1, 420)
    model(tokens[:, :400], past_key_values=(cache := TurboQuantCache(model.config, FINE, max_cache_len=410)))
    with pytest.raises(ValueError, match="max_cache_len"):
        model(tokens[:, 400:], past_key_values=cache)
    assert error(model(tokens[:, 400:401], past_key_values=cache).logits, model(tokens).logits[:, 400:401]) < 0.03


def test_padding_is_recognised_where_the_mask_is_hidden():
    model, tokens, logits = build("deepseek_v3"), random_tokens(1, 1102), []
    mask = (torch.arange(1102, device=DEVICE) >= 800).long()[None]
    for pad in (0, 7):
        cache = TurboQuantCache(model.config)
        logits.append(feed(model, tokens.where(mask > 0, pad), cache, [1100, 1, 1], mask))
        assert all(layer.sequences.rows[0].tail.parts.pins.min() == 800 for layer in cache.layers)
    assert error(*logits) < 1e-4


def test_latents_that_go_straight_to_attention_keep_their_page_means():
    config, drift = one_layer(32), torch.linspace(0, 20, 700, device=DEVICE)[:, None]
    config.kv_lora_rank, config.num_key_value_heads = 32, 1
    cache, (keys, values, query) = TurboQuantCache(config), randn(3, 1, 1, 700, 32)
    attend(cache, keys[:, :, :-1], (values + drift)[:, :, :-1])
    held = cache.update(keys[:, :, -1:], (values + drift)[:, :, -1:], 0)
    actual, expected = (sdpa(query[:, :, :1], *pair, scale=0.01) for pair in (held, (keys, values + drift)))
    assert packed_tokens(cache) and error(actual, expected) < 0.01


def test_latent_attention_starves_neither_slot():
    model = tiny_model("deepseek_v3", **{**LATENT, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, num_key_value_heads=4)
    _, cache = against_exact(model, random_tokens(1, 1101), [1100, 1], "default")
    assert all(min(row.key_bits, row.value_bits) >= 4 for row in cache.layer_reports())


def test_a_vision_language_models_decoder():
    vision = {
        "model_type": "clip_vision_model",
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    text = {"model_type": "llama", **TINY}
    config = AutoConfig.for_model(
        "llava", text_config=text, vision_config={**vision, "image_size": 16, "patch_size": 4}, image_token_index=127
    )
    model, tokens = AutoModelForImageTextToText.from_config(config).to(DEVICE).eval(), random_tokens(1, 400)
    tokens[:, 10:26] = 127
    settings = {"pixel_values": torch.randn(1, 3, 16, 16, device=DEVICE), "max_new_tokens": 8, "do_sample": False}
    cache = TurboQuantCache(model.config, FINE)
    assert torch.equal(model.generate(tokens, past_key_values=cache, **settings), model.generate(tokens, **settings))
    assert paths(cache) == {"fused"}


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("family", ["bart", "t5"])
def test_an_encoder_decoders_self_attention(family, wrapped):
    bart = {
        "encoder_layers": 1,
        "decoder_layers": 2,
        "encoder_attention_heads": 2,
        "decoder_attention_heads": 4,
        "init_std": 0.15,
    }
    sizes = (
        bart if family == "bart" else {"num_layers": 1, "num_decoder_layers": 2, "num_heads": 2, "d_kv": 32, "d_ff": 64}
    )
    config = AutoConfig.for_model(family, vocab_size=128, d_model=64, decoder_start_token_id=2, **sizes)
    model = AutoModelForSeq2SeqLM.from_config(config).to(DEVICE).eval()
    settings = {
        "decoder_input_ids": random_tokens(1, 400),
        "max_new_tokens": 6,
        "num_beams": 2,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    cache = TurboQuantCache(model.config, FINE)
    given = EncoderDecoderCache(cache, DynamicCache()) if wrapped else cache
    plain = EncoderDecoderCache(DynamicCache(), DynamicCache())
    ours, exact = (
        model.generate(random_tokens(1, 30), **settings, **own)
        for own in ({"past_key_values": given}, {"past_key_values": plain})
    )
    assert 0 < error(torch.stack(ours.logits), torch.stack(exact.logits)) < 0.03
    assert paths(cache) == {"fused"}


@pytest.mark.parametrize(
    ("kind", "name", "parts"),
    [
        ("image-to-text", "blip", None),
        ("image-to-text", "blip-2", {"text_config": "t5"}),
        ("image-to-text", "mllama", None),
        ("image-to-text", "vision-encoder-decoder", None),
        ("speech", "speech-encoder-decoder", None),
        *(("decoder-with-states", name, None) for name in ("bart", "bert", "gpt2", "musicgen", "trocr", "whisper")),
    ],
)
def test_cross_attention_whatever_the_config_says(kind, name, parts):
    path, reason = sweep.outcome(kind, name, parts)
    assert path in ("fused", "packed, in steps", "dequantized") and not reason, reason


def test_musicgen_runs_in_forward_and_refuses_to_generate_wrongly():
    model, source = sweep.small_model("speech", "musicgen"), {"input_ids": random_tokens(2, 9)}
    cache = TurboQuantCache(model.config, FINE)
    with pytest.raises(ValueError, match=r"MusicgenForConditionalGeneration\.generate writes its prompt twice"):
        sweep.by_generate(model, source, cache)
    exact = model(**source, decoder_input_ids=sweep.TOKENS, use_cache=False).logits[:, sweep.SIZES[0] :]
    assert error(sweep.by_forward(model, source, cache)[0], exact) < 0.03 and packed_tokens(cache)


def test_cross_attention_is_not_cut_to_the_decoders_window():
    model, source, tokens = sweep.small_model("encoder-decoder", "t5gemma"), random_tokens(1, 900), random_tokens(1, 12)
    assert model.config.decoder.sliding_window == 300
    cache = TurboQuantCache(model.config)
    ours = [model(source, decoder_input_ids=piece, past_key_values=cache).logits for piece in tokens.split([10, 2], 1)]
    assert error(torch.cat(ours, 1), model(source, decoder_input_ids=tokens, use_cache=False).logits) < 1e-5


def test_a_decoder_deeper_than_the_encoder_it_came_with():
    model = sweep.small_model("causal", "bart", encoder_layers=1, decoder_layers=2)
    tokens, cache = random_tokens(1, 402), TurboQuantCache(model.config, FINE)
    assert error(feed(model, tokens, cache, [400, 2]), model(tokens, use_cache=False).logits[:, 400:]) < 0.03
    assert [row.packed > 0 for row in cache.layer_reports()[:2]] == [True, True]


@pytest.mark.parametrize("max_cache_len", [None, 420])
@pytest.mark.parametrize("name", ["blip", "mllama"])
def test_a_cache_with_an_image_is_copied_cropped_saved_and_reset(name, max_cache_len, tmp_path):
    model, tokens = sweep.small_model("image-to-text", name), random_tokens(2, 404)
    decoder = model.text_decoder if name == "blip" else model.model.language_model
    for parameter_name, parameter in decoder.named_parameters():
        if parameter_name.endswith("attn_gate"):
            parameter.data.fill_(1)  # Mllama's start shut
    argument = "encoder_hidden_states" if name == "blip" else "cross_attention_states"
    first, second = torch.randn(2, 2, 500, 128, device=DEVICE)

    def run(cache, start, stop, image, rows=slice(None)):
        given = {argument: image[rows]} if name == "blip" or not start else {}
        if name == "mllama":
            given["cross_attention_mask"] = torch.zeros(1, 1, stop - start, 500, device=DEVICE)
        return decoder(tokens[rows, start:stop], past_key_values=cache, use_cache=cache is not None, **given)[0][:, -2:]

    cache = TurboQuantCache(model.config, FINE, max_cache_len=max_cache_len)
    run(cache, 0, 404, first)
    cache.crop(-2)
    assert packed_tokens(cache) and cache.get_seq_length() == 402
    assert cache.nbytes > 2 * first.nbytes  # the image's keys and values are counted
    cache.save(tmp_path / "cache")
    exact, beams = run(None, 0, 404, first), copy.deepcopy(cache)
    beams.reorder_cache(rows := torch.tensor([1, 1, 0], device=DEVICE))
    assert error(run(beams, 402, 404, first, rows), exact[rows]) < 0.01
    for each in (TurboQuantCache.load(tmp_path / "cache", model.config, device=DEVICE), cache):
        assert error(run(each, 402, 404, first), exact) < 0.01
    cache.reset()
    run(cache, 0, 402, second)
    assert (
        error(run(cache, 402, 404, second), run(None, 0, 404, second)) < 0.01 < error(run(None, 0, 404, second), exact)
    )


def test_unannounced_cross_attention_is_refused_with_a_way_out():
    class Subclass(TurboQuantCache):  # which has no cross-attention half
        def update(self, *args, **kwargs):
            return super().update(*args, **kwargs)

    model, tokens = sweep.small_model("decoder-with-states", "trocr"), random_tokens(1, 402)
    states = {"encoder_hidden_states": torch.randn(1, 402, 128, device=DEVICE)}
    cache = Subclass(model.config, FINE)
    with pytest.raises(ValueError, match="trocr model writes twice into cache layer 0"):
        model(tokens, past_key_values=cache, **states)
    wrapped = EncoderDecoderCache(cache, DynamicCache())
    ours = [model(piece, past_key_values=wrapped, **states).logits for piece in tokens.split([400, 2], 1)]
    assert error(ours[1], model(tokens, **states).logits[:, 400:]) < 0.03 and packed_tokens(cache)


def test_one_layer_may_be_filled_again_and_again():
    model = tiny_model()
    cache, keys = TurboQuantCache(model.config), torch.randn(1, 2, 5, 32, device=DEVICE)
    hidden = torch.randn(1, 5, 64, device=DEVICE)
    rope = model.model.rotary_emb(hidden, torch.arange(5, device=DEVICE)[None])
    for _ in range(2):
        model.model.layers[0].self_attn(hidden, rope, None, past_key_values=cache)
    for _ in range(2):
        cache.update(keys, keys, 0)
    assert cache.get_seq_length() == 20


def phi(family="phi3", rope="longrope"):
    """Its first context is 400 tokens."""
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "original_max_position_embeddings": 400}
    mixture = {"num_local_experts": 2, "num_experts_per_tok": 2} if family == "phimoe" else {}
    if mixture:
        factors |= {"short_mscale": 1.0, "long_mscale": 1.2}
    parameters = {"rope_type": rope, "rope_theta": 1e4, **(factors if rope == "longrope" else {})}
    return tiny_model(
        family, head_dim="omit", original_max_position_embeddings=400, rope_parameters=parameters, **mixture
    )


def generate_and_check(model, tokens, cache):
    """Generate, and hold the last logits to those of one pass over the whole sequence."""
    settings = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(tokens, past_key_values=cache, **settings)
    assert error(output.logits[-1], model(output.sequences[:, :-1], use_cache=False).logits[:, -1]) < 0.03
    return output


@pytest.mark.parametrize(
    ("family", "rope", "length"),
    [("phi3", "longrope", 500), ("phimoe", "longrope", 500), ("phi3", "longrope", 395), ("phi3", "default", 398)],
)
def test_phi_runs_on_the_cache_passed(family, rope, length):
    model = phi(family, rope)
    cache = TurboQuantCache(model.config, FINE)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*discards its cache")
        assert generate_and_check(model, random_tokens(1, length), cache).past_key_values is cache
    assert cache and packed_tokens(cache) and cache.get_seq_length() == length + 5


@pytest.mark.parametrize(("cached", "length"), [(0, 398), (300, 500)], ids=["while decoding", "in a second turn"])
def test_phi_passing_its_first_context_is_never_silent_or_wrong(cached, length):
    model, tokens = phi(), random_tokens(1, length)
    cache = TurboQuantCache(model.config, FINE)
    if cached:
        model(tokens[:, :cached], past_key_values=cache)
    plain = model.generate(tokens[:, :398], max_new_tokens=6, return_dict_in_generate=True).past_key_values
    forgets = plain.get_seq_length() < 403  # transformers 5.17 does, with any cache
    with pytest.raises(ValueError, match="forgets") if forgets else pytest.warns(match="400 tokens.*goes on unpacked"):
        generate_and_check(model, tokens, cache)
    cache.reset()
    assert generate_and_check(model, random_tokens(1, 404), cache).past_key_values is cache and packed_tokens(cache)


def test_other_models_caches_are_true_even_when_empty():
    assert TurboQuantCache(tiny_config())


def test_a_model_without_attention_is_refused():
    with pytest.raises(ValueError, match="no attention layer"):
        TurboQuantCache(tiny_config("mamba"))


def test_attention_that_cannot_be_caught_gets_real_tensors_and_more_key_bits():
    model = tiny_model(attention="flex_attention")
    with torch.compiler.set_stance("force_eager"):
        difference, cache = against_exact(model, random_tokens(1, 402), [400, 1, 1])
        assert 0 < difference < 0.03 and paths(cache) == {"dequantized"}
        _, cache = against_exact(model, random_tokens(1, 401), [400, 1], "default")
    assert {row.key_bits for row in cache.layer_reports()} == {6}
