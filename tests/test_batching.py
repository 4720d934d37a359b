"""Continuous batching on an enabled model."""

import gc
import random

import pytest
import torch
from helpers import DEVICE, FINE, random_tokens, tiny_model, two_ranks
from test_families import build, phi
from transformers import ContinuousBatchingConfig, GenerationConfig

from turboquant_hf import Recipe, enable
from turboquant_hf.hf.report import held_tensors
from turboquant_hf.hf.serving import check_release
from turboquant_hf.storage.pool import Slab

try:
    check_release()
except RuntimeError as refusal:
    pytest.skip(str(refusal), allow_module_level=True)

GREEDY = {"do_sample": False, "eos_token_id": -1}
TENSOR_PARALLEL = """
from test_batching import *
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig
import sys
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], distributed_config=DistributedConfig(tp_plan="auto"))
enable(model, FINE)
with model.continuous_batching_context_manager(**configs(num_blocks=None, max_memory_percent=0.01)) as manager:
    if manager.is_tp_driver:
        manager.add_requests([prompt(700), prompt(700), prompt(30, 1)], 5)
        outputs = [manager.get_result(timeout=200) for _ in range(3)]
        with torch.no_grad():
            check(tiny_model(), outputs, 5)
    else:
        manager.join(0)
print("rank passed")
"""


def prompt(length, seed=0):
    return random_tokens(1, 4000, seed)[0, :length].tolist()


def configs(generation=(), **batching):
    batching = {"num_blocks": 200, "max_batch_tokens": 1100, "return_logprobs": True, **batching}
    return {
        "generation_config": GenerationConfig(**GREEDY | dict(generation)),
        "continuous_batching_config": ContinuousBatchingConfig(**batching),
    }


def check(model, outputs, new_tokens, tolerance=0.1):
    """Each token has the probability that one pass over its own sequence gives it."""
    for output in outputs:
        assert output.error is None and len(output.generated_tokens) == new_tokens
        tokens = torch.tensor([output.prompt_ids + output.generated_tokens], device=DEVICE)
        logits = model(tokens[:, :-1], use_cache=False).logits[0, -new_tokens:]
        exact = logits.log_softmax(1).gather(1, tokens[0, -new_tokens:, None])[:, 0]
        assert (exact.cpu() - torch.tensor(output.logprobs)).abs().max() < tolerance


class Loop:
    """A manager whose passes are taken one at a time, in this thread."""

    def __init__(self, model, recipe=FINE, **settings):
        enable(model, recipe)
        self.manager, self.outputs = model.init_continuous_batching(**configs(**settings)), {}
        self.manager.warmup()
        self.processor = self.manager.batch_processor
        self.cache, self.computed = self.processor.cache, 0

    def add(self, name, tokens, new_tokens=4):
        self.manager.add_request(tokens, name, new_tokens)

    def step(self):
        if not self.processor.prepare_next_batch():
            assert not self.processor.has_pending_requests()
            return False
        self.computed += self.processor.inputs_and_outputs.num_q_tokens
        self.manager._generation_step()
        self.processor.update_batch()
        while not (queue := self.manager.output_router.output_queue).empty():
            assert self.outputs.setdefault((output := queue.get()).request_id, output) is output
        return True

    def finish(self):
        while self.step():
            pass
        assert not self.cache.requests and self.cache.compute_free_capacity() == 1
        return self.outputs

    def held_bytes(self):
        layers = [layer for request in self.cache.requests.values() for layer in request.layers]
        layers += [layer for prefix in self.cache.memory.remembered.values() for layer in prefix.layers.values()]
        return sum({x.data_ptr(): x.nbytes for x in held_tensors(layers)}.values())

    def pages(self, name):
        runs = (run for layer in self.cache.requests[name].layers for run in layer.rows[0].history.runs)
        return [block for run in runs for block in (*run.codes, *run.means) if block]


def live_slabs():
    gc.collect()
    return sum(type(x) is Slab for x in gc.get_objects())


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt_neox", "gemma2", "gpt_oss", "gemma3_text"])
def test_generate_batch(family):
    enable(model := build(family), FINE)
    prompts = [prompt(length, seed) for seed, length in enumerate([1, 17, 250, 513, 1025, 1300])]
    outputs = model.generate_batch(prompts, max_new_tokens=10, **configs())
    assert [output.prompt_ids for output in outputs.values()] == prompts
    check(model, outputs.values(), 10)


