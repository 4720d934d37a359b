"""Each back end against float64 on the same bytes. Triton runs on a GPU if there is one, else interpreted."""

import copy
from dataclasses import replace

import pytest
import torch
from backends import LAYOUTS, Backend, encoder_of, poison
from dense import decode, sdpa_by_row
from helpers import DEVICE, error

from turboquant_hf import Recipe
from turboquant_hf.format import allotted
from turboquant_hf.format.allotted import Record
from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.format.notes import HIDDEN, SEEN, UNSEEN
from turboquant_hf.kernels.tables import ENDLESS, Queries
from turboquant_hf.policy.queries import Observation
from turboquant_hf.storage import attention
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.tails import Tails
from turboquant_hf.storage.upkeep import finish, upkeep

pytestmark = pytest.mark.usefixtures("float_loops")


def with_a_segment_for_each_run(layer):
    """The same codes, read so that no two runs have the same key basis or mean of values."""
    for index, row in enumerate(layer.rows):
        runs = []
        for shift, run in enumerate(row.history.runs):
            keys, values = run.segment.frames
            basis, mean = layer.pool.store([keys.basis.tensor, values.mean.tensor.roll(shift, -1)])
            Record.of(basis.tensor, mean.shape[1]).coordinates.mul_(1 + shift / 8)
            frames = (keys._replace(basis=basis), values._replace(mean=mean))
            runs.append(replace(run, segment=replace(run.segment, frames=frames)))
        layer.rows[index] = row._replace(history=replace(row.history, runs=tuple(runs)))
    layer.changed()


@pytest.mark.parametrize("name", LAYOUTS)
def test_reading_kernels_on_every_kind_of_layout(backend, name):
    backend.check_reading(backend.layer(*LAYOUTS[name], batch=1))


@pytest.mark.parametrize(
    ("recipe", "width", "value_width"), [("default", 72, 32), ("default", 32, 80), ("paper", 48, 32)]
)
def test_keys_and_values_of_unequal_width(backend, recipe, width, value_width):
    backend.check_reading(backend.layer(recipe, width, batch=1, value_width=value_width))


@pytest.mark.parametrize("recipe", [Recipe(key_bits="exact"), Recipe(value_bits="exact")], ids=["keys", "values"])
def test_a_side_that_stays_exact(backend, recipe):
    backend.check_reading(backend.layer(recipe, 32, batch=1))


@pytest.mark.parametrize("recipe", ["default", "paper"])
def test_evicted_pages(backend, recipe):
    layer = backend.layer(recipe, 32, length=1200, batch=1, pieces=4, sliding_window=400, horizon=1000)
    row, origin = layer.rows[0], layer.settings.visible_from(layer.length - 1)
    assert row.history.first >= 4 and origin % PAGE
    Tails.of([row.tail], 0).parts.pins[..., :1] = 5  # a pin whose page is gone
    row.tail.parts.keys[:, :, : min(row.tail.shape.pins, 1)] = row.tail.parts.values[
        :, :, : min(row.tail.shape.pins, 1)
    ] = 1
    backend.check_reading(layer)
    backend.check_attention(layer, backend.randn(1, 4, 2, 32), backend.randn(1, 1, 2, layer.length - origin) > 0)


def test_many_segments_of_uneven_length(backend):
    layer = backend.layer("default", 32, length=1900, batch=1, pieces=10)
    with_a_segment_for_each_run(layer)
    assert len(layer.rows[0].history.stretches) >= 10
    backend.check_reading(layer)


def test_blank_pages_between_others(backend):
    vectors, marks = backend.randn(2, 1, 2, 900, 32), torch.full((1, 900), SEEN, device=backend.device)
    vectors[..., 100:530, :], marks[:, 100:530] = vectors[..., :1, :], HIDDEN
    backend.prompt(layer := Sequences.like(Settings(Recipe()), *vectors), *vectors, marks)
    assert [(segment.is_blank, pages) for segment, pages in layer.rows[0].history.stretches] == [(0, 1), (1, 3), (0, 2)]
    backend.check_reading(layer)
    assert error(decode(layer, VALUES)[0][:, 128:512], vectors[1, 0, :, 128:512]) < 4e-3


