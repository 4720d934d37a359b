"""Every form of the CPU's loops. One that this CPU lacks runs in pieces, and is compiled for one that has it."""

from functools import partial
from inspect import unwrap
from itertools import product
from unittest import mock

import llvmlite.binding as llvm
import pytest
import torch
from backends import LAYOUTS, Backend, encoder_of
from dense import decode
from helpers import error

from turboquant_hf import Recipe
from turboquant_hf.format.allotted import BITS, ROW, Record
from turboquant_hf.format.layout import CHUNK, KEYS, PAGE, VALUES
from turboquant_hf.kernels import reference
from turboquant_hf.kernels.cpu import forms, integer_keys, integer_values, ladders, threads
from turboquant_hf.kernels.tables import Queries
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.upkeep import filled

needs_avx2 = pytest.mark.skipif(not forms.native().depth, reason="needs AVX2")
BYTE_FORMS = [pytest.param(name, marks=needs_avx2) for name, (form, _) in forms.FORMS.items() if form.depth]
CPU = Backend("cpu")


@pytest.fixture
def use(monkeypatch):
    return partial(monkeypatch.setenv, forms.VARIABLE)


def logits_of(layer, query):
    return CPU.kernels.logits(layer.tables, Queries(query, 1, 0, layer.length))


def attention_of(layer, query, mask=None):
    return CPU.kernels.attend(layer.tables, Queries(query, 1, 0, layer.length, 0.1, mask))


@pytest.mark.parametrize("form", ["portable", *BYTE_FORMS[1::2]])
@pytest.mark.parametrize("name", ["every-width", "wide-tables"])
def test_stated_widths_over_four_bits_stay_in_floats(use, form, name):
    use(form)
    CPU.check_attention(CPU.layer(*LAYOUTS[name]), CPU.randn(2, 2, 1, LAYOUTS[name][1]))


@pytest.mark.parametrize("name", ["six-bits", "extreme-64"])
def test_the_portable_form(use, name):
    use("portable")
    CPU.check_attention(CPU.layer(*LAYOUTS[name]), CPU.randn(2, 6, 1, LAYOUTS[name][1]))


@pytest.mark.parametrize(("queries", "block"), [(11, 6), (16, 8)])
@pytest.mark.parametrize("form", ["portable", *BYTE_FORMS[1::2]])
def test_polar_takes_up_to_eight_queries_at_once(use, form, queries, block):
    use(form)
    with mock.patch.object(CPU.kernels, "_routines", wraps=CPU.kernels._routines) as routines:
        CPU.check_attention(CPU.layer(*LAYOUTS["polar-80"]), CPU.randn(2, 2, queries, 80))
    assert routines.call_args.args[1] == (4 if form == "portable" else block)


@pytest.mark.parametrize("form", BYTE_FORMS)
@pytest.mark.parametrize(("name", "group"), [("default-128", 4), ("extreme-64", 4), ("six-bits", 3)])
def test_products_of_bytes_at_every_width(use, form, name, group):
    use(form)
    layer, query = CPU.layer(*LAYOUTS[name]), CPU.randn(2, 2 * group, 1, LAYOUTS[name][1])
    CPU.check_attention(layer, query, CPU.randn(2, 1, 1, layer.length) > -1, tolerance=4e-3)
    keys = torch.stack(decode(layer, KEYS)).repeat_interleave(group, 1)
    CPU.close(logits_of(layer, query), query.double() @ keys.mT, tolerance=4e-3)


@needs_avx2
@pytest.mark.parametrize(
    ("name", "queries", "block", "tolerance"), [("six-bits", 11, 6, 4e-3), ("paper-2.5", 5, 5, 1e-2)]
)
def test_avx2_takes_up_to_six_queries_at_once(use, name, queries, block, tolerance):
    use("avx2")
    layer, query = CPU.layer(*LAYOUTS[name]), CPU.randn(2, 2, queries, LAYOUTS[name][1])
    with mock.patch.object(CPU.kernels, "_routines", wraps=CPU.kernels._routines) as routines:
        CPU.check_attention(layer, query, CPU.randn(2, 1, queries, layer.length) > -1, tolerance=tolerance)
    assert routines.call_args.args[1] == block


