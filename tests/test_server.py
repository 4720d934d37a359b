"""`turboquant-hf serve`, with the real client on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from helpers import DEVICE, SMOLLM, tiny_model
from transformers import AutoTokenizer

from turboquant_hf import enable
from turboquant_hf.cli import main

openai = pytest.importorskip("openai")
# Lossy enough that this model's answers tell it from the plain cache. Its widths are stated, since among a random
# model's heads, the last bit of a batched product can decide an allotment.
RECIPE = "key_bits: 1\nvalue_bits: 1\npinned: 0\nwindow: 0"
# Each token of the answers to these wins by over 0.1, and rounding moves a logit by under 0.01.
QUESTIONS = [[{"role": "user", "content": " ".join(map(str, range(x, x + 110)))}] for x in (101, 104, 109, 114)]


@pytest.fixture(scope="module", params=["sequential", "batched"])
def served(request, tmp_path_factory):
    """A client, and the answers that the same model gives in this process: with the plain cache, and enabled."""
    folder, tokenizer = tmp_path_factory.mktemp("served"), AutoTokenizer.from_pretrained(SMOLLM)
    model = tiny_model(vocab_size=len(tokenizer), max_position_embeddings=2**15)
    for part in (model, tokenizer):
        part.save_pretrained(folder)
    (recipe := folder / "recipe.yaml").write_text(RECIPE)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--continuous-batching", "--cb-num-blocks", "4"] if request.param == "batched" else []
    command = [sys.executable, "-m", "turboquant_hf", "serve", folder, "--recipe", recipe, "--port", str(port)]
    server = subprocess.Popen([*command, "--device", DEVICE, *options], start_new_session=True)
    request.addfinalizer(lambda: os.killpg(server.pid, signal.SIGKILL))

    def answer(messages):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
        new = model.generate(ids.to(DEVICE), max_new_tokens=4, do_sample=False)[0, ids.shape[1] :]
        return tokenizer.decode(new, skip_special_tokens=True)

    plain = [*map(answer, QUESTIONS)]
    enable(model, recipe)
    packed = [*map(answer, QUESTIONS)]
    while not (listening := [x for x in psutil.Process(server.pid).net_connections() if x.status == "LISTEN"]):
        assert server.poll() is None
        time.sleep(0.2)
    assert {x.laddr.ip for x in listening} <= {"127.0.0.1", "::1"} and packed != plain
    client = openai.OpenAI(base_url=f"http://localhost:{port}/v1", api_key="none", max_retries=0, timeout=120)

    def ask(messages, **settings):
        settings = {"max_tokens": 4, "temperature": 0, **settings}
        return client.chat.completions.create(model=str(folder), messages=messages, **settings)

    # Past what the pool holds, or else past the model's context.
    return ask, packed, 30000 if options else 40000


def test_chat_streaming_concurrency_a_hangup_and_a_request_too_long(served):
    ask, packed, too_long = served
    assert ask(QUESTIONS[0]).choices[0].message.content == packed[0]
    assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(QUESTIONS[1], stream=True)) == packed[1]

    with ask(QUESTIONS[2], stream=True, max_tokens=30000) as endless:
        next(endless), next(endless)
    with pytest.raises(openai.BadRequestError):
        ask([{"role": "user", "content": "1" * too_long}])
    with ThreadPoolExecutor(4) as pool:
        assert [answer.choices[0].message.content for answer in pool.map(ask, QUESTIONS)] == packed


def test_options_are_transformers_own(capsys):
    with pytest.raises(SystemExit):
        main(["serve", "--help"])
    assert "--cb-num-blocks" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="unknown recipe"):
        main(["serve", "model", "--recipe", "tiny"])
