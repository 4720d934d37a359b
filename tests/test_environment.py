"""Imports, locked-down installs, threads, processes and more than one device."""

import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier
from unittest.mock import Mock

import pytest
import torch
from helpers import (
    DEVICE,
    against_exact,
    attend,
    error,
    feed,
    packed_tokens,
    python,
    random_tokens,
    tiny_config,
    tiny_model,
    two_ranks,
)
from transformers import AutoModelForCausalLM

import turboquant_hf
from turboquant_hf import TurboQuantCache
from turboquant_hf.kernels import backend
from turboquant_hf.kernels.backend import backend_for

linux = pytest.mark.skipif(sys.platform != "linux", reason="forks, or drops Linux's capabilities")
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
FORKS = """
import copy, multiprocessing, threading, time
from helpers import *
from numba.core.compiler_lock import global_compiler_lock
torch.set_grad_enabled(False)
torch.set_num_threads(1)
models = [tiny_model(attention=attention).cpu() for attention in ("sdpa", "eager")]
tokens, inherited = random_tokens(1, 602).cpu(), TurboQuantCache(models[0].config)
feed(models[0], tokens, inherited, [400, 1])

def decode(threads):
    torch.set_num_threads(threads)
    caches = [copy.deepcopy(inherited), TurboQuantCache(models[1].config, "compact")]
    logits = [feed(model, tokens, cache, [400, 1, 200, 1]) for model, cache in zip(models, caches)]
    assert all("numba" in str(cache.report()) for cache in caches)
    return torch.cat(logits).numpy()

def in_a_child(threads):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(decode, [threads]).get(timeout=300)

def compile_slowly():
    with global_compiler_lock:
        compiling.set()
        time.sleep(1)

compiling = threading.Event()
threading.Thread(target=compile_slowly).start()
compiling.wait()
children = {threads: in_a_child(threads) for threads in (1, 2)}
for threads, logits in children.items():
    assert (logits == decode(threads)).all()
# Now that the parent has run two threads, torch itself would hang in a child that asked for more than one.
assert (in_a_child(1) == children[1]).all()
multiprocessing.set_start_method("spawn")
"""
QUEUE = """
import copy, multiprocessing
from helpers import *

@torch.no_grad()
def go_on(cache):
    return feed(tiny_model(), random_tokens(1, 202, seed=1), cache, [1, 200, 1]).cpu().numpy()

def receive(caches, answers):
    answers.put(go_on(caches.get()))

if __name__ == "__main__":
    model, context = tiny_model(), multiprocessing.get_context("spawn")
    with torch.no_grad():
        feed(model, random_tokens(1, 401), cache := TurboQuantCache(model.config), [400, 1])
    expected, queues = go_on(copy.deepcopy(cache)), (context.Queue(), context.Queue())
    context.Process(target=receive, args=queues).start()
    queues[0].put(cache)
    theirs = queues[1].get(timeout=300)
    _litter = [torch.full((2**power,), torch.nan) for power in range(8, 18) for _ in range(20)]
    assert packed_tokens(cache) and (theirs == expected).all() and (go_on(cache) == expected).all()
"""
TEAM = """
import numpy, psutil, pytest, torch
from numba import njit
from turboquant_hf.kernels.cpu.loops import take
from turboquant_hf.kernels.cpu.threads import in_parallel, launch

@njit
def arrive(arrivals, size):
    arrivals[1] = numpy.ones(size).ctypes.data
    take(arrivals)

@njit(nogil=True)
def kernel(team, counter, arrivals, size):
    in_parallel(team, arrive, (arrivals, size))

torch.set_num_threads(3)
torch.ones(2**20).sum()
threads, arrivals = {thread.id for thread in psutil.Process().threads()}, numpy.zeros(2, numpy.int64)
launch(kernel, arrivals, 1)
assert arrivals[0] == 3 and {thread.id for thread in psutil.Process().threads()} == threads
with pytest.raises(MemoryError):
    launch(kernel, arrivals, 2**55)
"""
# Root may write anywhere, until it gives up its capabilities.
LOCKED_DOWN = """
import ctypes, os, pathlib, pytest
version_3 = 0x20080522
assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(version_3, 0), (ctypes.c_uint32 * 6)()) == 0
os.chdir(os.environ["HOME"])
for name in ("XDG_CACHE_HOME", "NUMBA_CACHE_DIR", "TRITON_HOME", "TRITON_CACHE_DIR"):
    os.environ.pop(name, None)
import turboquant_hf
for folder in (pathlib.Path.home(), pathlib.Path(turboquant_hf.__file__).parent / "kernels"):
    with pytest.raises(PermissionError):
        (folder / "written").touch()
"""
FIRST_STEPS = """
from helpers import *
with torch.no_grad():
    difference, cache = against_exact(tiny_model().cpu(), random_tokens(1, 401).cpu(), [400, 1])
assert 0 < difference < 0.03 and "fused (numba)" in str(cache.report())
"""
# A change to the machine goes between these two.
NULL_CUDA = """
import json, os, sys, warnings
import contextlib, torch
from turboquant_hf.eval.null_cuda import NullDriver
from turboquant_hf.kernels.backend import backend_for
driver = NullDriver()
torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
torch.cuda.device, torch.cuda.get_device_capability = contextlib.nullcontext, lambda device: (9, 0)
torch._C._cuda_getCurrentRawStream = lambda device: 0
"""
CHOICE = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always", RuntimeWarning)
    names = [backend_for(torch.device("cuda", 0)).NAME for _ in range(3)]
warned = [str(each.message) for each in caught if each.category is RuntimeWarning]
print(json.dumps([names, warned, driver.launches]))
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


