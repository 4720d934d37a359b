"""Benchmarks of whole models with random weights, through `generate()`."""

import multiprocessing
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial, wraps
from importlib.util import find_spec
from typing import Any
from unittest import mock

import psutil
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, StaticCache

from turboquant_hf import TurboQuantCache
from turboquant_hf.eval import inputs
from turboquant_hf.eval.bench_host import host_times
from turboquant_hf.eval.bench_ops import Case
from turboquant_hf.eval.runs import Row
from turboquant_hf.eval.timing import Entry
from turboquant_hf.hf.running import generate

_FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
SHAPES = {
    "SmolLM2-135M": (576, 1536, 30, 9, 3, 64, 49152),
    "Llama-3.1-8B": (4096, 14336, 32, 32, 8, 128, 128256),
    "cache-heavy": (64, 64, 32, 8, 8, 128, 256),  # Llama-3.1-8B's cache, with hardly any weights
}
_SEARCHES = {"beams": {"num_beams": 4}, "speculation": {"prompt_lookup_num_tokens": 4}}


def shape_for(device: torch.device) -> str:
    return "Llama-3.1-8B" if device.type == "cuda" else "SmolLM2-135M"


def random_model(shape: str, device: torch.device, dtype: str = "bfloat16") -> Any:
    return _made_once(shape, device, dtype)


@cache
def _made_once(shape: str, device: torch.device, dtype: str) -> Any:
    config = LlamaConfig(
        **dict(zip(_FIELDS, SHAPES[shape], strict=True)),
        max_position_embeddings=2**18,
        eos_token_id=None,
        tie_word_embeddings=True,
    )
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype)).eval()


def _generate(model: Any, tokens: torch.Tensor, past: Any, new: int, **settings: Any) -> None:
    generate(model, tokens, past, max_new_tokens=new, pad_token_id=0, **settings)


def _speculate(model: Any, tokens: torch.Tensor, past: Any, new: int, **settings: Any) -> None:
    """Speculation feeds the whole prompt first, whatever the cache holds. Here it feeds only the rest."""
    prepare = model.prepare_inputs_for_generation

    @wraps(prepare)
    def uncached(ids: torch.Tensor, **others: Any) -> Any:
        return prepare(ids, **others | {"next_sequence_length": ids.shape[1] - past.get_seq_length()})

    with mock.patch.object(model, "prepare_inputs_for_generation", uncached):
        _generate(model, tokens, past, new, **settings)


def _decode(
    device: torch.device, context: int, batch: int, new: int, recipes: list[str], variant: str = ""
) -> list[Entry]:
    """Caches start full of random vectors, which take as long to read as real ones."""
    model = random_model(shape_for(device), device)
    config, settings = model.config, dict[str, Any](_SEARCHES.get(variant, {}))
    tokens = torch.randint(config.vocab_size, (batch, context + 1), device=device)
    if variant == "speculation":
        tokens[:, 1::2] = tokens[:, :1]  # something for the lookup to find
    if variant == "padded":
        padding = torch.arange(batch, device=device)[:, None] * context // (2 * batch)
        settings["attention_mask"] = (torch.arange(context + 1, device=device) >= padding).long()
    rows, run = batch * settings.get("num_beams", 1), _speculate if variant == "speculation" else _generate
    past = torch.randn(rows, config.num_key_value_heads, context, config.head_dim, device=device, dtype=model.dtype)

    def entry(name: str, role: str, make: Callable[[], Any], **own: Any) -> Entry:
        def fill() -> Any:
            filled = make()
            for index in range(config.num_hidden_layers):
                filled.update(past, past, index)
            return filled

        return Entry(
            name,
            lambda: partial(run, model, tokens, fill(), new, **settings, **own),
            role,
            new,
            held=inputs.cache_bytes(fill()),
        )

    room = context + new + 8
    entries = [entry("DynamicCache", "baseline", inputs.contender("exact", config).make)]
    if variant != "speculation":  # which generate() does not allow with a StaticCache
        entries.append(entry("StaticCache", "baseline", partial(StaticCache, config, room), disable_compile=True))
    entries += [entry(name, "ours", partial(TurboQuantCache, config, name)) for name in recipes]
    if device.type == "cuda" and not variant:
        entries.append(entry("StaticCache, compiled", "baseline", partial(StaticCache, config, room)))
        entries.append(
            entry("default, compiled", "ours", partial(TurboQuantCache, config, "default", max_cache_len=room))
        )
    for name in ("fp8", "quanto-4", "hqq-4") if len(recipes) > 1 else ():
        with suppress(ValueError):  # not installed
            entries.append(entry(name, "peer", inputs.contender(name, config).make))
    return entries


