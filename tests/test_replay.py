"""A preallocated cache's step, replayed as a CUDA graph would replay it."""

import copy
import gc
from types import SimpleNamespace

import pytest
import torch
from helpers import DEVICE, FINE, error, feed, one_layer, packed_tokens, paths, randn, random_tokens, rows, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.hf import replay
from turboquant_hf.hf.running import CACHE_KEYWORD
from turboquant_hf.kernels import cpu

ROOM = 1400


class Recording(TorchDispatchMode):
    """A stand-in for `torch.cuda.graph`: every operation and Triton launch, with the very tensors that it was given."""

    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        is_launch = not func.is_view and func.overloadpacket.__name__ not in ("_unsafe_view", "new_empty")
        if is_launch and torch.Tag.cudagraph_unsafe not in func.tags:
            assert func.overloadpacket.__name__ not in ("_local_scalar_dense", "nonzero", "_unique2"), "a sync"
            self.launches.append((func, args, kwargs or {}, result))
        return result

    def launch(self, launch, *args):
        self.launches.append((launch, args, {}, None))

    def replay(self):
        for func, args, kwargs, results in self.launches:
            again = func(*args, **kwargs)
            for result, new in zip(tree_leaves(results), tree_leaves(again), strict=True):
                if isinstance(result, torch.Tensor) and result is not new:
                    result.copy_(new)


def captured(step, cache, monkeypatch):
    """Returns a function that replays `step`, and its output. As on a GPU, capturing changes no state."""
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step()
        return graph.replay, out
    recording, lengths = Recording(), [layer.sequences.fixed.lengths for layer in cache.layers]
    before = [each.clone() for each in lengths]
    with monkeypatch.context() as machine:
        machine.setattr(replay, "is_capturing", lambda layer: True)
        machine.setattr("transformers.masking_utils.is_tracing", lambda *_: True)
        if cache.layers[0].sequences.backend.NAME == "triton":
            from turboquant_hf.kernels.gpu import Launcher

            launch = Launcher.__call__
            machine.setattr(Launcher, "__call__", lambda *args: recording.launch(launch, *args))
        with recording:
            out = step()
    for each, old in zip(lengths, before, strict=True):
        each.copy_(old)
    return recording.replay, out


class Decoder:
    """A hand-written loop over inputs that stay where they are."""

    def __init__(self, model, tokens, padding, count, recipe="default"):
        self.model, self.all_tokens, self.count, self.length = model, tokens, count, 16
        self.mask = (torch.arange(ROOM, device=DEVICE) >= torch.tensor(padding, device=DEVICE)[:, None]).long()
        self.cache = TurboQuantCache(model.config, recipe, max_cache_len=ROOM)
        feed(model, tokens, self.cache, [16], self.mask)
        self.tokens, self.positions = tokens[:, :count].clone(), tokens[:, :count].clone()

    def advance(self):
        new = slice(self.length, self.length + self.count)
        self.tokens.copy_(self.all_tokens[:, new])
        self.positions.copy_((self.mask.cumsum(1) - 1).clamp_min(0)[:, new])
        self.length += self.count

    def step(self, model=None):
        inputs = {"attention_mask": self.mask, "position_ids": self.positions, CACHE_KEYWORD: self.cache}
        return (self.model if model is None else model)(self.tokens, **inputs).logits


def check_replays(monkeypatch, model, padding, count, compiled=None, is_replayed=lambda length: True):
    """Steps that are not replayed are taken by the CPU's kernels, on the same tables."""
    tokens = random_tokens(len(padding), ROOM)
    eager, replayed = (Decoder(model, tokens, padding, count) for _ in range(2))
    for decoder in (eager, replayed):  # warm up
        decoder.advance()
        decoder.step(compiled if decoder is replayed else None)
    replayed.cache.upkeep()
    run, out = captured(lambda: replayed.step(compiled), replayed.cache, monkeypatch)
    while eager.length < 1250:
        eager.advance()
        replayed.advance()
        if not is_replayed(eager.length):
            with monkeypatch.context() as machine:
                for decoder in (eager, replayed):
                    machine.setattr(decoder.cache.layers[0].sequences, "backend", cpu)
                    decoder.step()
            continue
        replayed.cache.upkeep()
        replayed.cache.upkeep()
        run()
        assert error(out, eager.step()) < 1e-5, eager.length
    assert replayed.cache.get_seq_length() == eager.length and rows(replayed.cache)[0].tally.fitted_on > 1000