@pytest.fixture
def read_only_home(tmp_path):
    """It holds a copy of the package, with nothing compiled."""
    package = Path(turboquant_hf.__file__).parent
    shutil.copytree(package, tmp_path / package.name, ignore=shutil.ignore_patterns("__pycache__"))
    folders = [tmp_path, *filter(Path.is_dir, tmp_path.rglob("*"))]
    for folder in folders:
        folder.chmod(0o555)
    yield str(tmp_path)
    for folder in folders:
        folder.chmod(0o755)


@pytest.fixture
def triton_and_gcc():
    pytest.importorskip("triton")
    if DEVICE != "cpu" or not shutil.which("gcc"):
        pytest.skip("needs gcc, and no real driver beside the null one")


@linux
def test_a_read_only_package_and_home(read_only_home):
    python("-c", LOCKED_DOWN + FIRST_STEPS, HOME=read_only_home)


@linux
def test_triton_starts_in_a_read_only_home(read_only_home, triton_and_gcc):
    assert json.loads(python("-c", LOCKED_DOWN + NULL_CUDA + CHOICE, HOME=read_only_home)) == [["triton"] * 3, [], 1]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("os.environ.pop('CC', None); os.environ['PATH'] = ''", "C compiler"),
        ("os.environ['CC'] = 'false'", "CalledProcessError"),
        ("sys.modules['triton'] = None", "ModuleNotFoundError"),
        ("import triton; triton.__version__ = '3.5.1'", "3.6 or later"),
    ],
    ids=["no compiler", "a failing compiler", "no Triton", "an old Triton"],
)
def test_a_triton_that_cannot_start_warns_once_and_gives_way(tmp_path, triton_and_gcc, change, cause):
    names, [warning], launches = json.loads(python("-c", NULL_CUDA + change + CHOICE, TRITON_CACHE_DIR=str(tmp_path)))
    assert names == ["torch"] * 3 and cause in warning and not launches


@pytest.mark.parametrize(
    "fault",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        torch.AcceleratorError("CUDA error: device-side assert triggered"),
    ],
)
def test_a_passing_fault_is_raised_and_does_not_cost_the_kernels(monkeypatch, request, fault):
    pytest.importorskip("triton")
    request.addfinalizer(backend._triton_starts.cache_clear)
    backend._triton_starts.cache_clear()
    monkeypatch.setattr("turboquant_hf.kernels.gpu.start.start", Mock(side_effect=[fault, None]))
    with pytest.raises(type(fault)):
        backend_for(torch.device("cuda", 0))
    assert backend_for(torch.device("cuda", 0)).NAME == "triton"


@pytest.mark.parametrize(("name", "path"), [("reference", "packed, in steps (torch)"), ("Triton", "fused (triton)")])
def test_the_environment_chooses_a_back_end(monkeypatch, name, path):
    monkeypatch.setenv("TURBOQUANT_BACKEND", name)
    difference, cache = against_exact(tiny_model(num_hidden_layers=1), random_tokens(1, 261), [260, 1])
    assert 0 < difference < 0.03 and cache.layer_reports()[0].path == path


def test_an_unknown_back_end_is_refused(monkeypatch):
    monkeypatch.setenv("TURBOQUANT_BACKEND", "cuda")
    with pytest.raises(ValueError, match="TURBOQUANT_BACKEND must be 'triton', 'cpu' or 'reference', not 'cuda'"):
        against_exact(tiny_model(), random_tokens(1, 8), [8])


def test_offloaded_slabs_move_under_a_call_that_is_still_attending():
    vectors, cache = torch.randn(1, 2, 701, 32, device=DEVICE), TurboQuantCache(tiny_config())
    attend(cache, vectors[:, :, :-1], vectors[:, :, :-1])
    pair, layer = cache.update(vectors[:, :, -1:], vectors[:, :, -1:], 0), cache.layers[0]
    before = layer.keys.clone()
    for slab in [layer.sequences.rows[0].tail.block.slab, *layer.sequences.rows[0].history.slabs]:
        slab.memory = slab.words.clone()  # as another device would
    layer.sequences.move(torch.device(DEVICE), is_offloading=True)
    assert torch.equal(pair[0] + 0, before)
    del pair
    _litter = [torch.full((2**power,), torch.nan) for power in range(8, 18) for _ in range(20)]
    assert torch.equal(layer.keys, before)


@linux
def test_forked_children_give_their_parents_logits():
    python("-c", FORKS)


@linux
def test_cpu_kernels_run_on_torchs_threads_and_report_their_failures():
    python("-c", TEAM)


def test_both_ends_of_a_queue_give_the_same_logits(tmp_path):
    (tmp_path / "run.py").write_text(QUEUE)
    python(tmp_path / "run.py")


def test_two_threads_with_a_cache_each():
    model, together = tiny_model(), Barrier(2, timeout=300)

    @torch.no_grad()
    def decode(seed, wait):
        cache, logits = TurboQuantCache(model.config), []
        for part in random_tokens(1, 460, seed).split([420, *[1] * 40], 1):
            wait()
            logits.append(feed(model, part, cache, [part.shape[1]]))
        assert packed_tokens(cache) > 256  # so a page was packed between steps
        return torch.cat(logits, 1)

    with ThreadPoolExecutor(2) as pool:
        alone = [pool.submit(decode, seed, lambda: None).result() for seed in range(2)]
        assert all(map(torch.equal, pool.map(decode, range(2), [together.wait] * 2), alone))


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
    assert all(tensor.is_cpu for layer in cache.layers for tensor in layer.sequences.tensors())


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
    assert two_ranks(TENSOR_PARALLEL, tmp_path).count("rank passed") == 2
