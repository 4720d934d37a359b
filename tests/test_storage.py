"""Bytes held, ranges of input, and any sequence of operations against a simple model of the cache."""

import copy
import gc
import pickle
import tempfile
from pathlib import Path

import pytest
import torch
from helpers import (
    DEVICE,
    FINE,
    attend,
    error,
    feed,
    fill,
    one_layer,
    packed_tokens,
    randn,
    random_tokens,
    rows,
    segments,
    tiny_model,
)
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from torch.nn.functional import scaled_dot_product_attention as sdpa

from turboquant_hf import Recipe, TurboQuantCache


@pytest.mark.parametrize("chunk", [32768, 512])
@pytest.mark.parametrize(("preset", "ratio"), [("quality", 3.4), ("default", 4.0), ("compact", 6.0), ("extreme", 8.0)])
def test_ratio_at_width_128_and_32768_tokens(preset, ratio, chunk):
    cache, vectors = (TurboQuantCache(one_layer(128, heads=4), preset), randn(1, 4, chunk, 128, dtype=torch.bfloat16))
    for _ in range(32768 // chunk):
        fill(cache, vectors, group=1 if chunk > 512 else 4)
    assert 4 * 32768 * 512 / cache.nbytes >= ratio


@pytest.mark.parametrize(
    ("preset", "tokens", "chunk", "ratio"),
    [
        *[("default", 2048, chunk, 3.0) for chunk in (2048, 512)],
        *[("extreme", 2048, chunk, 4.2) for chunk in (2048, 512)],
        *[("extreme", 8192, chunk, 6.4) for chunk in (8192, 512)],
        ("default", 8192, 8192, 3.85),
    ],
)
def test_ratio_at_width_128_and_shorter_contexts(preset, tokens, chunk, ratio):
    cache = TurboQuantCache(one_layer(128, heads=8), preset)
    for _ in range(tokens // chunk):
        fill(cache, randn(1, 8, chunk, 128, dtype=torch.bfloat16))
    assert 8 * tokens * 512 / cache.nbytes >= ratio


def test_nbytes_misses_no_tensor():
    def live():
        gc.collect()
        plain = (x for x in gc.get_objects() if type(x) is torch.Tensor)
        return {x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in plain if x.device.type == DEVICE}

    vectors = randn(2, 2, 700, 48)
    fill(TurboQuantCache(one_layer(48)), vectors)  # makes the constants that all caches share
    before = live()
    cache = TurboQuantCache(one_layer(48))
    for tokens in (700, 1, 700, 700, 1):
        attend(cache, vectors[:, :, :tokens], vectors[:, :, :tokens])
    grown = sum(size for address, size in live().items() if address not in before)
    assert 0.98 * grown < cache.nbytes < 1.02 * grown


@pytest.mark.parametrize(("width", "group"), [(64, 3), (128, 1), (128, 16), (256, 4), (512, 4)])
def test_never_much_more_than_the_exact_cache_and_soon_less(width, group):
    cache, vectors = TurboQuantCache(one_layer(width, 4, group)), randn(1, 4, 4, width, dtype=torch.bfloat16)
    for length in range(4, 1300, 4):
        attend(cache, vectors, vectors, vectors.repeat(1, group, 1, 1))
        dense, fixed = 4 * length * 4 * width, 4 * 16 * 4 * width
        assert cache.nbytes < (dense if length > 1024 else 1.25 * dense + fixed)
        assert not packed_tokens(cache) or cache.layer_reports()[0].exact <= 200


def test_bytes_grow_no_faster_than_linearly():
    def held(batch, length):
        cache = TurboQuantCache(one_layer(64))
        fill(cache, randn(batch, 2, length, 64))
        return cache.nbytes

    assert max(held(1, 30000), held(10, 3000)) <= 10 * held(1, 3000)


def test_decoding_never_moves_or_rewrites_packed_pages():
    cache, vectors = TurboQuantCache(one_layer(32)), randn(1, 2, 1400, 32)
    attend(cache, vectors[:, :, :400], vectors[:, :, :400])
    run = rows(cache)[0].history.runs[0]
    before = [(codes.address, codes.tensor.clone()) for codes in run.codes]
    for token in vectors.split(1, 2):
        attend(cache, token, token)
    assert rows(cache)[0].history.runs[0] is run and len(segments(rows(cache)[0])) == 2
    for codes, (address, words) in zip(run.codes, before, strict=True):
        assert codes.address == address and torch.equal(codes.tensor, words)


@pytest.mark.parametrize(
    ("width", "group"), [(64, 1), (72, 3), (80, 4), (96, 7), (128, 16), (192, 1), (256, 4), (512, 3)]
)
def test_head_widths_and_groups(width, group):
    cache, keys, values = (
        TurboQuantCache(one_layer(width, 2, group)),
        randn(1, 2, 1101, width),
        randn(1, 2, 1101, width),
    )
    query = randn(1, 2 * group, 1101, width)
    attend(cache, keys[:, :, :-1], values[:, :, :-1], query[:, :, :-1])
    out = attend(cache, keys[:, :, -1:], values[:, :, -1:], query[:, :, -1:])
    assert 0.05 < error(out, sdpa(query[:, :, -1:], keys, values, enable_gqa=True)) < 0.35
    report = cache.layer_reports()[0]
    assert report.key_bits + report.value_bits == pytest.approx(7 * (width + -width % 16) / width)


@pytest.mark.parametrize("recipe", ["default", Recipe(3, 3), "compact", "paper", "polar"])
@pytest.mark.parametrize("kind", ["bf16 1e5", "fp16 300", "zeros", "one token repeated"])
def test_ranges(recipe, kind):
    vectors = {
        "bf16 1e5": (randn(1, 2, 600, 32) * 1e5).bfloat16(),
        "fp16 300": (randn(1, 2, 600, 32).sign() * 300).half(),
        "zeros": randn(1, 2, 600, 32) * 0,
        "one token repeated": randn(1, 2, 1, 32).repeat(1, 1, 600, 1),
    }[kind]
    cache = TurboQuantCache(one_layer(32), recipe)
    fill(cache, vectors)
    assert packed_tokens(cache) > 0
    for restored in (cache.layers[0].keys, cache.layers[0].values):
        assert (restored.double() - vectors.double()).norm() <= 0.4 * vectors.double().norm()
    assert (
        attend(cache, vectors[:, :, :1], vectors[:, :, :1], randn(1, 2, 1, 32, dtype=vectors.dtype) / 1e3)
        .isfinite()
        .all()
    )


def test_a_large_key_bias_and_huge_channels_that_queries_ignore():
    keys, values, query = randn(1, 2, 1001, 64), randn(1, 2, 1001, 64), randn(1, 2, 1001, 64)
    keys[..., :4], query[..., :4] = keys[..., :4] * 100, query[..., :4] / 100
    keys += 50 * randn(64)

    def loss(recipe):
        cache = TurboQuantCache(one_layer(64), recipe)
        attend(cache, keys[:, :, :-1], values[:, :, :-1], query[:, :, :-1])
        return error(
            attend(cache, keys[:, :, -1:], values[:, :, -1:], query[:, :, -1:]), sdpa(query[:, :, -1:], keys, values)
        )

    assert loss("default") < 0.3 and loss("paper") > 1


def test_the_most_attended_token_is_pinned():
    cache, keys, direction = TurboQuantCache(one_layer(32)), randn(1, 2, 600, 32), randn(32)
    keys[:, :, 217] = direction
    attend(cache, keys, keys, randn(1, 2, 600, 32) + direction)
    exact = (cache.layers[0].keys == keys).all(-1).all(1)[0]
    assert exact[[0, 1, 2, 3, 217]].all() and exact[:512].sum() <= 16


@pytest.mark.parametrize("side", [0, 1])
def test_nan_stays_in_its_row(side):
    pair, query, outputs = randn(2, 2, 2, 601, 32), randn(2, 2, 601, 32), []
    for entry in (0.0, torch.nan):
        pair[side, 0, :, 100, 3] = entry
        cache = TurboQuantCache(one_layer(32))
        attend(cache, *pair[..., :-1, :], query[:, :, :-1])
        outputs.append(attend(cache, *pair[..., -1:, :], query[:, :, -1:]))
    assert outputs[1][0].isnan().any(-1).all() and torch.equal(outputs[0][1], outputs[1][1])


def test_stand_ins_behave_as_tensors():
    cache, vectors = TurboQuantCache(one_layer(32), FINE), randn(1, 2, 600, 32)
    fill(cache, vectors[:, :, :-1])
    keys, values = cache.update(vectors[:, :, -1:], vectors[:, :, -1:], 0)
    assert isinstance(keys, torch.Tensor) and (keys.shape, keys.size(2), keys.ndim) == (vectors.shape, 600, 4)
    operations = [
        lambda x: x * 2,
        lambda x: x.mT,
        lambda x: x[:, 1, 5:300],
        lambda x: x.double().sum(2),
        lambda x: torch.cat([x, x], 1),
        lambda x: x[:, :, None, :, :].expand(1, 2, 3, 600, 32).reshape(1, 6, 600, 32).transpose(2, 3) + 0,
        lambda x: torch.einsum("bhtd,bhsd->bhts", vectors, x),
    ]
    assert all(error(operation(values), operation(vectors)) < 0.02 for operation in operations)
    assert cache.layer_reports()[0].path == "dequantized"
    with pytest.raises(RuntimeError, match="in place"):
        keys.mul_(2)


class CacheAgainstTensors(RuleBasedStateMachine):
    """The model is two plain tensors."""

    config = one_layer(16)

    @initialize(max_cache_len=st.sampled_from([None, 8192]))
    def start(self, max_cache_len):
        self.cache, self.pair = (TurboQuantCache(self.config, FINE, max_cache_len=max_cache_len), randn(2, 2, 2, 0, 16))
        self.append(400)

    @precondition(lambda self: self.pair.shape[3] < 7000)
    @rule(tokens=st.sampled_from([1, 2, 55, 128, 700]))
    def append(self, tokens):
        new = randn(2, self.pair.shape[1], 2, tokens, 16)
        self.pair = torch.cat([self.pair, new], 3)
        length, size = self.pair.shape[3], self.cache.get_mask_sizes(tokens, 0)[0]
        mask = torch.ones(tokens, size, dtype=torch.bool, device=DEVICE).tril(length - tokens)
        query = torch.randn_like(new[0])
        assert error(attend(self.cache, *new, query, mask), sdpa(query, *self.pair, mask[:, :length])) < 0.03

    @rule(count=st.integers(1, 600))
    def crop(self, count):
        self.cache.crop(-count)
        self.pair = self.pair[:, :, :, :-count]

    @rule(data=st.data(), method=st.sampled_from(["reorder_cache", "batch_select_indices"]))
    def choose_rows(self, data, method):
        rows = torch.tensor(data.draw(st.lists(st.integers(0, self.pair.shape[1] - 1), min_size=1, max_size=3)))
        getattr(self.cache, method)(rows)
        self.pair = self.pair[:, rows]

    @precondition(lambda self: self.pair.shape[1] <= 2)
    @rule()
    def repeat(self):
        self.cache.batch_repeat_interleave(2)
        self.pair = self.pair.repeat_interleave(2, 1)

    @rule(way=st.sampled_from([copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))]))
    def copy_and_spoil_the_original(self, way):
        original, self.cache = self.cache, way(self.cache)
        original.crop(-200)
        if length := original.get_seq_length():
            noise = randn(self.pair.shape[1], 2, min(300, 8192 - length), 16)
            original.update(noise, noise, 0)

    @rule()
    def save_and_load(self):
        with tempfile.TemporaryDirectory() as folder:
            self.cache.save(Path(folder) / "cache")
            self.cache = TurboQuantCache.load(Path(folder) / "cache", self.config, device=DEVICE)

    @invariant()
    def holds_every_token(self):
        layer = self.cache.layers[0]
        assert self.cache.get_seq_length() == self.pair.shape[3]
        if self.pair.shape[3]:
            assert (torch.stack([layer.keys, layer.values]) - self.pair).norm(dim=-1).max() < 0.6
            assert packed_tokens(self.cache) or self.pair.shape[3] < 256 + 16


