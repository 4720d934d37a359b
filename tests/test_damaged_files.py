"""A damaged file raises a `ValueError` that names the cause, or gives a cache that attends."""

import copy
import warnings
from functools import cache, reduce
from operator import getitem

import pytest
import torch
from helpers import DEVICE, error, feed, packed_tokens, random_tokens, tiny_model
from hypothesis import given, settings
from hypothesis import strategies as st
from probing import contents, decoder_layers, later_loss
from released_files import Copy, Released

from turboquant_hf import TurboQuantCache

released = cache(Released)
GONE = object()
SIDES = ("keys", "values")


def field(*place, to):
    """Damage to the header. `to` is a value, GONE, or a function of the old value."""

    def damage(file):
        parent = reduce(getitem, place[:-1], file.header)
        if to is GONE:
            del parent[place[-1]]
        else:
            parent[place[-1]] = to(parent[place[-1]]) if callable(to) else copy.deepcopy(to)

    return damage


def layer(*place, to):
    return field("layers", 0, *place, to=to)


def tensor(name, change):
    """Damage to one of the first layer's tensors, or with GONE its loss."""

    def damage(file):
        old = file.tensors.pop(f"layers.0.{name}")
        if change is not GONE:
            file.tensors[f"layers.0.{name}"] = change(old)

    return damage


def metadata(**changes):
    return lambda file: file.metadata.update(changes)


def without_layer(index):
    def damage(file):
        del file.header["layers"][index]
        file.tensors = {name: x for name, x in file.tensors.items() if not name.startswith(f"layers.{index}.")}

    return damage


def load(path, config, folder, *damages):
    file = Copy(path)
    for damage in damages:
        damage(file)
    return TurboQuantCache.load(file.write(folder / "damaged"), config, device=DEVICE)


FAULTS = [
    ("segments", [metadata(version="3")], "version 3 is newer"),
    ("segments", [metadata(version="0")], "'0' is no format version"),
    ("segments", [metadata(format="pt")], "not a saved TurboQuantCache"),
    ("segments", [metadata(cache="{")], "header is damaged"),
    ("segments", [metadata(cache="[" * 100_000)], "header is damaged"),
    ("shared-layers", [without_layer(1)], "attention layer 1 is missing"),
    ("segments", [field("layers", to=[])], "attention layer 0 is missing"),
    ("segments", [field("layers", to=lambda old: old * 2)], "tokens for layer 1"),
    ("segments", [field("recipe", "key_bits", to=9)], "key_bits must be"),
    ("segments", [field("recipe", "value_bits", to="exact")], "its recipe cannot give"),
    ("segments", [field("recipe", "rounding", to="up")], "recipe.rounding"),
    ("segments", [field("max_cache_len", to=500)], "past its max_cache_len"),
    ("segments", [field("max_cache_len", to="4096")], "max_cache_len.*valid integer"),
    ("segments", [layer("length", to=0)], "past its length"),
    ("short", [layer("length", to=0)], "keys.exact has shape"),
    ("segments", [layer("length", to=lambda old: old + 1)], "keys.exact has shape"),
    ("segments", [layer("length", to=10**12)], "layers.0.length.*less than"),
    ("short", [layer("length", to=31), layer("keys", "start", to=10), layer("values", "start", to=10)], "dropped"),
    ("segments", [layer("values", to=GONE)], "lacks keys or values"),
    ("segments", [layer("refit_due", to=-1)], "layers.0.refit_due"),
    ("short", [layer("latent", to=True)], "latents"),
    ("segments", [layer("query_scale", to=float("nan"))], "query_scale"),
    ("segments", [layer("queries", 0, to=lambda old: [old[0] + 600, old[1] + 600, old[2]])], "impossible positions"),
    ("segments", [layer("queries", to=[])], "no place for the tensor 'layers.0.queries.0'"),
    # Both fill as many rows as the true [4, 4].
    ("segments", [layer("keys", "layout", "bits", to=[8, 0])], "bits"),
    ("segments", [layer("keys", "layout", "bits", to=[5, 3])], "bits"),
    ("segments", [layer("keys", "layout", "method", to="other")], "layers.0.keys.layout.method"),
    ("segments", [layer("keys", "starts", to=lambda old: old[::-1])], "impossible segments"),
    ("segments", [layer("values", "starts", 1, to=lambda old: old + 1)], "disagree"),
    ("segments", [tensor("keys.means", GONE)], "keys.means is missing"),
    ("segments", [tensor("keys.words", lambda x: x[1:])], "keys.words has shape"),
    ("segments", [tensor("keys.words", lambda x: x.int())], "keys.words has dtype int32"),
    ("segments", [tensor("keys.exact", lambda x: x.int())], "keys.exact has dtype int32"),
    ("short", [tensor("keys.exact", lambda x: x[..., :20]), layer("queries", to=[])], "no head width of 20"),
    ("short", [tensor("keys.exact", lambda x: x[..., :0])], "keys of no width"),
    ("segments", [tensor("values.exact", lambda x: x.double())], "disagree in dtype"),
    ("padded", [tensor("keys.bases", lambda x: x[:, :1])], "keys.bases has shape"),
    ("segments", [tensor("keys.choices", lambda x: x + 1)], "a basis that it lacks"),
    ("segments", [tensor("keys.choices", lambda x: x - 1)], "a basis that it lacks"),
    ("segments", [tensor(f"{side}.pins", lambda x: x + 9999) for side in SIDES], "impossible positions"),
    ("segments", [tensor(f"{side}.pins", lambda x: -2 - x) for side in SIDES], "impossible positions"),
    ("segments", [tensor(f"{side}.pins", torch.zeros_like) for side in SIDES], "impossible positions"),
    ("segments", [tensor("values.pins", lambda x: x.flip(-1))], "disagree"),
    ("segments", [tensor("pin_scores", lambda x: x[..., 1:])], "pin_scores has shape"),
    ("segments", [tensor("fitted_on", lambda x: -x)], "fitted_on has impossible counts"),
    ("segments", [tensor("valid_packed", lambda x: x[:1])], "valid_packed has shape"),
    ("segments", [tensor("queries.0", lambda x: x[..., 1:])], "queries.0 has shape"),
    ("linear-layer", [tensor("conv.0", lambda x: x.repeat(2, 1, 1))], "conv.0 has shape"),
]