def test_tritons_launches_replay_through_the_first_fit_and_a_refit(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TURBOQUANT_BACKEND", "triton")
    model = tiny_model(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, head_dim=16)
    # The interpreter is slow, so it takes only the steps around a window's growth, the first fit and a refit.
    events = range(1300) if DEVICE == "cuda" else (18, 145, 257, 1209)
    check_replays(monkeypatch, model, [0, 9], 1, is_replayed=lambda length: any(abs(length - x) <= 2 for x in events))


@pytest.mark.parametrize(("attention", "window"), [("sdpa", None), ("eager", 400)])
def test_the_references_operations_replay(monkeypatch, attention, window):
    monkeypatch.setenv("TURBOQUANT_BACKEND", "reference")
    check_replays(monkeypatch, tiny_model("mistral", attention, sliding_window=window, num_hidden_layers=1), [0, 9], 13)


@pytest.mark.parametrize("backend", ["", "reference"])
def test_a_compiled_steps_operators_replay(monkeypatch, backend):
    torch._dynamo.reset()
    monkeypatch.setenv("TURBOQUANT_BACKEND", backend)
    model, calls = tiny_model(num_hidden_layers=1 if backend else 2), []

    def keeping_its_inputs(graph, _):
        return lambda *inputs: calls.append((graph, inputs)) or graph(*inputs)

    compiled = torch.compile(model, backend=keeping_its_inputs, fullgraph=True)

    def step(*args, **inputs):
        """Once it is compiled, only the graph runs: Dynamo steps aside under a dispatch mode."""
        if not calls:
            return compiled(*args, **inputs)
        return SimpleNamespace(logits=calls[0][0](*calls[0][1])[0])

    check_replays(monkeypatch, model, [0, 9], 13 if backend else 1, step)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_compiled_step_has_one_operator_that_cannot_be_replayed(attention):
    torch._dynamo.reset()
    model, graphs = tiny_model(attention=attention, num_hidden_layers=3), []
    compiled = torch.compile(
        model, backend=lambda graph, inputs: graphs.append((graph, inputs)) or graph, fullgraph=True
    )
    for _ in range(2):
        decoder = Decoder(model, random_tokens(1, ROOM), [0], 1)
        decoder.advance()
        decoder.step(compiled)
    [(graph, inputs)] = graphs
    ours = [node.target for node in graph.graph.nodes if "turboquant_hf" in str(node.target)]
    assert [torch.Tag.cudagraph_unsafe in each.tags for each in ours] == [True] + [False] * (len(ours) - 1)
    assert len(ours) == 1 + 3 * (2 if attention == "sdpa" else 3)
    static = [x for x in inputs if getattr(x, "_dynamo_static_input_type", None) and not x.is_floating_point()]
    assert len(static) == 3 * 3  # each layer's table, lengths and reserve


def test_replays_with_no_upkeep_stay_right_and_then_fail_loudly(monkeypatch):
    monkeypatch.setenv("TURBOQUANT_BACKEND", "" if DEVICE == "cuda" else "reference")
    model, tokens = tiny_model(num_hidden_layers=1), random_tokens(1, ROOM)
    decoder, exact = Decoder(model, tokens, [0], 16, FINE), model(tokens[:, :400]).logits
    decoder.advance()
    decoder.step()
    run, out = captured(decoder.step, decoder.cache, monkeypatch)
    while not out.isnan().all():
        decoder.advance()
        run()
        assert out.isnan().all() or error(out, exact[:, decoder.length - 16 : decoder.length]) < 1e-4
    with pytest.raises(RuntimeError, match=r"cache\.upkeep\(\) before each replay"):
        decoder.cache.get_seq_length()

    # The graph outlives a reset.
    decoder.cache.reset()
    feed(model, tokens, decoder.cache, [300], decoder.mask)
    decoder.length = 300
    decoder.advance()
    decoder.cache.upkeep()
    run()
    assert packed_tokens(decoder.cache) and 0 < error(out, exact[:, 300:316]) < 0.03


@pytest.mark.parametrize(("room", "tokens"), [(None, 1), (ROOM, 17)])
def test_what_cannot_be_replayed_is_not_captured(monkeypatch, room, tokens):
    model = tiny_model()
    feed(model, random_tokens(1, 20), cache := TurboQuantCache(model.config, max_cache_len=room), [20])
    monkeypatch.setattr(replay, "is_capturing", lambda layer: True)
    with pytest.raises(ValueError, match="a CUDA graph can capture only a step"):
        feed(model, random_tokens(1, tokens), cache, [tokens])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_loop_that_compiles_its_prompts_too(attention):
    torch._dynamo.reset()
    model, tokens, sizes = tiny_model(attention=attention), random_tokens(2, 603), [300, 1, 300, 1, 1]
    caches = [TurboQuantCache(model.config, max_cache_len=ROOM) for _ in range(2)]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)
    assert error(feed(compiled, tokens, caches[0], sizes), feed(model, tokens, caches[1], sizes)) < 1e-4
    assert caches[0].get_seq_length() == 603 and packed_tokens(caches[0]) and paths(caches[0]) == paths(caches[1])
    assert torch.equal(*(feed(model, tokens, each, [1]) for each in (copy.deepcopy(caches[0]), caches[0])))