TestAnySequenceOfOperations = CacheAgainstTensors.TestCase
TestAnySequenceOfOperations.settings = settings(
    max_examples=40, stateful_step_count=20, derandomize=True, deadline=None, database=None
)


def test_tokens_that_are_kept_only_for_a_crop_take_no_pins_but_the_sinks():
    model = tiny_model("mistral", sliding_window=300)
    (cache := TurboQuantCache(model.config)).activate_past_recording()
    feed(model, random_tokens(1, 1000), cache, [1000])
    pins = rows(cache)[0].tail.parts.pins
    assert (pins > 700).any() and ((pins > 700) | (pins < 4)).all()


@pytest.mark.parametrize("step", [1, 50, 230])
def test_at_width_128_it_is_never_a_twentieth_larger_than_the_exact_cache(step):
    cache, text = TurboQuantCache(one_layer(128)), randn(1, 2, 800, 128, dtype=torch.bfloat16)
    for part in (text[:, :, :150], *text[:, :, 150:].split(step, 2)):
        attend(cache, part, part)
        assert cache.get_seq_length() < 200 or 0.95 * cache.nbytes <= 2 * text[:, :, : cache.get_seq_length()].nbytes
    assert packed_tokens(cache) and rows(cache)[0].tail.parts.log.any(3).sum() >= 2 * 32
