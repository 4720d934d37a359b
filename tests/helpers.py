import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.hf.report import storage_bytes
from turboquant_hf.hf.running import CACHE_KEYWORD
from turboquant_hf.policy.queries import Observation

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROSE, CODE = ((Path(__file__).parent / "data/texts" / name).read_text("utf-8") for name in ("prose.txt", "code.txt"))
VOCABULARY = 128
# So nearly lossless that a mistake of one position or one row stands far above it.
FINE = Recipe(key_bits=8, value_bits=8)
TRITON_KERNELS = {
    *("append", "attend_parts", "merge", "score_splits", "score_exact", "sum_parts"),
    *("dequantize_splits", "dequantize_exact", "encode", "score", "accumulate", "unpack"),
}
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 4096,
    # Large weights make attention sharp, so that the logits depend on what the cache holds.
    "initializer_range": 0.15,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}


def tiny_config(family="llama", **overrides):
    settings = {**TINY, **overrides}
    return AutoConfig.for_model(family, **{key: value for key, value in settings.items() if value != "omit"})


def one_layer(width, heads=2, group=1):
    sizes = {"num_attention_heads": heads * group, "num_key_value_heads": heads, "hidden_size": heads * group * width}
    return tiny_config(num_hidden_layers=1, head_dim=width, **sizes)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


def tiny_model(family="llama", attention=None, dtype=torch.float32, **overrides):
    torch.manual_seed(0)
    config = tiny_config(family, **overrides)
    return AutoModelForCausalLM.from_config(config, attn_implementation=attention, dtype=dtype).to(DEVICE).eval()


def random_tokens(batch, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY - 8, (batch, length), generator=generator).to(DEVICE)


def feed(model, tokens, cache, sizes, mask=None):
    """The logits after the first piece, with `tokens` fed in pieces of `sizes`."""
    logits, start = [], 0
    for size in sizes:
        extra = {}
        if mask is not None:
            positions = (mask.cumsum(1) - 1).clamp_min(0)[:, start : start + size]
            extra = {"attention_mask": mask[:, : start + size], "position_ids": positions}
        logits.append(model(tokens[:, start : start + size], **{CACHE_KEYWORD: cache}, **extra).logits.float())
        start += size
    return torch.cat(logits[1:] or logits, 1)


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def kl(exact, other):
    exact, other = exact.log_softmax(-1), other.log_softmax(-1)
    return float((exact.exp() * (exact - other)).sum(-1).mean())


def packed_tokens(cache):
    return max(row.packed for row in cache.layer_reports())


def paths(cache):
    return {row.path.split(" (")[0] for row in cache.layer_reports() if row.packed}


def against_exact(model, tokens, sizes, recipe=FINE, mask=None, **options):
    """The relative error of the logits, and the cache, which is checked to have packed tokens."""
    cache = TurboQuantCache(model.config, recipe, **options)
    ours, exact = (feed(model, tokens, each, sizes, mask) for each in (cache, DynamicCache(config=model.config)))
    assert packed_tokens(cache) > 0
    return error(ours, exact), cache


def attend(cache, keys, values, query=None, mask=None, layer=0):
    """One layer's call, as a model makes it."""
    query = keys if query is None else query
    causal = mask is None and cache.get_seq_length(layer) == 0
    pair = cache.update(keys, values, layer)
    return torch.nn.functional.scaled_dot_product_attention(query, *pair, mask, is_causal=causal, enable_gqa=True)


def marked(cases, usual):
    """As parameters, of which only the usual ones run without `-m exhaustive`."""
    return [pytest.param(*case, marks=[] if case in usual else pytest.mark.exhaustive) for case in sorted(cases)]


def python(*args, **environment):
    """The output of a fresh process, in which Triton compiles."""
    inherited = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    path = os.pathsep.join([os.path.dirname(__file__), *filter(None, [os.environ.get("PYTHONPATH")])])
    environment = {**inherited, "PYTHONPATH": path, **environment}
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def two_ranks(script, folder):
    """The output of a script that is given a folder with `tiny_model()` in it."""
    tiny_model().save_pretrained(folder)
    (folder / "run.py").write_text(script)
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return python("-m", "torch.distributed.run", *options, folder / "run.py", folder)


def rows(cache, layer=0):
    return cache.layers[layer].sequences.rows


def segments(row):
    """Those that were fitted."""
    return [segment for segment, _ in row.history.stretches if not segment.is_blank]


def held_bytes(*caches):
    """What the caches hold together, with what they share counted once."""
    seen = set()
    return sum(storage_bytes(layer, seen) for cache in caches for layer in cache.layers)


def fill(cache, keys, values=None, group=1, marks=None):
    """A prompt whose attention is left out, but whose queries are shown."""
    _stand_ins = cache.update(keys, keys if values is None else values, 0)
    cache.layers[0].sequences.learn(has_queries=True)
    queries = keys[:, :, None].expand(-1, -1, group, -1, -1)
    cache.layers[0].finish(Observation(keys.shape[2], queries, keys.shape[3] ** -0.5, marks))
