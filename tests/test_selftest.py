"""The self-test passes right kernels on any device, and fails wrong ones."""

from types import SimpleNamespace

import pytest
import torch
from helpers import DEVICE, TRITON_KERNELS, python

from turboquant_hf import selftest
from turboquant_hf.cli import main
from turboquant_hf.kernels import reference

WITHOUT_FLOAT64 = """
import no_float64, pytest, torch
from turboquant_hf.cli import main
with no_float64.install():
    with pytest.raises(TypeError):
        torch.ones(1, device=no_float64.NAME).double()
    main(["selftest", "--device", no_float64.NAME])
"""
DTYPES = {"float32", "float16", "bfloat16"}


@pytest.fixture
def one_preset(monkeypatch):
    cases = [(preset, 32, dtype) for preset, _, dtype in selftest.CASES if preset == "default"]
    monkeypatch.setattr(selftest, "CASES", cases)


def failures(**kernels):
    """Where the reference fails, once these functions have replaced its own."""
    rows = selftest.check_kernels(torch.device(DEVICE), SimpleNamespace(**{**vars(reference), **kernels}))
    return {(row["kernel"], row["dtype"]) for row in rows if not row["passed"]}


def off_by(factor, kernel):
    return lambda *args: kernel(*args) * factor


def swaps_the_sides(tables, keys, values, starts):
    reference.append(tables, values, keys, starts)


def forgets_the_means(layout, vectors, means, encoder):
    return reference.encode(layout, vectors, torch.zeros_like(means), encoder)


def dequantizes_too_much(*args):
    reference.dequantize(*args)
    args[-1].mul_(1.05)


@pytest.mark.parametrize(
    ("name", "wrong", "row"),
    [
        ("append", swaps_the_sides, "append"),
        ("encode", forgets_the_means, "encode"),
        ("attend", off_by(1.02, reference.attend), "attend"),
        ("attend", off_by(torch.nan, reference.attend), "attend"),
        ("logits", off_by(1.02, reference.logits), "logits"),
        ("weighted_sum", off_by(1.02, reference.weighted_sum), "weighted sum"),
        ("dequantize", dequantizes_too_much, "dequantize"),
        ("score", off_by(1.02, reference.score), "plain vectors"),
        ("accumulate", off_by(1.02, reference.accumulate), "plain vectors"),
        ("unpack", off_by(1.02, reference.unpack), "plain vectors"),
    ],
)
def test_a_wrong_kernel_fails_its_own_rows(one_preset, name, wrong, row):
    assert failures(**{name: wrong}) == {(row, dtype) for dtype in DTYPES}


@pytest.mark.parametrize("dtype", sorted(DTYPES))
def test_a_kernel_that_is_wrong_in_one_dtype(one_preset, dtype):
    def attend(*args):
        out = reference.attend(*args)
        return out * 1.02 if out.dtype == getattr(torch, dtype) else out

    assert failures(attend=attend) == {("attend", dtype)}


def test_the_command_fails_with_a_wrong_kernel(one_preset, monkeypatch):
    monkeypatch.setattr("turboquant_hf.kernels.cpu.append", lambda *args: None)
    with pytest.raises(SystemExit, match="FAILED"):
        main(["selftest", "--device", "cpu"])


def test_every_triton_kernel_is_launched_and_passes(monkeypatch):
    pytest.importorskip("triton")
    from turboquant_hf.kernels import gpu

    launch, launched = gpu.Launcher.__call__, set()

    def record(launcher, *args):
        launched.add(launcher.kernel.fn.__name__)
        launch(launcher, *args)

    monkeypatch.setattr(gpu.Launcher, "__call__", record)
    # The interpreter is slow.
    monkeypatch.setattr(selftest, "CASES", [("default", 32, torch.bfloat16)])
    monkeypatch.setattr(selftest, "_TOKENS", 260)
    assert [row for row in selftest.check_kernels(torch.device(DEVICE), gpu) if not row["passed"]] == []
    assert launched == TRITON_KERNELS


@pytest.mark.skipif(DEVICE != "cpu", reason="torch allows one kind of accelerator in a process")
def test_a_device_without_float64():
    assert "agree with the reference" in python("-c", WITHOUT_FLOAT64)
