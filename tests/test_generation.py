"""Everything that generate() does, with packed tokens in the cache."""

import copy
import inspect
from dataclasses import replace

import pytest
import torch
from helpers import (
    DEVICE,
    FINE,
    against_exact,
    error,
    feed,
    packed_tokens,
    paths,
    random_tokens,
    rows,
    segments,
    tiny_config,
    tiny_model,
)
from transformers import CompileConfig, DynamicCache

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.recipe import presets

# A prompt, single tokens across a packing, a few tokens at once, and a second turn.
SIZES = [430, *[1] * 14, 5, 150, 1]


@pytest.fixture(scope="module", params=["sdpa", "eager"])
def model(request):
    return tiny_model(attention=request.param)


def generate(model, tokens, cache, new=12, **settings):
    torch.manual_seed(1)
    settings = {"attention_mask": (tokens != 0).long(), "do_sample": False, "past_key_values": cache, **settings}
    return model.generate(tokens, max_new_tokens=new, output_logits=True, return_dict_in_generate=True, **settings)


def assert_same_generation(model, tokens, options=None, **settings):
    """The exact cache is made to take our run's decisions, so that a near tie cannot part the two."""
    cache, scores = TurboQuantCache(model.config, FINE, **(options or {})), []
    ours = generate(model, tokens, cache, logits_processor=[lambda _, x: scores.append(x.clone()) or x], **settings)
    exact = generate(
        model, tokens, DynamicCache(config=model.config), logits_processor=[lambda *_: scores.pop(0)], **settings
    )
    assert packed_tokens(cache) > 0
    assert torch.equal(ours.sequences, exact.sequences)
    assert error(torch.stack(ours.logits), torch.stack(exact.logits)) < 0.03
    return cache


def test_attention_reads_packed_data(model):
    difference, cache = against_exact(model, random_tokens(2, 601), SIZES)
    assert 0 < difference < 0.03
    assert paths(cache) == {"fused" if model.config._attn_implementation == "sdpa" else "packed, in steps"}
    assert all(row.path in cache.report() for row in cache.layer_reports())


def test_these_tests_would_notice_a_cache_of_zeros(model, stores_zeros):
    assert against_exact(model, random_tokens(2, 601), SIZES)[0] > 0.3


@pytest.mark.parametrize("recipe", [*presets(), Recipe(key_bits="exact"), Recipe(value_bits="exact")])
def test_every_recipe_equals_plain_attention_over_its_own_tokens(model, recipe, float_loops):
    tokens, cache, plain = (
        random_tokens(2, 403),
        TurboQuantCache(model.config, recipe),
        DynamicCache(config=model.config),
    )
    model(tokens[:, :400], past_key_values=cache)
    for index, layer in enumerate(cache.layers):
        plain.update(layer.keys, layer.values, index)
    ours, expected = (model(tokens[:, 400:], past_key_values=each).logits for each in (cache, plain))
    assert packed_tokens(cache) > 0 and error(ours, expected) < (1e-4 if DEVICE == "cpu" else 1e-2)
    assert not paths(cache) & {"dequantized", "exact"}


def test_many_queries_over_a_long_packed_past(model):
    assert 0 < against_exact(model, random_tokens(2, 1700), [1540, 160])[0] < 0.03


def test_the_first_prompt_is_exact(model):
    tokens = random_tokens(1, 400)
    assert error(model(tokens, past_key_values=TurboQuantCache(model.config)).logits, model(tokens).logits) < 1e-5


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"do_sample": True, "top_k": 3},
        {"num_beams": 3},
        {"do_sample": True, "top_k": 3, "num_return_sequences": 2},
        {"prefill_chunk_size": 100},
    ],
    ids=str,
)
def test_decoding_strategies(model, settings):
    assert_same_generation(model, random_tokens(2, 435), **settings)


@pytest.mark.parametrize("settings", [{}, {"prefill_chunk_size": 200}], ids=str)
@pytest.mark.parametrize("padding", [slice(None, 895), slice(5, None), slice(None, 450)], ids=str)
def test_padded_batches(model, padding, settings):
    tokens = random_tokens(2, 900)
    tokens[0, padding] = 0
    assert_same_generation(model, tokens, **settings)