@pytest.mark.parametrize("scheduler", ["fifo", "prefill_first"])
def test_requests_join_and_leave_and_are_packed_as_they_decode(scheduler):
    loop, before = Loop(model := tiny_model(), scheduler_type=scheduler), live_slabs()
    for index, length in enumerate([200, 2000, 5]):
        loop.add(str(index), prompt(length, index), 150)
        for _ in range(35):
            loop.step()
    assert loop.pages("0") and loop.held_bytes() <= loop.cache.memory.used
    check(model, loop.finish().values(), 150)
    loop.processor.reset()
    assert live_slabs() == before and loop.cache.memory.used == 0


@pytest.mark.parametrize("backend", ["reference", "triton"])
def test_other_back_ends(monkeypatch, backend):
    monkeypatch.setenv("TURBOQUANT_BACKEND", backend)
    loop = Loop(model := tiny_model("mistral", num_hidden_layers=1, sliding_window=280))
    for length in (3, 400):
        loop.add(str(length), prompt(length, length), 3)
    check(model, loop.finish().values(), 3)


@pytest.mark.parametrize("is_together", [False, True])
def test_a_common_prefix_is_stored_once(is_together):
    loop = Loop(model := tiny_model(), max_batch_tokens=4000)
    loop.add("first", prompt(1100) + prompt(50, 1))
    if not is_together:
        loop.step()
    loop.add("second", prompt(1100) + prompt(70, 2))
    loop.step()
    first, second = (loop.cache.requests[name].layers[1].rows[0].history.runs for name in ("first", "second"))
    assert sum(run.pages for run in {*first} & {*second}) == 7  # the eighth was still in the window
    assert loop.computed == (1150 + 1170 if is_together else 1150 + 1 + 1170 - 1024)
    memory = loop.cache.memory
    assert memory.claimed <= 2 * memory.bytes_for(1170) - sum(layer.history(1024) for layer in memory.layers)
    check(model, loop.finish().values(), 4)


def test_stored_bytes_depend_on_no_other_request():
    def stored(others):
        loop = Loop(tiny_model(num_hidden_layers=1), "compact")
        for index, tokens in enumerate(others):
            loop.add(str(index), tokens, 20)
        loop.add("mine", prompt(2700), 20)
        while "mine" not in loop.cache.requests or loop.processor.scheduler.active_requests["mine"].generated_len() < 1:
            loop.step()
        return torch.cat([block.tensor.flatten().view(torch.uint8) for block in loop.pages("mine")])

    alone = stored([])
    assert torch.equal(alone, stored([prompt(1500) + prompt(700, 1), prompt(33, 2)]))
    assert torch.equal(alone, stored([prompt(600) + prompt(2100, 3), prompt(2700, 4)]))


def test_several_return_sequences():
    loop = Loop(model := tiny_model(), generation={"num_return_sequences": 3, "do_sample": True, "top_k": 0})
    for length in (1, 513, 700):
        loop.add(str(length), prompt(length, length), 6)
    check(model, outputs := loop.finish().values(), 6)
    assert len({tuple(output.generated_tokens) for output in outputs}) == 9


def test_preempted_requests_go_on_and_one_that_cannot_fit_fails_alone():
    loop = Loop(model := tiny_model(), num_blocks=5, safety_margin=0)
    for index in range(4):
        loop.add(str(index), prompt(100, index), 500)
    loop.add("long", [3] * (loop.cache.max_single_request_tokens + 1))
    outputs = loop.finish()
    assert "holds at most" in outputs.pop("long").error and loop.computed > 4 * 600
    check(model, outputs.values(), 500)