@pytest.mark.parametrize(("case", "damages", "cause"), FAULTS, ids=[cause for *_, cause in FAULTS])
def test_the_cause_is_named(case, damages, cause, tmp_path):
    with pytest.raises(ValueError, match=f"cannot load {tmp_path / 'damaged'}: .*{cause}"):
        load(released(case).path, released(case).config, tmp_path, *damages)


@pytest.fixture(scope="module")
def saved_today(tmp_path_factory):
    """The path of a released file, loaded and saved again."""
    folder = tmp_path_factory.mktemp("today")

    @cache
    def save(case):
        TurboQuantCache.load(released(case).path, released(case).config).save(folder / case)
        return folder / case

    return save


@pytest.mark.parametrize(
    ("case", "damage", "cause"),
    [
        ("linear-layer", tensor("conv.0", GONE), "conv.0 is missing"),
        ("hybrid-layer", tensor("recurrent.0", lambda x: x[..., 1:]), "recurrent.0 has shape"),
        ("hybrid-layer", tensor("recurrent.0", lambda x: x.half()), "recurrent.0 has dtype"),
        ("short", tensor("rows.0.values", lambda x: x[..., 1:]), "rows.0.values has shape"),
        ("segments", layer("length", to=lambda old: old + 1), "rows.0.keys has shape"),
        ("segments", layer("sides", to=None), "lacks keys or values"),
        ("segments", layer("sides", 0, "layout", "bits", to=[5, 3]), "its recipe cannot give"),
        ("segments", layer("runs", 0, "segment", to=99), "a segment that it lacks"),
        ("segments", layer("runs", 0, "pages", to=lambda old: old + 1), "keys.codes has shape"),
        ("segments", layer("rows", 0, "runs", 0, to=99), "a run that its layer lacks"),
        ("segments", layer("rows", 0, "runs", to=lambda old: old[1:]), "impossible pages"),
        ("segments", layer("rows", 0, "first", to=1), "impossible pages"),
        ("segments", layer("segments", 0, "is_blank", to=True), "keys.mean is missing"),
        ("segments", tensor("segments.0.keys.basis", lambda x: x[:, 1:]), "keys.basis has shape"),
        ("segments", tensor("rows.0.pins", lambda x: x + 9999), "impossible positions"),
        ("segments", tensor("rows.0.marks", lambda x: x[1:]), "marks has shape"),
    ],
)
def test_the_cause_is_named_in_a_file_of_today(case, damage, cause, saved_today, tmp_path):
    with pytest.raises(ValueError, match=cause):
        load(saved_today(case), released(case).config, tmp_path, damage)


def test_rows_may_go_back_to_a_basis_and_counts_need_not_agree(tmp_path):
    changes = [
        tensor("keys.choices", lambda x: torch.cat([x[:, :-1], x[:, :1]], 1)),
        tensor("fitted_on", lambda x: x + 10**6),
        tensor("valid_packed", torch.zeros_like),
        layer("refit_due", to=0),
    ]
    loaded = load(released("segments").path, released("segments").config, tmp_path, *changes)
    assert error(contents(loaded)["0.values"], released("segments").contents["0.values"]) < 3e-3


