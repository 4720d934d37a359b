"""What can be known of the Triton kernels' cost without a GPU."""

import json

import pytest
import torch
from helpers import DEVICE, attend, python, tiny_config
from torch.utils._python_dispatch import TorchDispatchMode

from turboquant_hf import TurboQuantCache, attention, store

pytest.importorskip("triton")
REPORT = """
import json, sys
from turboquant_hf.eval.kernel_report import kernel_reports
target, recipe, cases = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
print(json.dumps([row._asdict() for case in cases for row in kernel_reports(target, recipe, *case)]))
"""


def compiled(target, recipe, *cases):
    return json.loads(python("-c", REPORT, target, recipe, json.dumps(cases)))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_kernel_compiles_without_spills(target):
    rows = compiled(target, "default", (128, False), (128, True), (64, False), (64, True))
    assert {row["kernel"] for row in rows} == {
        "append",
        "attend_splits",
        "attend_finish",
        "encode",
        "score",
        "accumulate",
        "unpack",
    }
    assert [row for row in rows if row["spill_bytes"]] == []
    loop = next(row for row in rows if row["kernel"] == "attend_splits")
    assert loop["tensor_cores"] and loop["widest_load"] == 16
    assert target != "sm_90" or 1 < loop["instructions_per_element"] <= 4.5


def test_qjl_and_table_lookups_compile():
    assert [row for row in compiled("sm_90", "paper-2.5", (64, False)) if row["spill_bytes"]] == []


def test_the_widest_head_fits_64_kb_of_shared_memory():
    assert max(row["shared_bytes"] for row in compiled("sm_89", "default", (512, False))) <= 64 * 1024


class Operations(TorchDispatchMode):
    """Every torch operation that would launch a kernel or read a value back."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if not func.is_view and "empty" not in func.__name__:
            self.seen.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("masked", [False, True])
def test_a_decode_step_is_three_launches_and_no_sync(monkeypatch, masked):
    from turboquant_hf.kernels import gpu

    cache, vectors = TurboQuantCache(tiny_config()), torch.randn(2, 2, 600, 32, device=DEVICE)
    attend(cache, vectors, vectors, vectors.repeat(1, 2, 1, 1))
    operations = Operations()
    monkeypatch.setattr(store, "backend_for", lambda device: gpu)
    monkeypatch.setattr(attention, "backend_of", lambda layout, device: gpu)
    monkeypatch.setattr(gpu, "launch", lambda kernel, *args, **kwargs: operations.seen.append(kernel.fn.__name__))
    token, query = vectors[:, :, :1].clone(), torch.randn(2, 4, 1, 32, device=DEVICE)
    for step in range(40):
        mask = torch.ones(2, 1, 1, 601 + step, dtype=torch.bool, device=DEVICE) if masked else None
        operations.seen.clear()
        with operations:
            attend(cache, token, token, query, mask)
        # The first step after packing also uploads the page table.
        assert step == 0 or operations.seen == ["append", "attend_splits", "attend_finish"]
