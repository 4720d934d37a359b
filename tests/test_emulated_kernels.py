"""The Triton kernels as they are compiled, which the interpreter never sees. Triton 3.6 has got their layouts wrong."""

import json
import sys
from itertools import product
from unittest import mock

import pytest
import torch
from backends import Backend
from helpers import DEVICE, marked, python

from turboquant_hf import Recipe
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.upkeep import filled

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(DEVICE != "cpu", reason="a GPU runs them itself")
# Hopper's warp-group products, which are not emulated, come with four warps or more.
CASES = {
    *product(["sm_80", "sm_90"], ["default"], [64, 96, 128, 256], ["step", "masked"], [4]),
    *product(["sm_90"], ["default"], [128], ["step", "masked"], [8]),
    *product(["sm_80"], ["default"], [128], ["many", "others"], [4]),
    *product(["sm_80"], ["paper", "polar"], [64], ["step"], [4]),
    ("sm_90", "extreme", 128, "masked", 4),
    ("sm_75", "default", 64, "masked", 4),
    ("sm_90", "default", 512, "step", 4),
}
USUAL = {
    ("sm_90", "default", 128, "masked", 4),
    ("sm_90", "extreme", 128, "masked", 4),
    ("sm_80", "default", 64, "step", 4),
}


def check(recipe, width, call, group):
    """Attention is in bf16, so that it shares its compilations with test_gpu_budget.py."""
    backend, queries = Backend("gpu"), 17 if call == "many" else 1
    if call == "others":
        return backend.check_reading(backend.layer(recipe, width, batch=1))
    if call == "long":  # Flat attention's output is small beside the sums of codes that it is a difference of.
        with mock.patch.object(Sequences, "_split_pages", return_value=64):
            layer = filled(Settings(Recipe.load(recipe)), *backend.randn(2, 1, 1, 8192, width).bfloat16())
            return backend.check_attention(layer, backend.randn(1, group, 1, width).bfloat16(), None, 0.01, 3e-3)
    length = 1024 if recipe == "extreme" else min(4 * width + 150, 1024)  # long enough to refine some tokens
    layer = backend.layer(recipe, width, length, torch.bfloat16, batch=1, skip=1e-3)
    mask = None if call == "step" else torch.rand(1, 1, queries, layer.length) > 0.3
    backend.check_attention(layer, backend.randn(1, 2 * group, queries, width).bfloat16(), mask, 0.05, tolerance=3e-3)


@pytest.mark.parametrize(("target", "recipe", "width", "call", "group"), marked(CASES, USUAL))
def test_compiled_kernels_agree_with_float64(target, recipe, width, call, group):
    python(__file__, json.dumps((target, recipe, width, call, group)))


def test_tensor_cores_rounding_does_not_add_up_over_a_long_split():
    python(__file__, json.dumps(("sm_80", "default", 64, "long", 4)))


def test_the_emulator_notices_missing_barriers():
    with pytest.raises(AssertionError, match=r"error\(actual, expected\) < tolerance"):
        python(__file__, json.dumps(("sm_80", "default", 64, "step", 4)), "without barriers")


if __name__ == "__main__":
    import emulator

    from turboquant_hf.kernels.gpu import offline

    target, *case = json.loads(sys.argv[1])
    if sys.argv[2:]:
        parse = emulator.Program
        emulator.Program = lambda ptx: parse(ptx.replace("bar.sync", "bar.warp.sync"))
    torch.manual_seed(0)
    with torch.no_grad(), offline.targeting(target, emulator.launch):
        check(*case)