@pytest.mark.parametrize("length", [20, 400])
@pytest.mark.parametrize("asked", [10**9, 10**30])
def test_a_huge_max_cache_len_gives_a_cache_that_grows(asked, length, tmp_path):
    model, tokens = tiny_model(), random_tokens(1, 302)
    feed(model, random_tokens(1, length), original := TurboQuantCache(model.config), [length])
    original.save(tmp_path / "cache")
    with pytest.warns(UserWarning, match=f"max_cache_len={asked} .* grows"):
        loaded = load(tmp_path / "cache", model.config, tmp_path, field("max_cache_len", to=asked))
    assert torch.equal(*(feed(model, tokens, each, [1, 300, 1]) for each in (original, loaded)))
    assert packed_tokens(loaded)


@pytest.mark.parametrize("case", ["short", "preallocated"])
def test_a_long_max_cache_len_is_kept_and_reserves_nothing(case, tmp_path):
    loaded = load(released(case).path, released(case).config, tmp_path, field("max_cache_len", to=2**20))
    loaded.update(*torch.randn(2, 1, 1, 400, 32, device=DEVICE), 0)
    assert loaded.layers[0].get_max_length() == 2**20 and packed_tokens(loaded) and loaded.nbytes < 2**20


def places(value, place=()):
    """Every place in a JSON value."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [found for key, item in items for found in [(*place, key), *places(item, (*place, key))]]


def nudged(by):
    return lambda old: (not old) if type(old) is bool else old + by if type(old) in (int, float) else [old]


def resized(axis, size):
    def change(x):
        at = axis % x.dim() if x.dim() else None
        return x.index_select(at, torch.arange(size(x.shape[at])) % x.shape[at]) if x.dim() and x.numel() else x[None]

    return change


def with_entry(index, value):
    def change(x):
        x = x.clone(memory_format=torch.contiguous_format)
        if x.numel():
            x.view(-1)[index % x.numel()] = torch.tensor(value).to(x.dtype)
        return x

    return change


def scrambled(x):
    noise = torch.randint(256, (x.nbytes,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return noise.view(x.dtype).reshape(x.shape) if x.numel() else x


NUMBERS = [-2, -1, 0, 1, 2, 9, 127, 128, 2**31 - 1, 2**31, 2**62]
VALUES = st.one_of(
    st.sampled_from([*NUMBERS, 10**30, 0.5, 1e300, float("nan")]),
    st.sampled_from([GONE, None, True, "", "exact", "polar", "published", "centred", "fitted", [], {}, [0]]),
    st.sampled_from([-128, -1, 1, 128]).map(nudged),
)
SIZES = [lambda n: 0, lambda n: 1, lambda n: n - 1, lambda n: n + 1, lambda n: 2 * n]
DTYPES = [torch.bool, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float64]
CHANGES = st.one_of(
    st.sampled_from([lambda x: x[None], torch.flatten, lambda x: x.sum(), torch.zeros_like, scrambled]),
    st.builds(resized, st.integers(0, 4), st.sampled_from(SIZES)),
    st.builds(with_entry, st.integers(0, 99), st.sampled_from([*NUMBERS, float("nan"), float("inf")])),
    st.sampled_from(DTYPES).map(lambda dtype: lambda x: x.to(dtype)),
)
FUZZED = ["segments", "padded", "cropped", "sliding", "sliding-unpacked", "exact-values", "hybrid-layer", "latent"]


@pytest.mark.parametrize("case", [*FUZZED, "preset-paper-2.5", "short"])
@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(data=st.data())
def test_random_damage(case, saved_today, tmp_path_factory, data):
    def damage(file):
        if data.draw(st.booleans()):
            place = data.draw(st.sampled_from(places(file.header)))
            return field(*place, to=data.draw(VALUES))(file)
        name, change = data.draw(st.sampled_from(sorted(file.tensors))), data.draw(CHANGES)
        # Damage done alike to keys and values passes every check that only compares the two.
        for each in {name, name.replace("keys", "values")} if data.draw(st.booleans()) else {name}:
            if each in file.tensors:
                file.tensors[each] = change(file.tensors[each])

    path = data.draw(st.sampled_from([released(case).path, saved_today(case)]))
    try:
        with warnings.catch_warnings(action="ignore"):
            loaded = load(
                path, released(case).config, tmp_path_factory.getbasetemp(), *[damage] * data.draw(st.integers(1, 2))
            )
    except ValueError as refusal:
        assert type(refusal) is ValueError and str(refusal).startswith("cannot load")
        return
    (attention,), length = decoder_layers(loaded)[1].values(), int(released(case).contents["0.length"])
    assert attention.get_seq_length() == length
    if not attention.is_compileable or attention.get_max_length() >= length + 403:
        assert contents(loaded)["0.attention"].shape[:3] == released(case).contents["0.attention"].shape[:3]
        later_loss(loaded)
        assert attention.get_seq_length() == length + 403