@pytest.mark.parametrize("form", BYTE_FORMS)
@pytest.mark.parametrize("name", ["stated-128", "qjl-fitted", "paper-2.5"])
def test_stated_widths_in_bytes(use, form, name):
    """Their levels are rounded too, so they get the 1% that the manual states."""
    use(form)
    layer, query = CPU.layer(*LAYOUTS[name]), CPU.randn(2, 2, 3, LAYOUTS[name][1])
    CPU.check_attention(layer, query, CPU.randn(2, 1, 1, layer.length) > -1, tolerance=1e-2)
    CPU.close(logits_of(layer, query), query.double() @ torch.stack(decode(layer, KEYS)).mT, tolerance=1e-2)


@pytest.mark.parametrize("method", ["fitted", "published"])
@pytest.mark.parametrize("width", [16, 64, 128, 512])
def test_a_ladder_adds_under_2_percent_to_a_codes_error(method, width):
    samples = torch.randn(10_000, 1).double()
    for bits in range(1, len(ladders.RUNGS)):
        layout = Recipe(bits, bits, method=method, key_signs="none").value_layout(width)
        levels, (rungs, heights, _) = torch.from_numpy(layout.levels), ladders.of(layout)
        errors, codes = (samples - levels).square().min(1)
        rounded = ((torch.tensor(rungs[bits]) + 0.5) / ladders.RUNGS[bits] - 0.5) * heights[0]
        assert (rounded - levels)[codes].square().mean() < 0.02 * errors.mean()


@needs_avx2
@pytest.mark.parametrize("recipe", [*(Recipe(bits=bits) for bits in (1, 2, 3.5, 5, 6)), "paper", Recipe(3, 4)], ids=str)
@pytest.mark.parametrize("sharpness", [0.1, 1, 4])
def test_rounding_adds_under_3_percent_to_the_variance_that_codes_do(use, recipe, sharpness):
    keys, values, query = CPU.randn(1, 2, 2048, 64), CPU.randn(1, 2, 2048, 64), CPU.randn(1, 2, 32, 64) * sharpness
    layer, ours = filled(Settings(Recipe.load(recipe)), keys, values), []
    for form in ("avx2", "floats"):
        use(form)
        ours.append(attention_of(layer, query))
    assert 0 < error(*ours) ** 2 < 0.03 * error(ours[1], (query @ keys.mT * 0.1).softmax(3) @ values) ** 2


@pytest.mark.parametrize("form", BYTE_FORMS)
@pytest.mark.parametrize("word", [0, -1])
@pytest.mark.parametrize("name", ["default-128", "six-bits"])
def test_no_sum_overflows_at_the_extreme_codes(use, form, word, name):
    """Every coded query is 1, and every weight the largest."""
    use(form)
    layer = CPU.layer(*LAYOUTS[name], batch=1)
    history, width = layer.rows[0].history, LAYOUTS[name][1]
    for side, frame in enumerate(history.segment.frames):
        record = Record.of(frame.basis.tensor, width)
        record.entries.copy_(torch.eye(width)), record.coordinates.fill_(1), record.channels.fill_(1)
        for codes in (run.codes[side].tensor for run in history.runs):
            codes.fill_(0x3F80)  # a scale of 1
            for bits, row in record.plan[..., [BITS, ROW]].flatten(0, 1).tolist():
                codes[:, :, row : row + bits] = word
    query, keys = torch.ones(1, 2, 4, width), decode(layer, KEYS)[0]
    assert (logits_of(layer, query) - query.double() @ keys.mT).abs().max() < 0.02 * CHUNK * width**0.5
    CPU.check_attention(layer, query * 0, tolerance=4e-3)


