"""Imports, missing packages, threads and more than one device."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import DEVICE, against_exact, attend, error, feed, python, random_tokens, tiny_config, tiny_model
from transformers import AutoModelForCausalLM

from turboquant_hf import TurboQuantCache

IMPORTS = """
import sys, torch
before = torch.nn.functional.scaled_dot_product_attention
import turboquant_hf
assert not {"numba", "triton", "transformers"} & set(sys.modules)
from turboquant_hf import TurboQuantCache
assert "numba" not in sys.modules and not torch.cuda.is_initialized()
assert torch.nn.functional.scaled_dot_product_attention is before
"""
WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch
torch.set_num_threads(1)
from helpers import *
with torch.no_grad():
    difference, cache = against_exact(tiny_model(), random_tokens(1, 401), [400, 1])
assert 0 < difference < 0.03 and torch.get_num_threads() == 1
print(cache.report())
"""
TENSOR_PARALLEL = """
import sys, torch
from helpers import *
from transformers.distributed import DistributedConfig
split = DistributedConfig(tp_plan="auto")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=split)
with torch.no_grad():
    difference, cache = against_exact(model, random_tokens(1, 402).cpu(), [400, 1, 1])
assert 0 < difference < 0.03 and paths(cache) == {"fused"} and cache.layers[0].keys.shape[1] == 1
print("rank passed")
"""


def test_importing_loads_no_compiler_and_patches_nothing():
    python("-c", IMPORTS)


def test_without_triton():
    assert ("numba" if DEVICE == "cpu" else "torch") in python("-c", WITHOUT_TRITON)


def test_caches_in_several_threads():
    vectors = torch.randn(1, 2, 700, 32, device=DEVICE)

    def decode(_):
        cache = TurboQuantCache(tiny_config())
        return [attend(cache, part, part) for part in vectors.split([400, *[1] * 300], 2)][-1]

    with ThreadPoolExecutor(4) as pool:
        assert all(error(out, decode(None)) < 1e-5 for out in pool.map(decode, range(4)))


def test_a_layer_works_after_offload_and_prefetch():
    model, tokens = tiny_model(), random_tokens(1, 602)
    cache = TurboQuantCache(model.config)
    for layer in cache.layers:
        layer.offload()
    expected = feed(model, tokens, TurboQuantCache(model.config), [400, 1, 200, 1])
    assert torch.equal(feed(model, tokens, cache, [400, 1, 200, 1]), expected)
    assert all(tensor.is_cpu for layer in cache.layers for tensor in layer.store.tensors())


def test_device_map(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    places = {
        name: DEVICE for name in ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head", "model.layers.0")
    }
    model = AutoModelForCausalLM.from_pretrained(
        tmp_path, device_map={**places, "model.layers.1": "disk"}, offload_folder=tmp_path / "disk"
    )
    assert 0 < against_exact(model, random_tokens(1, 402), [400, 1, 1])[0] < 0.03


@pytest.mark.skipif(DEVICE != "cpu", reason="two CPU processes stand in for two devices")
def test_tensor_parallelism(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    (tmp_path / "run.py").write_text(TENSOR_PARALLEL)
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    assert python(*launcher, tmp_path / "run.py", tmp_path).count("rank passed") == 2
