"""What can be known of the Triton kernels' cost without a GPU."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import DEVICE, TRITON_KERNELS, python

pytest.importorskip("triton")
REPORT = """
import json, sys
from turboquant_hf.eval.kernel_report import kernel_reports
from turboquant_hf import Recipe
target, recipe, cases = sys.argv[1], Recipe(3, 3) if sys.argv[2] == "stated" else sys.argv[2], json.loads(sys.argv[3])
print(json.dumps([row._asdict() for case in cases for row in kernel_reports(target, recipe, *case)]))
"""


def compiled(target, recipe, *cases):
    return json.loads(python("-c", REPORT, target, recipe, json.dumps(cases)))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_kernel_compiles_without_spills(target):
    rows = compiled(target, "default", (128, False), (128, True), (64, False), (64, True))
    rows += compiled(target, "stated", (128, False))
    assert {row["kernel"] for row in rows} == TRITON_KERNELS
    assert [row for row in rows if row["spill_bytes"]] == []
    loop = next(row for row in rows if row["kernel"] == "attend_splits")
    assert loop["tensor_cores"] and loop["widest_load"] == 16
    assert target != "sm_90" or 1 < loop["instructions_per_element"] <= 4.5


def test_qjl_and_table_lookups_compile():
    assert [row for row in compiled("sm_90", "paper-2.5", (64, False)) if row["spill_bytes"]] == []


def test_the_widest_head_fits_64_kb_of_shared_memory():
    assert max(row["shared_bytes"] for row in compiled("sm_89", "default", (512, False))) <= 64 * 1024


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
