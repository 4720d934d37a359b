import os
from importlib.util import find_spec

import pytest
import torch

pytest.register_assert_rewrite("backends")

# Triton decides between compiling and interpreting when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def quicker_interpreter():
    """It patches the language anew at each call of a helper, which is most of its time. Once a launch is enough."""
    if "TRITON_INTERPRET" not in os.environ or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    launch, patch, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch(function)

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: patched.clear() or launch(*args, **kwargs)


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def stores_zeros(monkeypatch):
    """Sabotage: every packed token decodes to zero."""
    from turboquant_hf.storage import encoding, fitting

    write, fitted = encoding.write, fitting.Fitting.segments

    def without_means(*args):
        segments = fitted(*args)
        for mean in (frame.mean for segment in segments for frame in segment.frames if frame.mean):
            mean.tensor.zero_()
        return segments

    monkeypatch.setattr(encoding, "write", lambda blocks, tensors: write(blocks, [x * 0 for x in tensors]))
    monkeypatch.setattr(fitting.Fitting, "segments", without_means)


def pretrained(name):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to("cuda" if torch.cuda.is_available() else "cpu"), AutoTokenizer.from_pretrained(name)


@pytest.fixture(scope="session")
def smollm():
    from helpers import SMOLLM

    return pretrained(SMOLLM)


@pytest.fixture(scope="session")
def pythia():
    return pretrained("EleutherAI/pythia-410m")


@pytest.fixture(params=["reference", "cpu", "gpu"])
def backend(request):
    from backends import Backend

    return Backend(request.param)


@pytest.fixture
def float_loops(monkeypatch):
    """For comparisons that are finer than products of bytes. test_cpu_loops.py checks those."""
    monkeypatch.setenv("TURBOQUANT_CPU_LOOPS", "floats")
