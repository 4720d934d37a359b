"""Each back end against float64 on the same bytes. Triton runs on a GPU if there is one, else interpreted."""

from dataclasses import replace
from functools import partial
from importlib import import_module
from itertools import accumulate

import pytest
import torch
from helpers import DEVICE, error

from turboquant_hf import Recipe, fitting, paging
from turboquant_hf.kernels import composed, cpu_simd, cpu_threads, reference
from turboquant_hf.layout import PAGE
from turboquant_hf.pages import Span
from turboquant_hf.store import Store

TOLERANCE = {"reference": 1e-5, "cpu": 1e-5, "gpu": 2e-3}  # the GPU's products take fp16 operands
LAYOUTS = {
    "default-128": ("default", 128),
    "default-72": ("default", 72),
    "compact-64": ("compact", 64),
    "qjl-fitted": (Recipe(key_bits=[3, 2], key_signs="qjl"), 32),
    "paper-48": ("paper", 48),
    "paper-2.5": ("paper-2.5", 64),
    "every-width": (Recipe(key_bits=[8, 7, 6, 5], value_bits=[7, 5, 2, 1], key_signs="none"), 64),
    "wide-tables": (Recipe(method="published", key_bits=[8, 5], value_bits=[6, 4], key_signs="none"), 32),
}