def test_padding_reaches_no_fit_and_no_pin(model):
    tokens, mask = random_tokens(2, 1000), torch.ones(2, 1000, dtype=torch.long, device=DEVICE)
    mask[0, :450] = 0
    results = []
    for filler in (tokens, torch.full_like(tokens, 7)):
        cache = TurboQuantCache(model.config)
        results.append(feed(model, tokens.where(mask > 0, filler), cache, [300, 300, 390, 10], mask)[:, -10:])
        pins = rows(cache)[0].tail.parts.pins[0]
        assert (pins >= 450).all() and all({450, 451, 452, 453} <= set(head) for head in pins.tolist())
    assert error(*results) < 1e-4


def test_each_row_of_a_ragged_batch_pays_only_for_its_own_bases():
    model, tokens = tiny_model(), random_tokens(8, 2049)
    mask = (torch.arange(2049) >= 200 * torch.arange(8)[:, None]).long().to(DEVICE)
    difference, cache = against_exact(model, tokens, [256] * 8 + [1], mask=mask)
    assert difference < 0.03 and {len(segments(row)) for row in rows(cache)} <= {1, 2, 3}


def test_fp16_weights_that_round_to_zero_are_not_taken_for_padding():
    model = tiny_model(attention="eager", dtype=torch.float16, initializer_range=0.4)
    model(random_tokens(1, 600), past_key_values=(cache := TurboQuantCache(model.config)))
    assert all(layer.sequences.rows[0].tally.real > 500 for layer in cache.layers)


