import os

import pytest
import torch

# Triton decides between compiling and interpreting when it is imported.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def stores_zeros(monkeypatch):
    """Sabotage: every packed token decodes to zero."""
    from turboquant_hf import paging

    encode = paging.encode

    def sabotaged(*args):
        pages = encode(*args)
        for tensor in (*pages.slabs, pages.means):
            tensor.zero_()
        return pages

    monkeypatch.setattr(paging, "encode", sabotaged)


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