def _prefill(device: torch.device, context: int, chunk: int | None, dtype: str) -> list[Entry]:
    model = random_model(shape_for(device), device, dtype)
    tokens = torch.randint(model.config.vocab_size, (1, context), device=device)

    def prepare(name: str) -> Callable[[], object]:
        past = inputs.contender(name, model.config).make()
        return partial(_generate, model, tokens, past, 1, prefill_chunk_size=chunk)

    return [Entry("DynamicCache", partial(prepare, "exact"), "baseline"), Entry("default", partial(prepare, "default"))]


def cases(suite: str, device: torch.device, quick: bool) -> Iterator[Case]:
    if suite == "prefill":
        # Emulated bf16 products would take so long as to hide the cache's cost.
        dtype = inputs.choose_dtype("fast", LlamaConfig(dtype=torch.bfloat16), device)
        for context, chunk in [(2048, None), (8192, None), (4096, 1024)][: 1 if quick else 3]:
            name = f"{context} tokens, {dtype}" + f", chunks of {chunk}" * bool(chunk)
            yield name, partial(_prefill, device, context, chunk, dtype)
        return
    # Short contexts run long enough to include their packing and refits.
    plain = [(16, 1, 512), (512, 1, 512), (3000, 1, 32), (7900, 1, 32), (32768, 1, 16), (3000, 10, 8)]
    plain += [(1000, 1, 128), (32768, 8, 32), (4096, 32, 32)] * (device.type == "cuda")
    if quick:
        plain = [(1000, 1, 128), (32768, 8, 32)] if device.type == "cuda" else [(512, 1, 128), (7900, 1, 16)]
    for context, batch, new in plain:
        yield f"{context} tokens, batch {batch}", partial(_decode, device, context, batch, new, ["default"])
    if not quick:
        yield (
            "4096 tokens, batch 1, every cache",
            partial(_decode, device, 4096, 1, 16, ["default", "quality", "compact", "paper"]),
        )
        for variant, batch in (("padded", 4), ("beams", 1), ("speculation", 1)):
            yield f"4096 tokens, {variant}", partial(_decode, device, 4096, batch, 16, ["default"], variant)


def _peaks(name: str, device: torch.device, context: int) -> Row:
    """Peak memory above the loaded model's: the process's on a CPU, and the allocator's on a GPU.

    A chunked prefill peaks in its last chunk. That one goes through the model, and those before it
    straight into the cache, which spares a CPU half an hour of attention.
    """
    model, process, done = random_model("cache-heavy", device), psutil.Process(), threading.Event()
    tokens = torch.randint(model.config.vocab_size, (1, context + 1), device=device)
    used = partial(torch.cuda.memory_allocated, device) if device.type == "cuda" else lambda: process.memory_info().rss
    peaks, start = [0], used()

    def watch() -> None:
        while not done.wait(0.002):
            peaks[-1] = max(peaks[-1], used() - start)

    threading.Thread(target=watch, daemon=True).start()
    past = inputs.contender(name, model.config).make()
    config = model.config
    vectors = torch.randn(1, config.num_key_value_heads, context - 256, config.head_dim, device="meta")
    for chunk in vectors.split(1024, 2):
        filler = torch.randn(chunk.shape, device=device, dtype=model.dtype)
        for index in range(config.num_hidden_layers):
            past.update(filler, filler, index)
    _generate(model, tokens[:, :-1], past, 1)
    peaks.append(0)
    _generate(model, tokens, past, 4)
    done.set()
    return {"contender": name, "prefill_peak_bytes": peaks[0], "peak_bytes": peaks[1]}


def _first_tokens(name: str, device: torch.device) -> Row:
    """From a loaded model to the fourth token after a prompt that is packed."""
    model = random_model(shape_for(device), device)
    tokens, start = torch.randint(model.config.vocab_size, (1, 1024), device=device), time.perf_counter()
    _generate(model, tokens, inputs.contender(name, model.config).make(), 4)
    return {"contender": name, "ms": 1e3 * (time.perf_counter() - start)}


def _fresh_processes() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)


def _in_fresh_processes(measure: Callable[[str], Row]) -> list[Row]:
    with _fresh_processes() as pool:
        return list(pool.map(measure, ("exact", "default")))


def _host(device: torch.device) -> list[Row]:
    if device.type != "cuda" and not (find_spec("triton") and shutil.which("gcc")):
        raise ValueError("with no GPU, the host suite needs gcc and the `triton` extra; choose others with --suite")
    with _fresh_processes() as pool:
        return pool.submit(host_times, device).result()


def fresh_process_case(suite: str, device: torch.device, quick: bool) -> tuple[str, Callable[[], list[Row]]]:
    if suite == "host":
        return "one layer's decode step", partial(_host, device)
    if suite == "startup":
        return "1024 tokens", partial(_in_fresh_processes, partial(_first_tokens, device=device))
    context = 8192 if quick else 32768
    return f"{context} tokens", partial(_in_fresh_processes, partial(_peaks, device=device, context=context))