def test_the_layouts_above_have_every_allotted_width():
    layers = (Backend("cpu").layer(*LAYOUTS[name], batch=1) for name in ("default-128", "extreme-64", "six-bits"))
    plans = [encoder_of(layer, side)[1].plan for layer in layers for side in (KEYS, VALUES)]
    assert {bits for plan in plans for bits in plan[..., allotted.BITS].flatten().tolist()} == set(range(9))


def test_more_pins_than_a_tile(backend):
    backend.check_reading(backend.layer(Recipe(3, 3, pinned=41), 32, batch=1))


def test_fixed_tables_with_room_to_spare(backend):
    layer = backend.layer("default", 32, max_length=700)
    assert layer.fixed.extent.splits > layer.tables.extent.splits
    backend.check_reading(layer, layer.fixed)


@pytest.mark.parametrize("window", [ENDLESS, 300])
def test_one_launch_serves_rows_of_any_length_with_any_new_tokens(backend, window):
    layer = backend.layer("default", 32, length=600, batch=3, sliding_window=window, horizon=0)
    layer.crop([layer.length, 290, 20])
    layer.join(2)
    upkeep([layer], counts := [1, 5, 0, 16, 1])
    poison(layer)
    keys, values, query = (backend.randn(1, heads, sum(counts), 32) for heads in (2, 2, 6))
    layer.backend = backend.kernels
    starts = layer.append(keys, values, counts)
    assert layer.tables.lengths[:, 1].tolist() == layer.lengths == [521, 295, 20, 16, 1]
    held = [decode(layer, side) for side in (KEYS, VALUES)]
    assert torch.equal(held[VALUES][1][:, -5:].float(), values[0, :, 1:6])
    actual = backend.kernels.attend(layer.tables, Queries(query, 16, 0, layer.length, 0.3, starts=starts, notes=True))
    backend.close(actual, sdpa_by_row(query, *held, counts, 0.3, window))


@pytest.mark.parametrize(("group", "queries"), [(1, 1), (4, 1), (7, 1), (16, 1), (3, 5)])
def test_query_groups(backend, group, queries):
    query = backend.randn(2, queries, 2 * group, 32).transpose(1, 2)
    backend.check_attention(backend.layer("default", 32), query)


def test_many_queries_are_fused_over_a_packed_past(backend):
    layer, query = backend.layer("default", 32, length=900, batch=1), backend.randn(1, 4, 35, 32)
    mask = torch.ones(1, 1, 35, layer.length, dtype=torch.bool, device=backend.device).tril(layer.length - 35)
    keys, values = (torch.stack(decode(layer, side)) for side in (KEYS, VALUES))
    expected = torch.nn.functional.scaled_dot_product_attention(
        query.double(), keys, values, mask, scale=0.3, enable_gqa=True
    )
    backend.close(
        backend.kernels.attend(layer.call_tables(35), Queries(query, 35, 0, layer.length, 0.3, mask)), expected
    )


@pytest.mark.parametrize("recipe", ["default", Recipe(value_bits="exact")], ids=["packed", "one side"])
@pytest.mark.parametrize(("softcap", "has_sinks"), [(1.5, False), (0, True), (1.5, True)])
def test_a_softcap_and_learned_sinks(backend, recipe, softcap, has_sinks):
    layer, query, sinks = backend.layer(recipe, 32, batch=1), backend.randn(1, 6, 2, 32), backend.randn(6) + 5
    mask = backend.randn(1, 1, 2, layer.length)
    keys, values = (torch.stack(decode(layer, side)).repeat_interleave(3, 1) for side in (KEYS, VALUES))
    scores = query.double() @ keys.mT * 0.3
    weights = ((softcap * (scores / softcap).tanh() if softcap else scores) + mask).exp()
    expected = weights @ values / (weights.sum(3, keepdim=True) + has_sinks * sinks.exp()[:, None, None])
    call = Queries(query, 1, 0, layer.length, 0.3, mask, softcap=softcap, sinks=sinks if has_sinks else None)
    backend.close(attention.attend(backend.kernels, layer.tables, call)[0], expected)


