"""What can be known of the Triton kernels' cost without a GPU."""

import json
import shutil
from itertools import product
from pathlib import Path

import pytest
from helpers import DEVICE, TRITON_KERNELS, marked, python

pytest.importorskip("triton")
REPORT = """
import json, sys
from turboquant_hf.eval.kernel_report import kernel_reports
from turboquant_hf import Recipe
target, recipe, cases = sys.argv[1], Recipe(3, 3) if sys.argv[2] == "stated" else sys.argv[2], json.loads(sys.argv[3])
print(json.dumps([row._asdict() for case in cases for row in kernel_reports(target, recipe, *case)]))
"""
COSTS = """
import json
from turboquant_hf.eval.kernel_report import loop_costs
print(json.dumps(loop_costs("sm_90", "default", 128)))
"""


def compiled(target, recipe, *cases):
    return json.loads(python("-c", REPORT, target, recipe, json.dumps(cases)))


CASES = {
    *product(["sm_75"], [64, 128, 256], ["step", "masked"], [4]),
    *product(["sm_80", "sm_90"], [64, 128, 256], ["step", "masked", "many"], [4]),
    *product(["sm_80", "sm_90"], [128, 256], ["step", "masked"], [8]),
    ("sm_90", 96, "masked", 4),
}
USUAL = {
    *(("sm_75", 128, "masked", 4), ("sm_75", 256, "step", 4)),
    *(("sm_80", 64, "step", 4), ("sm_80", 128, "masked", 4), ("sm_80", 128, "many", 4), ("sm_80", 256, "step", 4)),
    *(("sm_90", 64, "masked", 4), ("sm_90", 128, "masked", 4), ("sm_90", 128, "many", 4), ("sm_90", 256, "masked", 4)),
}


@pytest.mark.parametrize(("target", "width", "call", "group"), marked(CASES, USUAL))
def test_attention_compiles_without_spills(target, width, call, group):
    parts, merge = compiled(target, "default", (width, call, group))
    assert parts["spill_bytes"] == merge["spill_bytes"] == 0
    assert target == "sm_75" or (parts["tensor_cores"] and parts["widest_load"] == 16)
    # Decoded codes would take 16 KB on their way through shared memory.
    assert target == "sm_75" or call == "many" or width > 128 or parts["shared_bytes"] < 16 * 1024


@pytest.mark.parametrize(
    ("target", "width"), marked(product(["sm_80", "sm_90"], [64, 128]), {("sm_80", 64), ("sm_90", 128)})
)
def test_every_other_kernel_compiles_without_spills(target, width):
    rows = compiled(target, "default", (width, "others"))
    rows += compiled(target, "stated", (128, "step"), (128, "others"))
    assert {row["kernel"] for row in rows} == TRITON_KERNELS
    assert [row for row in rows if row["spill_bytes"]] == []


def test_the_loop_executes_few_instructions():
    costs = json.loads(python("-c", COSTS))
    assert costs["0"] < costs["2"] < 3.5 and costs["2"] < costs["4"] < 4 and costs["4"] < costs["8"] <= 4.5


@pytest.mark.parametrize("call", ["step", pytest.param("others", marks=pytest.mark.exhaustive)])
def test_qjl_and_table_lookups_compile(call):
    assert [row for row in compiled("sm_90", "paper-2.5", (64, call)) if row["spill_bytes"]] == []


@pytest.mark.parametrize("call", ["step", pytest.param("others", marks=pytest.mark.exhaustive)])
def test_polar_compiles_and_its_running_products_spill_little(call):
    rows = compiled("sm_90", "polar", (64, call))
    assert rows[0 if call == "step" else 1]["tensor_cores"] and max(row["spill_bytes"] for row in rows) < 128


@pytest.mark.parametrize("call", ["step", pytest.param("many", marks=pytest.mark.exhaustive), "others"])
def test_the_widest_head_fits_64_kb_of_shared_memory(call):
    assert max(row["shared_bytes"] for row in compiled("sm_89", "default", (512, call))) <= 64 * 1024


@pytest.mark.skipif(
    DEVICE != "cpu" or not shutil.which("gcc"), reason="needs gcc, and no real driver beside the null one"
)
@pytest.mark.parametrize("settings", [{}, {"max_cache_len": 2400, "is_masked": True, "is_tuned": True}], ids=str)
def test_what_2300_steps_of_32_layers_cost_the_host(settings):
    found = json.loads(
        python(Path(__file__).with_name("host_costs.py"), json.dumps(settings), TURBOQUANT_BACKEND="triton")
    )
    assert found["segments"] >= 2 and found["kernels after the first step"] <= 1
    assert found["plain step"] == {"launches": 3 * 32, "operations": 0, "syncs": 0}
    assert found["packing step"]["syncs"] == 1
    assert found["packing step"]["launches"] + found["packing step"]["operations"] <= (3 + 10) * 32