def test_a_thousand_short_requests_with_cancellations_in_a_full_pool():
    loop, choose = Loop(model := tiny_model(num_hidden_layers=1), num_blocks=10, safety_margin=0), random.Random(0)
    wanted, cancelled, slabs, was_full = {}, set(), [], False
    for index in range(1000):
        wanted[str(index)] = prompt(choose.choice([2, 20, 126, 126, 126]), index)
        loop.add(str(index), wanted[str(index)], 6)
        if index % 10 == 9:
            loop.manager.cancel_request(name := str(index - choose.randrange(30)))
            cancelled.add(name)
            for _ in range(3):
                loop.step()
            was_full |= bool(loop.processor.scheduler.waiting_requests)
            assert loop.held_bytes() <= loop.cache.memory.used <= loop.cache.memory.capacity
        if index % 250 == 249:
            loop.finish()
            slabs.append(live_slabs())
    assert was_full and len(set(slabs)) == 1 and not loop.cache.memory.claims
    assert wanted.keys() - cancelled <= loop.outputs.keys() < wanted.keys()
    assert all(output.prompt_ids == wanted[name] for name, output in loop.outputs.items())
    check(model, loop.outputs.values(), 6, 1e-3)


def test_prefixes_give_way_to_requests_and_stay_within_the_pool():
    loop, choose = Loop(model := tiny_model(), num_blocks=9), random.Random(0)
    for index in range(16):
        loop.add(str(index), prompt(1030, index % 3) + prompt(choose.randrange(600), index + 3))
    while loop.step():
        assert loop.held_bytes() <= loop.cache.memory.used <= loop.cache.memory.capacity
    assert loop.computed < sum(len(output.prompt_ids) for output in loop.outputs.values())
    check(model, loop.finish().values(), 4)


@pytest.mark.parametrize(("recipe", "times"), [("default", 3.3), ("extreme", 5.5)])
def test_how_many_more_long_requests_fit(recipe, times):
    model = tiny_model(dtype=torch.bfloat16, num_attention_heads=9, num_key_value_heads=3, head_dim=64, hidden_size=72)
    loop = Loop(model, recipe, num_blocks=3200)
    assert loop.cache.memory.capacity // loop.cache.memory.bytes_for(8000) >= times * (3200 * 256 // 8000)
    loop.add("one", (prompt(4000) + prompt(4000, 1))[:7990], 10)
    while loop.step():
        assert loop.held_bytes() <= loop.cache.memory.used


@pytest.mark.parametrize(
    ("family", "recipe", "cause"),
    [("qwen3_5_text", None, "other layers"), ("deepseek_v3", None, "other layers"), ("llama", Recipe("exact"), "both")],
)
def test_what_cannot_be_batched_is_refused_at_once(family, recipe, cause):
    enable(model := build(family), recipe)
    with pytest.raises(ValueError, match=cause):
        model.generate_batch([[3, 4]])


def test_an_empty_prompt_and_a_name_in_use_fail_alone():
    loop = Loop(model := tiny_model())
    loop.add("a", prompt(40))
    loop.step()
    loop.add("a", prompt(50, 1))
    loop.add("empty", [])
    loop.step()
    assert "under way" in loop.outputs.pop("a").error and "no tokens" in loop.outputs.pop("empty").error
    check(model, [loop.finish()["a"]], 4)


def test_autocast_and_a_changed_dtype_spoil_nothing():
    enable(model := tiny_model(), FINE)
    with torch.autocast(DEVICE, torch.bfloat16):
        outputs = model.generate_batch([prompt(40)], max_new_tokens=4, persistent_manager=True, **configs())
    check(model, outputs.values(), 4)
    [output] = model.bfloat16().generate_batch([prompt(40)], max_new_tokens=4).values()
    assert "has changed" in output.error


def test_small_batches_starve_no_prompt_and_count_their_prefixes():
    loop = Loop(tiny_model(num_hidden_layers=1), "default", max_batch_tokens=32)
    for index in range(150):
        loop.add(str(index), prompt(400 if index == 30 else 1, index), 25)
        loop.step()
        assert loop.held_bytes() <= loop.cache.memory.used
    assert "30" in loop.outputs


def test_no_request_reaches_where_rope_would_change_for_all():
    assert Loop(phi()).cache.max_single_request_tokens == 400


@pytest.mark.skipif(DEVICE != "cpu", reason="two CPU processes stand in for two devices")
def test_tensor_parallelism(tmp_path):
    assert two_ranks(TENSOR_PARALLEL, tmp_path).count("rank passed") == 2