@pytest.mark.parametrize("kind", ["padding", "per-query", "per-head", "additive"])
def test_masks(backend, kind):
    layer, query = backend.layer("default", 32), backend.randn(2, 4, 3, 32)
    shape = {"padding": (2, 1, 1), "per-query": (1, 1, 3)}.get(kind, (2, 4, 3))
    noise = backend.randn(*shape, layer.length)
    backend.check_attention(
        layer, query, noise.masked_fill(noise < -1, -torch.inf) if kind == "additive" else noise > 0
    )


def test_segments_empty_splits_and_a_query_that_sees_nothing(backend):
    layer, query = backend.layer("default", 32, length=1800, pieces=6), backend.randn(2, 4, 2, 32)
    assert len(layer.rows[0].history.stretches) == 2
    backend.check_attention(layer, query)
    mask = torch.ones(2, 1, 2, layer.length, dtype=torch.bool, device=backend.device)
    mask[0, :, 0, :1300] = mask[0, :, 1, 200:] = mask[1, :, 0] = False
    assert not backend.check_attention(layer, query, mask)[1, :, 0].any()


@pytest.mark.parametrize("origin", [1, 127, 128, 219])
def test_a_span_that_starts_inside_the_pages(backend, origin):
    layer = backend.layer("default", 32, length=600, sliding_window=520 - origin, horizon=0)
    backend.check_attention(layer, backend.randn(2, 2, 1, 32), backend.randn(2, 1, 1, layer.length - origin) > -1)


@pytest.mark.parametrize(("dtype", "size"), [(torch.bfloat16, 1e5), (torch.float16, 300), (torch.bfloat16, 1e-6)])
def test_half_precision_at_the_ends_of_its_range(backend, dtype, size):
    layer = backend.layer("default", 32, dtype=dtype, size=size)
    backend.check_attention(
        layer, backend.randn(2, 4, 1, 32).to(dtype), scale=0.3 / size, tolerance=torch.finfo(dtype).eps
    )


def test_rows_that_share_their_pages(backend):
    layer = backend.layer("default", 32)
    layer.select([1, 1, 0])
    assert layer.rows[0].history is layer.rows[1].history
    backend.check_attention(layer, backend.randn(3, 2, 1, 32))


def test_the_widest_head(backend):
    backend.check_attention(
        backend.layer("default", 512, length=1024, batch=1), backend.randn(1, 4, 1, 512), scale=0.05
    )


def test_nan_stays_in_its_row_and_stays_nan(backend):
    layer, vectors = backend.layer("default", 32), backend.randn(2, 2, PAGE, 32)
    vectors[:, :, 50:90, 5] = torch.nan
    layout, encoder = encoder_of(layer, KEYS)
    words = backend.kernels.encode(layout, vectors, vectors[:, :, :1].bfloat16(), encoder)
    codes = layer.rows[0].history.runs[0].codes[KEYS].tensor
    codes[:1] = words[:, 0, :, : codes.shape[2]]
    out = backend.kernels.attend(layer.tables, Queries(backend.randn(2, 2, 1, 32), 1, 0, layer.length))
    assert out[0].isnan().all() and out[1].isfinite().all()


@pytest.mark.parametrize(("width", "value_width"), [(32, 32), (72, 32), (32, 80)])
def test_append_writes_its_slots_and_no_others(backend, width, value_width):
    layer = backend.layer("default", width, value_width=value_width)
    new, length = (backend.randn(2, 3, 2, width).transpose(1, 2), backend.randn(2, 2, 3, value_width)), layer.length
    for row in layer.rows:
        row.tail.parts.marks.fill_(SEEN)
    expected = Tails.of([row.tail for row in layer.rows], length)
    for side in (KEYS, VALUES):
        expected.recent(side, length, length + 3).copy_(new[side])
    expected.marks(length, length + 3).fill_(UNSEEN)
    backend.kernels.append(layer.tables, *new, None)
    assert torch.equal(Tails.of([row.tail for row in layer.rows], length).words, expected.words)
    assert (layer.tables.lengths == length + 3).all()