@pytest.mark.parametrize("compiled", [[0], [1], [0, 2]], ids=str)
def test_a_model_that_is_compiled_in_parts(compiled):
    torch._dynamo.reset()
    model, tokens, sizes = tiny_model(num_hidden_layers=3), random_tokens(1, 450), [300, *[1] * 150]
    caches = [TurboQuantCache(model.config, FINE, max_cache_len=ROOM) for _ in range(2)]
    expected = feed(model, tokens, caches[0], sizes)
    feed(model, tokens, caches[1], sizes[:1])
    for index in compiled:
        model.model.layers[index].compile(backend="eager", dynamic=False)
    assert error(feed(model, tokens[:, 300:], caches[1], sizes[1:]), expected[:, 1:]) < 1e-4
    assert [layer.get_seq_length() for layer in caches[1].layers] == [450] * 3


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_a_first_step_allocates_nothing_that_outlives_it(monkeypatch, backend):
    """Inductor refuses a CUDA graph that does."""
    monkeypatch.setenv("TURBOQUANT_BACKEND", backend)
    model = tiny_model(num_hidden_layers=1, head_dim=24)  # a layout whose constants no other test has made
    decoder = Decoder(model, random_tokens(1, ROOM), [0], 1, Recipe(key_bits=6, value_bits=5 + (backend == "triton")))

    def live():
        gc.collect()
        return {x.untyped_storage().data_ptr() for x in gc.get_objects() if type(x) is torch.Tensor}

    decoder.advance()
    decoder.cache.upkeep()
    before = live()
    decoder.step()
    assert live() <= before


def test_a_graph_gives_nan_once_the_batch_has_changed(monkeypatch):
    monkeypatch.setenv("TURBOQUANT_BACKEND", "" if DEVICE == "cuda" else "reference")
    decoder = Decoder(tiny_model(num_hidden_layers=1), random_tokens(2, ROOM), [0, 0], 1)
    decoder.advance()
    decoder.step()
    run, out = captured(decoder.step, decoder.cache, monkeypatch)
    decoder.cache.batch_select_indices(torch.tensor([0]))
    run()
    assert out.isnan().all()


def test_a_stale_stand_in_of_a_preallocated_cache_is_refused():
    cache, vectors = TurboQuantCache(one_layer(32), max_cache_len=ROOM), randn(2, 2, 300, 32)
    cache.update(vectors, vectors, 0)
    keys, _ = cache.update(vectors[:, :, :1], vectors[:, :, :1], 0)
    cache.reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(RuntimeError, match="valid until that layer next changes"):
        keys + 0