@pytest.mark.parametrize("recipe", ["default", "paper-2.5", "polar"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_other_default_dtypes(dtype, recipe, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(dtype)
    recipe = replace(Recipe.load(recipe), key_bits=7, value_bits=[7, 6][: 1 + (recipe != "polar")], seed=5)
    assert against_exact(tiny_model(dtype=dtype), random_tokens(1, 401), [400, 1], recipe)[0] < 0.1


def test_dropping_the_longest_row(model):
    tokens, mask = random_tokens(2, 1300), torch.ones(2, 1300, dtype=torch.long, device=DEVICE)
    mask[0, :895] = 0
    logits = []
    for cache in (TurboQuantCache(model.config, FINE), DynamicCache(config=model.config)):
        model(tokens[:, :900], attention_mask=mask[:, :900], past_key_values=cache)
        cache.batch_select_indices(torch.tensor([0]))
        for start, stop in ((900, 1100), (1100, 1290), (1290, 1300)):
            out = model(tokens[:1, start:stop], attention_mask=mask[:1, :stop], past_key_values=cache)
        logits.append(out.logits)
    assert 0 < error(*logits) < 0.03


def test_speculation(model):
    tokens = random_tokens(1, 20).repeat(1, 22)
    assert_same_generation(model, tokens, prompt_lookup_num_tokens=6)
    assert_same_generation(model, tokens, assistant_model=tiny_model(num_hidden_layers=1))


@pytest.mark.parametrize("length", [0, 3, 128, 200, 500, 590])
def test_crop_anywhere_then_append(model, length):
    tokens, logits = random_tokens(2, 1000), []
    for cache in (TurboQuantCache(model.config, FINE), DynamicCache(config=model.config)):
        model(tokens[:, :600], past_key_values=cache)
        cache.crop(length - 600)
        assert cache.get_seq_length() == length
        logits.append(feed(model, tokens[:, 600:], cache, [1, 2, 390, 1, 6]))
    assert 0 < error(*logits) < 0.03


def test_two_turns_on_one_cache(model):
    answers = []
    for cache in (TurboQuantCache(model.config, FINE), DynamicCache(config=model.config)):
        first = generate(model, random_tokens(1, 400), cache).sequences
        answers.append(generate(model, torch.cat([first, random_tokens(1, 200, seed=1)], 1), cache).sequences)
    assert torch.equal(*answers)


def test_deepcopy_leaves_the_original_and_reset_starts_afresh(model):
    tokens, cache = random_tokens(1, 700), TurboQuantCache(model.config)
    with torch.inference_mode():
        feed(model, tokens, cache, [400, 1])
        clone = copy.deepcopy(cache)
    feed(model, tokens[:, 500:], copy.deepcopy(cache), [1, 190])
    first = feed(model, tokens[:, 401:], cache, [1, 200, 1])
    assert cache.is_initialized
    cache.reset()
    assert not cache.is_initialized
    assert (cache.get_seq_length(), cache.nbytes) == (0, 0)
    feed(model, tokens, cache, [400, 1])
    for other in (clone, cache):
        assert torch.equal(feed(model, tokens[:, 401:], other, [1, 200, 1]), first)


@pytest.mark.parametrize("recipe", ["default", "paper-2.5"])
def test_reordering_moves_codes_means_and_bases(model, recipe):
    tokens, order, cache = (random_tokens(3, 402), torch.tensor([2, 0, 0]), TurboQuantCache(model.config, recipe))
    feed(model, tokens, cache, [400, 1])
    expected = model(tokens[:, 401:], past_key_values=copy.deepcopy(cache)).logits[order]
    cache.reorder_cache(order)
    torch.testing.assert_close(model(tokens[order, 401:], past_key_values=cache).logits, expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_autocast(model, dtype):
    assert against_exact(copy.deepcopy(model).to(dtype), random_tokens(1, 601), SIZES)[0] < 0.08
    with torch.autocast(DEVICE, dtype), torch.inference_mode():
        difference, cache = against_exact(model, random_tokens(1, 601), SIZES)
    assert difference < 0.08 and "dequantized" not in paths(cache)


def test_both_keyword_names(model):
    if "cache" not in inspect.signature(model.forward).parameters:
        pytest.skip("this transformers knows only past_key_values")
    tokens, cache = random_tokens(1, 400), TurboQuantCache(model.config)
    out = model.generate(tokens, cache=cache, max_new_tokens=12, do_sample=False)
    assert packed_tokens(cache) and torch.equal(out, generate(model, tokens, TurboQuantCache(model.config)).sequences)


def test_offloading(model):
    assert_same_generation(model, random_tokens(1, 435), {"offloading": True})


def test_offloading_with_max_cache_len_where_generate_would_compile(model, monkeypatch):
    config = CompileConfig(backend="aot_eager", mode=None)
    config._compile_all_devices = True
    with monkeypatch.context() as machine:
        machine.setattr(torch.cuda, "is_available", lambda: True)
        if DEVICE == "cpu":
            machine.setattr(torch, "Stream", object)  # which a CUDA build cannot make without a device
        cache = TurboQuantCache(model.config, FINE, max_cache_len=1000, offloading=True)
    ours = generate(model, random_tokens(1, 435), cache, compile_config=config)
    assert cache.offloading and packed_tokens(cache)
    assert error(torch.stack(ours.logits, 1), model(ours.sequences[:, :-1]).logits[:, 434:]) < 0.03


@pytest.mark.parametrize("settings", [{}, {"num_beams": 2}, {"prefill_chunk_size": 200}], ids=str)
def test_preallocated(model, settings):
    cache = assert_same_generation(
        model, random_tokens(1, 435), {"max_cache_len": 4000}, disable_compile=True, **settings
    )
    assert "dequantized" not in paths(cache)
    assert {slab for row in rows(cache) for slab in (row.tail.block.slab, *row.history.slabs)} == {
        cache.layers[0].sequences.pool.reserve
    }


@pytest.mark.parametrize(
    ("family", "attention", "backend"), [("llama", "sdpa", "inductor"), ("mistral", "eager", "aot_eager")]
)
def test_compiled_decoding_packs_and_refits_in_one_graph(family, attention, backend):
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    model, config = (
        tiny_model(family, attention, sliding_window=400 if family == "mistral" else None),
        CompileConfig(fullgraph=True, backend=backend),
    )
    config._compile_all_devices = True
    if backend != "inductor":
        config.mode = None
    for length in (250, 300):  # a second cache reuses the graph
        tokens, cache = random_tokens(1, length), TurboQuantCache(model.config, FINE, max_cache_len=1500)
        ours = generate(model, tokens, cache, 1100 if length == 250 else 5, compile_config=config)
        exact = model(ours.sequences[:, :-1]).logits[:, length - 1 :]
        assert error(torch.stack(ours.logits, 1), exact) < 0.03
        assert packed_tokens(cache) and "dequantized" not in paths(cache)
        assert length == 300 or rows(cache)[0].tally.fitted_on > 1000
    assert counters["stats"]["unique_graphs"] == 1 and not counters["graph_break"]


def test_a_compiled_forward_pass_needs_no_generate():
    torch._dynamo.reset()
    model, tokens = tiny_model(), random_tokens(1, 330)
    for options in ({"max_cache_len": 400}, {}):
        cache = TurboQuantCache(model.config, FINE, **options)
        model(tokens[:, :326], past_key_values=cache)
        step = torch.compile(model, backend="aot_eager", fullgraph=bool(options))
        logits = torch.cat([step(token, past_key_values=cache).logits for token in tokens[:, 326:].split(1, 1)], 1)
        assert 0 < error(logits, model(tokens).logits[:, 326:]) < 0.03


class TestBadInput:
    @pytest.fixture
    def filled(self, model):
        """A cache that must give the same logits after the test as its untouched copy."""
        cache, token = TurboQuantCache(model.config, max_cache_len=500), random_tokens(2, 1)
        model(random_tokens(2, 400), past_key_values=cache)
        untouched = copy.deepcopy(cache)
        yield cache
        assert torch.equal(*(model(token, past_key_values=each).logits for each in (cache, untouched)))

    def test_batch_size(self, model, filled):
        with pytest.raises(ValueError, match="batch size 2, and was given 3"):
            model(random_tokens(3, 1), past_key_values=filled)

    def test_dtype(self, model, filled):
        with pytest.raises(ValueError, match=r"dtype torch\.float32, and was given torch\.bfloat16"):
            copy.deepcopy(model).bfloat16()(random_tokens(2, 1), past_key_values=filled)

    def test_head_count(self, filled):
        with pytest.raises(ValueError, match="head count 2, and was given 4"):
            tiny_model(num_key_value_heads=4)(random_tokens(2, 1), past_key_values=filled)

    def test_past_max_cache_len(self, model, filled):
        with pytest.raises(ValueError, match="max_cache_len=500"):
            model(random_tokens(2, 101), past_key_values=filled)

    def test_gradients_through_packed_tokens(self, model, filled):
        with torch.enable_grad(), pytest.raises(RuntimeError, match="gradients cannot flow"):
            model(random_tokens(2, 1), past_key_values=filled).logits.sum().backward()
        filled.crop(-1)

    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            ({"num_hidden_layers": 1}, "uses layer 1"),
            ({"head_dim": 8}, "width of 32"),
            ({"num_attention_heads": 1, "num_key_value_heads": 1}, "2 KV heads"),
        ],
    )
    def test_another_models_config(self, model, change, cause):
        cache = TurboQuantCache(tiny_config(**change))
        with pytest.raises(ValueError, match=cause):
            model(random_tokens(1, 400), past_key_values=cache)
        assert cache.get_seq_length() == 0

    def test_a_deeper_model(self, filled):
        with pytest.raises(ValueError, match="uses layer 2"):
            tiny_model(num_hidden_layers=3)(random_tokens(2, 1), past_key_values=filled)

    def test_a_model_in_place_of_its_config(self, model):
        with pytest.raises(TypeError, match=r"model\.config"):
            TurboQuantCache(model)


def test_gradients_of_a_first_prompt_are_exact(model):
    tokens, weight = random_tokens(1, 300), model.model.layers[0].self_attn.k_proj.weight
    with torch.enable_grad():
        losses = [
            model(tokens, labels=tokens, past_key_values=cache).loss for cache in (TurboQuantCache(model.config), None)
        ]
        assert error(*(torch.autograd.grad(loss, weight)[0] for loss in losses)) < 1e-4