class Backend:
    def __init__(self, name):
        if name == "gpu":
            pytest.importorskip("triton")
        self.kernels = import_module(f"turboquant_hf.kernels.{name}")
        self.device, self.tolerance = "cpu" if name == "cpu" else DEVICE, TOLERANCE[name]

    def randn(self, *shape):
        return torch.randn(shape).to(self.device)

    def store(
        self,
        recipe,
        width,
        length=None,
        dtype=torch.float32,
        batch=2,
        size=1.0,
        pieces=1,
        value_width=None,
        sliding_window=None,
    ):
        """A store whose last page is partly filled, and whose unused slots are all NaN."""
        widths = (width, value_width or width)
        store, length = Store(Recipe.load(recipe), sliding_window), length or max(4 * max(widths), 256) + 150
        for _ in range(pieces):
            keys, values = ((self.randn(batch, 2, length // pieces, n) + 1).mul(size).to(dtype) for n in widths)
            store.append(keys, values)
            store.settle(self.randn(batch, 2, 1, length // pieces, width))
        store.crop(store.packed_end - 37)
        store.append(keys[:, :, :45], values[:, :, :45])
        store.evict()
        for side in store.sides:
            side.exact[:, :, side.slot(store.length) :] = torch.nan
            side.exact[:, :, : side.pins.shape[2]][side.pins < 0] = torch.nan
            side.pages.slabs[-1][-1, ..., side.pages.end % PAGE :] = 0x7FC1
        return store

    def close(self, actual, expected, tolerance=0):
        tolerance = max(tolerance, self.tolerance)
        assert error(actual, expected) < tolerance
        assert (actual - expected).abs().max() < 4 * tolerance * expected.abs().max()

    def check_attention(self, store, query, mask=None, offset=0, scale=0.3, tolerance=0):
        span = Span(offset, store.length)
        keys, values = (decode(side, span) for side in store.sides)
        bias = mask if mask is None or mask.dtype == torch.bool else mask.double()
        expected = torch.nn.functional.scaled_dot_product_attention(
            query.double(), keys, values, bias, scale=scale, enable_gqa=True
        )
        actual = self.kernels.attend(*store.sides, span, query, mask, scale)
        assert actual.dtype == query.dtype
        self.close(actual, expected, tolerance)
        return actual

    def check_reading(self, store, offset=0):
        """Every kernel that reads pages, for three query heads a group."""
        span = Span(offset, store.length)
        keys, values = (decode(side, span) for side in store.sides)
        batch, heads, tokens, width = keys.shape
        query, weights = self.randn(batch, heads, 3, width), self.randn(batch, heads, 3, tokens) * 50
        self.check_attention(store, query.view(batch, -1, 1, width), offset=offset)
        self.close(composed.logits(self.kernels, store.sides[0], span, query), query.double() @ keys.mT)
        self.close(composed.weighted_sum(self.kernels, store.sides[1], span, weights), weights.double() @ values)
        for side, expected in zip(store.sides, (keys, values), strict=True):
            self.close(composed.dequantize(self.kernels, side, span), expected)


def decode(side, span):
    """The format's definition in float64, page by page, sharing nothing with `composed`."""
    pages, parts = side.pages, []
    for split in pages.splits(1):
        vectors = (
            reference.unpack(pages.layout, pages.words(split), torch.float64) @ pages.basis(split.segment).double()
        )
        parts.append(vectors + pages.page_means(split)[..., : pages.layout.width])
    parts.insert(0, torch.full_like(parts[0], torch.nan).repeat(1, 1, pages.first, 1))  # evicted
    dense = torch.cat([torch.cat(parts, 2)[:, :, : pages.end], side.window(pages.end, span.length)], 2)
    for row, head, slot in (side.pins >= 0).nonzero().tolist():
        dense[row, head, side.pins[row, head, slot]] = side.exact[row, head, slot].double()
    return dense[:, :, span.offset :]


def with_segments(side, starts):
    """The same codes, read in segments that begin at these pages. No two have the same means or key bases."""
    pages, device = side.pages, side.exact.device
    batch, heads, _, padded = pages.means.shape
    pages = replace(pages, starts=starts, choices=pages.choices[:, :1].repeat(1, len(starts)))
    if pages.layout.method != "fitted":
        return replace(side, pages=replace(pages, means=torch.randn(batch, heads, len(starts), padded).to(pages.means)))
    pool = batch * len(starts)
    bases = torch.stack([pages.bases[0].roll(index, -1) for index in range(pool)])
    choices = torch.randperm(pool).view(batch, -1).to(device, torch.int32)
    importance = pages.importance[:1].repeat(pool, 1, 1)
    return replace(side, pages=replace(pages, bases=bases, importance=importance, choices=choices))


@pytest.fixture(params=["reference", "cpu", "gpu"])
def backend(request):
    return Backend(request.param)


@pytest.mark.parametrize("name", LAYOUTS)
def test_reading_kernels_on_every_kind_of_layout(backend, name):
    backend.check_reading(backend.store(*LAYOUTS[name], batch=1))


@pytest.mark.parametrize(
    ("recipe", "width", "value_width"), [("default", 72, 32), ("default", 32, 80), ("paper", 48, 32)]
)
def test_keys_and_values_of_unequal_width(backend, recipe, width, value_width):
    backend.check_reading(backend.store(recipe, width, batch=1, value_width=value_width))


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_evicted_pages(backend, recipe):
    store = backend.store(recipe, 32, length=1200, batch=1, pieces=4, sliding_window=400)
    keys, offset = store.sides[0], store.visible_from(store.length)
    assert keys.pages.first >= 4 and offset % PAGE
    keys.pins[..., :1] = 5  # a pin whose page is gone
    backend.check_reading(store, offset)
    mask = backend.randn(1, 1, 2, store.length - offset) > 0
    backend.check_attention(store, backend.randn(1, 4, 2, 32), mask, offset)


@pytest.mark.parametrize("first", [0, 11], ids=["whole", "evicted into a segment"])
def test_a_dozen_segments_of_uneven_length(backend, first):
    *starts, count = accumulate([1, 2, 1, 1, 1, 1, 1, 1, 1, 3, 1, 2], initial=0)
    store = backend.store("default", 32, length=count * PAGE + 100, batch=1)
    assert store.sides[0].pages.count == count
    sides = (with_segments(side, tuple(starts)) for side in store.sides)
    store.sides = tuple(replace(side, pages=paging.keep(side.pages, first, side.pages.end, False)) for side in sides)
    backend.check_reading(store, first * PAGE)


@pytest.mark.parametrize(("group", "queries"), [(1, 1), (4, 1), (7, 1), (16, 1), (3, 5)])
def test_query_groups(backend, group, queries):
    query = backend.randn(2, queries, 2 * group, 32).transpose(1, 2)
    backend.check_attention(backend.store("default", 32), query)


@pytest.mark.parametrize("kind", ["padding", "per-query", "per-head", "additive"])
def test_masks(backend, kind):
    store, query = backend.store("default", 32), backend.randn(2, 4, 3, 32)
    shape = {"padding": (2, 1, 1), "per-query": (1, 1, 3)}.get(kind, (2, 4, 3))
    noise = backend.randn(*shape, store.length)
    backend.check_attention(
        store, query, noise.masked_fill(noise < -1, -torch.inf) if kind == "additive" else noise > 0
    )


def test_segments_empty_splits_and_a_query_that_sees_nothing(backend):
    store, query = backend.store("default", 32, length=1800, pieces=6), backend.randn(2, 4, 2, 32)
    assert len(store.sides[0].pages.starts) == 2
    backend.check_attention(store, query)
    mask = torch.ones(2, 1, 2, store.length, dtype=torch.bool, device=backend.device)
    mask[0, :, 0, :1300] = mask[0, :, 1, 200:] = mask[1, :, 0] = False
    assert not backend.check_attention(store, query, mask)[1, :, 0].any()


@pytest.mark.parametrize("offset", [1, 127, 128, 219])
def test_a_span_that_starts_inside_the_pages(backend, offset):
    store = backend.store("default", 32)
    backend.check_attention(
        store, backend.randn(2, 2, 1, 32), backend.randn(2, 1, 1, store.length - offset) > -1, offset
    )


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e5), (torch.float16, 300), (torch.bfloat16, 1e-6)])
def test_half_precision_at_the_ends_of_its_range(backend, dtype, size):
    store = backend.store("default", 32, dtype=dtype, size=size)
    backend.check_attention(
        store, backend.randn(2, 4, 1, 32).to(dtype), scale=0.3 / size, tolerance=torch.finfo(dtype).eps
    )


def test_rows_that_choose_their_bases_from_a_pool(backend):
    store = backend.store("default", 32, length=1800, pieces=6)
    store.select(torch.tensor([1, 1, 0]))
    assert store.sides[0].pages.choices.tolist() == [[1, 3], [1, 3], [0, 2]]
    backend.check_attention(store, backend.randn(3, 2, 1, 32))


def test_the_widest_head(backend):
    backend.check_attention(
        backend.store("default", 512, length=1024, batch=1), backend.randn(1, 4, 1, 512), scale=0.05
    )


def test_nan_stays_in_its_row_and_stays_nan(backend):
    store, query = backend.store("default", 32), backend.randn(2, 2, 1, 32)
    pages = store.sides[0].pages
    vectors = backend.randn(2, 2, 40, 32)
    vectors[0, :, :, 5] = torch.nan
    encoder = fitting.encoder_for(pages, 0)
    backend.kernels.encode(pages.layout, vectors, pages.means[:, :, :1], encoder, pages.slabs[0][:1], 50)
    out = backend.kernels.attend(*store.sides, Span(0, store.length), query, None, 0.3)
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
def test_encode_writes_float64s_codes_and_only_its_own_slots(backend, name):
    recipe, width = LAYOUTS[name]
    for side in backend.store(recipe, width, batch=1).sides:
        pages, offset, count = side.pages, 101, 70
        encoder = fitting.encoder_for(pages, 0)
        vectors = backend.randn(1, count, 2, width).transpose(1, 2).bfloat16()
        means = pages.page_means(pages.splits(2)[0]._replace(pages=2))
        vectors[0, 0, 3] = means[0, 0, 0, :width]  # encodes a zero vector
        actual, expected = (torch.full_like(pages.slabs[0][:2], 0x1234) for _ in range(2))
        backend.kernels.encode(pages.layout, vectors, means, encoder, actual, offset)
        reference.encode(
            pages.layout, vectors, means, encoder._replace(matrix=encoder.matrix.double()), expected, offset
        )
        slots = actual.permute(1, 2, 3, 0, 4).flatten(3)
        assert (slots[..., :offset] == 0x1234).all() and (slots[..., offset + count :] == 0x1234).all()
        # A coordinate on a cell's edge may round either way.
        decoded, wanted = (
            reference.unpack(pages.layout, words)[:, :, offset : offset + count] for words in (actual, expected)
        )
        assert (decoded != wanted).any(-1).float().mean() < 0.04
        assert error(decoded, wanted) < 0.02 and not decoded[0, 0, 3].any()


@pytest.mark.parametrize(("width", "value_width"), [(32, 32), (72, 32), (32, 80)])
def test_append(backend, width, value_width):
    store = backend.store("default", width, value_width=value_width)
    keys, values = (replace(side, exact=side.exact.clone()) for side in store.sides)
    new_keys, new_values = backend.randn(2, 3, 2, width).transpose(1, 2), backend.randn(2, 2, 3, value_width)
    backend.kernels.append(keys, values, new_keys, new_values, store.length)
    assert torch.equal(keys.window(store.length, store.length + 3), new_keys)
    assert torch.equal(values.window(store.length, store.length + 3), new_values)
    assert torch.equal(keys.window(keys.start, store.length), store.sides[0].window(keys.start, store.length))
    assert values.window(store.length + 3, store.length + 4).isnan().all()


@pytest.mark.parametrize("lanes", [4, 8])
@pytest.mark.parametrize("name", ["default-72", "every-width", "wide-tables"])
def test_cpus_with_narrower_vectors(monkeypatch, name, lanes):
    monkeypatch.setattr(cpu_simd, "host_lanes", lambda host=cpu_simd.host_lanes(): min(lanes, host))  # noqa: B008
    backend, (recipe, width) = Backend("cpu"), LAYOUTS[name]
    backend.check_attention(backend.store(recipe, width), backend.randn(2, 6, 1, width))


@pytest.mark.parametrize("openmp", [True, False])
def test_more_threads_than_one(monkeypatch, request, openmp):
    if not openmp:
        monkeypatch.setattr(cpu_threads, "_openmp_entry", lambda: None)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    backend = Backend("cpu")
    store = backend.store("default", 32, length=3000)
    backend.check_reading(store)
    pages, vectors = store.sides[0].pages, backend.randn(2, 2, 8 * PAGE, 32)
    packed = [torch.zeros_like(pages.slabs[0][:8]) for _ in range(2)]
    for kernels, words in zip((backend.kernels, reference), packed, strict=True):
        kernels.encode(pages.layout, vectors, pages.means[:, :, :8], fitting.encoder_for(pages, 0), words, 0)
    assert (packed[0] != packed[1]).float().mean() < 1e-3


@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
def test_offsets_beyond_32_bits(backend):
    store = backend.store("default", 32)
    # On a CPU the pages between the two rows are never touched, and cost nothing.
    stride = 2**31 + 64
    mask = torch.empty(stride + store.length, dtype=torch.bool, device=backend.device)
    mask = mask.as_strided((2, 1, 1, store.length), (stride, 0, 0, 1)).copy_(backend.randn(2, 1, 1, store.length) > 0)
    backend.check_attention(store, backend.randn(2, 2, 1, 32), mask)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_follow_the_tensors_device():
    backend = Backend("gpu")
    backend.device = "cuda:1"
    backend.check_attention(backend.store("default", 64), backend.randn(2, 4, 1, 64))