@pytest.mark.parametrize("mask_kind", ["none", "boolean", "additive", "eager"])
def test_attention_notes_what_the_host_would(backend, mask_kind):
    layer, tokens = backend.layer("default", 32), 7
    twin, query = copy.deepcopy(layer), backend.randn(2, 6, tokens, 32)
    sees = torch.ones(2, 1, tokens, layer.length, dtype=torch.bool, device=backend.device)
    sees[0, ..., -4:] = mask_kind in ("none", "eager")
    mask = {"boolean": sees, "additive": sees.float().log()}.get(mask_kind)
    call = backend.kernels.logits if mask_kind == "eager" else backend.kernels.attend
    call(layer.tables, Queries(query, tokens, 0, layer.length, 0.3, mask, notes=True))
    marks = None if mask_kind == "eager" else torch.where(sees[:, 0, 0, -tokens:], SEEN, HIDDEN)
    finish({twin: Observation(tokens, query.unflatten(1, (2, 3)), 0.3, marks)})
    ours, expected = (Tails.of([row.tail for row in each.rows], layer.length) for each in (layer, twin))
    span = (layer.length - 45, layer.length)
    assert torch.equal(ours.marks(*span), expected.marks(*span))
    torch.testing.assert_close(ours.parts.log, expected.parts.log)


def test_a_row_past_its_limit_gives_nan_and_writes_nothing(backend):
    layer = backend.layer("default", 32, max_length=700)
    tables, token, query = layer.fixed, backend.randn(2, 2, 1, 32), backend.randn(2, 2, 1, 32)
    tables.lengths[0] = layer.rows[0].tail.limit
    layer.rows[0].tail.block.tensor[: layer.rows[0].tail.parts.keys.numel() * 4].view(torch.float32).nan_to_num_()
    before = layer.rows[0].tail.block.tensor.clone()
    backend.kernels.append(tables, token, token, None)
    queries = Queries(query, 1, 0, 700, notes=True)
    outputs = [
        backend.kernels.attend(tables, queries),
        backend.kernels.logits(tables, queries),
        backend.kernels.weighted_sum(tables, Queries(backend.randn(2, 2, 1, 700), 1, 0, 700)),
        attention.dequantize(backend.kernels, tables, KEYS, 0, 700, False),
    ]
    assert all(out[0].isnan().any() and out[1].isfinite().all() for out in outputs)
    assert torch.equal(layer.rows[0].tail.block.tensor, before)


@pytest.mark.parametrize("backend", ["cpu", "gpu"], indirect=True)
def test_offsets_beyond_32_bits(backend):
    layer = backend.layer("default", 32)
    # On a CPU the pages between the two rows are never touched, and cost nothing.
    stride = 2**31 + 64
    mask = torch.empty(stride + layer.length, dtype=torch.bool, device=backend.device)
    mask = mask.as_strided((2, 1, 1, layer.length), (stride, 0, 0, 1)).copy_(backend.randn(2, 1, 1, layer.length) > 0)
    backend.check_attention(layer, backend.randn(2, 2, 1, 32), mask)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_launches_follow_the_tensors_device():
    backend = Backend("gpu")
    backend.device = "cuda:1"
    backend.check_attention(backend.layer("default", 64), backend.randn(2, 4, 1, 64))


@pytest.mark.skipif(DEVICE != "cpu", reason="needs the interpreter")
def test_amd_needs_no_subnormal_operands(monkeypatch):
    backend, interpreter = Backend("gpu"), pytest.importorskip("triton.runtime.interpreter")
    dot = interpreter.InterpreterBuilder.create_dot

    def flushing(builder, *operands):
        operands = [copy.copy(x) for x in operands]
        for x in (x for x in operands[:2] if x.data.dtype == "float16"):
            x.data = x.data * (abs(x.data) >= 2**-14)
        return dot(builder, *operands)

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", flushing)
    monkeypatch.setattr(backend.kernels, "_launchers", {})
    monkeypatch.setattr(backend.kernels.settings, "gpu_of", lambda _: backend.kernels.settings.Gpu(1, 0))
    backend.check_reading(backend.layer("default", 32, batch=1))


def test_a_wide_head_with_a_group_of_six(backend):
    backend.check_attention(backend.layer("default", 144, batch=1), backend.randn(1, 12, 1, 144), scale=0.1)
