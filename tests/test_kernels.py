"""Each back end against float64 on the same bytes. Triton runs on a GPU if there is one, else interpreted."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch
from helpers import DEVICE, error

from turboquant_hf import Recipe, fitting
from turboquant_hf.kernels import composed, cpu_simd, reference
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

    def store(self, recipe, width, length=None, dtype=torch.float32, batch=2, size=1.0, pieces=1):
        """A store whose last page is partly filled, and whose unused slots are all NaN."""
        store, length = Store(Recipe.load(recipe)), length or max(4 * width, 256) + 150
        for _ in range(pieces):
            keys, values = ((self.randn(batch, 2, length // pieces, width) + 1).mul(size).to(dtype) for _ in range(2))
            store.append(keys, values)
            store.settle(self.randn(batch, 2, 1, length // pieces, width))
        store.crop(store.packed_end - 37)
        store.append(keys[:, :, :45], values[:, :, :45])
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


def decode(side, span):
    """The format's definition in float64, page by page, sharing nothing with `composed`."""
    pages, parts = side.pages, []
    for split in pages.splits(1):
        vectors = (
            reference.unpack(pages.layout, pages.words(split), torch.float64) @ pages.basis(split.segment).double()
        )
        parts.append(vectors + pages.page_means(split)[..., : pages.layout.width])
    dense = torch.cat([torch.cat(parts, 2)[:, :, : pages.end], side.window(pages.end, span.length)], 2)
    for row, head, slot in (side.pins >= 0).nonzero().tolist():
        dense[row, head, side.pins[row, head, slot]] = side.exact[row, head, slot].double()
    return dense[:, :, span.offset :]


@pytest.fixture(params=["reference", "cpu", "gpu"])
def backend(request):
    return Backend(request.param)


@pytest.mark.parametrize("name", LAYOUTS)
def test_reading_kernels_on_every_kind_of_layout(backend, name):
    recipe, width = LAYOUTS[name]
    store, query = backend.store(recipe, width, batch=1), backend.randn(1, 6, 1, width)
    backend.check_attention(store, query)
    span = Span(0, store.length)
    keys, values = (decode(side, span) for side in store.sides)
    folded, weights = query.view(1, 2, 3, width), backend.randn(1, 2, 3, store.length) * 50
    backend.close(composed.logits(backend.kernels, store.sides[0], span, folded), folded.double() @ keys.mT)
    backend.close(composed.weighted_sum(backend.kernels, store.sides[1], span, weights), weights.double() @ values)
    backend.close(composed.dequantize(backend.kernels, store.sides[0], span), keys)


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


def test_append(backend):
    store = backend.store("default", 32)
    keys, values = (replace(side, exact=side.exact.clone()) for side in store.sides)
    new_keys, new_values = backend.randn(2, 3, 2, 32).transpose(1, 2), backend.randn(2, 2, 3, 32)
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