@pytest.mark.parametrize("form", BYTE_FORMS[1::2])
@pytest.mark.parametrize("word", [0, -1])
def test_no_sum_overflows_at_the_outermost_rungs(use, form, word):
    """Every coordinate is rounded the same way here, so errors add up. An overflow would be twenty times larger."""
    use(form)
    layer = CPU.layer(Recipe([4, 3, 2, 1], 4, key_signs="qjl"), 64, batch=1)
    history = layer.rows[0].history
    history.segment.frames[KEYS].basis.tensor.copy_(torch.eye(64).repeat(2, 1))
    for run, (side, layout) in product(history.runs, enumerate(layer.geometry.layouts)):
        run.codes[side].tensor.fill_(0x3F80)[:, :, : layout.groups[0].scale_row] = word
    query = torch.ones(1, 2, 3, 64)
    CPU.close(logits_of(layer, query), query.double() @ decode(layer, KEYS)[0].mT, tolerance=0.05)
    CPU.check_attention(layer, query * 0, tolerance=0.05)


@needs_avx2
def test_weights_too_small_for_a_byte_still_add_up():
    values = CPU.randn(1, 2, 1024, 64)
    values[:, :, 257:384] += 3
    layer, mask = filled(Settings(Recipe(pinned=0)), values, values), torch.full((1, 1, 1, 1024), -torch.inf)
    mask[..., 256], mask[..., 257:384] = 0, -7.5
    expected = mask.double().softmax(3) @ decode(layer, VALUES)[0]
    assert error(attention_of(layer, torch.zeros(1, 2, 1, 64), mask), expected) < 0.05


@pytest.mark.parametrize("form", BYTE_FORMS[1::2])
@pytest.mark.parametrize("spoilt", ["keys", "values", "query"])
@pytest.mark.parametrize("name", ["extreme-64", "paper-2.5"])
def test_nan_stays_nan_and_in_its_row(use, form, spoilt, name):
    use(form)
    layer, query = CPU.layer(*LAYOUTS[name]), CPU.randn(2, 8, 1, 64)
    if spoilt == "query":
        query[0] = torch.nan
    else:
        layer.rows[0].history.runs[0].codes[spoilt == "values"].tensor[0, ..., 50:90] = 0xFFFC - 2**16  # in both kinds
    out = attention_of(layer, query)
    assert out[0].isnan().all() and out[1].isfinite().all()


@needs_avx2
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_bytes_follow_any_size_of_vector(size):
    CPU.check_attention(CPU.layer("default", 64, size=size), CPU.randn(2, 8, 1, 64), scale=0.3 / size, tolerance=4e-3)


@needs_avx2
@pytest.mark.parametrize(
    ("cpu", "name", "instruction"),
    [
        ("skylake-avx512", "avx512", "vpmaddubsw"),
        ("znver4", "avx512-vnni", "vpdpbusd"),
        ("alderlake", "avx2-vnni", "vpdpbusd"),
    ],
)
def test_a_form_compiles_to_its_instruction(monkeypatch, cpu, name, instruction):
    form = forms.FORMS[name][0]
    monkeypatch.setattr(forms, "native", lambda: form)
    llvm.initialize_native_target(), llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(cpu)
    paper = Recipe.load("paper").value_layout(64)
    routines = ((integer_keys.score_page, (1, form)), (integer_values.sum_pages, (64, 1, form)))
    for stated, (routine, args) in product((None, paper), routines):
        lines = machine.emit_assembly(llvm.parse_assembly(str(unwrap(routine)(stated, *args)))).splitlines()
        products = [line for line in lines if instruction in line]
        assert products and all(("zmm" in line) == (form.lanes == 16) for line in products)


def test_an_unknown_form_is_refused(use):
    use("avx3")
    with pytest.raises(ValueError, match="TURBOQUANT_CPU_LOOPS must be one of"):
        forms.chosen()


@pytest.mark.parametrize("openmp", [True, False])
def test_more_threads_than_one(monkeypatch, request, float_loops, openmp):
    if not openmp:
        monkeypatch.setattr(threads, "_openmp_entry", lambda: None)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(3)
    CPU.check_reading(layer := CPU.layer("default", 32, length=3000))
    layout, encoder = encoder_of(layer, KEYS)
    operands = (layout, CPU.randn(1, 2, 8 * PAGE, 32), CPU.randn(1, 2, 8, 32).bfloat16(), encoder)
    assert (CPU.kernels.encode(*operands) != reference.encode(*operands)).float().mean() < 1e-3
