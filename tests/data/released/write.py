"""Wrote the files beside it. It is to be run against commit 2954435, the release, and no other:

    git worktree add ../released 2954435
    PYTHONPATH=../released:../released/tests:tests python tests/data/released/write.py

`<case>.safetensors` is a saved cache. `<case>.expected` is a safetensors file of what `probing` saw in the
cache that was saved, with the config in its metadata. They stand for users' files, so none is ever overwritten.
"""

import json
from pathlib import Path

import torch
from helpers import TINY, feed, random_tokens
from probing import contents, later_loss, seeded, step
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.recipe import presets

LLAMA = {**TINY, "model_type": "llama", "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
WIDE = {**LLAMA, "head_dim": 64}  # four chunks, so that a preset's uneven bits show
TWO_HEADS = {**LLAMA, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24}
SLIDING = {**LLAMA, "model_type": "mistral", "sliding_window": 300}
LINEAR = {
    **LLAMA,
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    **{f"linear_{side}_head_dim": 16 for side in ("key", "value")},
    **{f"linear_num_{side}_heads": 2 for side in ("key", "value")},
}
HYBRID = {**LLAMA, "model_type": "falcon_h1", "mamba_d_ssm": 32, "mamba_n_heads": 4, "mamba_d_state": 8}
SHARED = {
    **LLAMA,
    "model_type": "gemma4_text",
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 300,
    "global_head_dim": 64,
    "vocab_size_per_layer_input": 128,
    "hidden_size_per_layer_input": 8,
}
LATENT = {
    **{name: value for name, value in LLAMA.items() if name != "head_dim"},
    "model_type": "deepseek_v3",
    "num_key_value_heads": 2,
    "kv_lora_rank": 64,
    "q_lora_rank": 32,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 16,
    "v_head_dim": 16,
}
T5 = {"model_type": "t5", "vocab_size": 128, "d_model": 32, "d_kv": 32, "d_ff": 32, "num_layers": 1, "num_heads": 1}


def fed(*sizes, padding=None):
    """Fill by forward passes. `padding` is each row's count of left pads."""

    def fill(model, cache):
        mask = None if padding is None else (torch.arange(sum(sizes)) >= torch.tensor(padding)[:, None]).long()
        feed(model, random_tokens(len(padding or [0]), sum(sizes)), cache, sizes, mask)

    return fill


def beams(model, cache):
    model.generate(random_tokens(1, 430), past_key_values=cache, num_beams=3, max_new_tokens=20)


def rows_repeated(model, cache):
    fed(400, 1, padding=[0, 30, 60])(model, cache)
    cache.reorder_cache(torch.tensor([2, 0, 0]))


def cropped(model, cache):
    fed(600, 1)(model, cache)
    cache.crop(-301)


def cropped_and_continued(model, cache):
    cropped(model, cache)
    fed(5, 1)(model, cache)


def first_layer_by_hand(model, cache):
    step(cache, 0, *seeded(torch.zeros(0), 2, 1, 1, 400, 32))


def decoded(model, cache):
    model(random_tokens(1, 30), decoder_input_ids=random_tokens(1, 400), past_key_values=cache)


def write(case, settings, fill, recipe="default", max_cache_len=None, **options):
    path = Path(__file__).parent / f"{case}.safetensors"
    if path.exists():
        return
    torch.manual_seed(0)
    config = AutoConfig.for_model(**settings)
    kind = AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
    model = kind.from_config(config, **options).eval()
    cache = TurboQuantCache(model.config, recipe, max_cache_len=max_cache_len)
    fill(model, cache)
    cache.save(path)
    expected = contents(cache)
    facts = {"config": settings, "max_cache_len": max_cache_len, "later_loss": later_loss(cache)}
    save_file(expected, path.with_suffix(".expected"), {name: json.dumps(fact) for name, fact in facts.items()})


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for preset in presets():
        write(f"preset-{preset}", WIDE, fed(400, 1), preset)
    write("exact-keys", LLAMA, fed(400, 1), Recipe(key_bits="exact", seed=7))
    write("exact-values", SLIDING, fed(400, 400, 1), Recipe(value_bits="exact", key_signs="qjl"))
    write("padded", TWO_HEADS, fed(450, 1, padding=[0, 447]))
    write("segments", LLAMA, fed(260, 400, 600, 1, padding=[0, 200]))
    write("beams", LLAMA, beams)
    write("rows-repeated", LLAMA, rows_repeated)
    write("cropped", LLAMA, cropped)
    write("cropped-and-continued", LLAMA, cropped_and_continued)
    write("sliding", SLIDING, fed(260, *[100] * 10, 1))  # its first segment is partly evicted
    write("sliding-refitted", SLIDING, fed(260, *[100] * 13, 1))  # and here wholly
    write("sliding-unpacked", {**SLIDING, "sliding_window": 40}, fed(100, 1))
    write("sliding-preallocated", SLIDING, fed(400, 400, 1), max_cache_len=2048)
    write("shared-layers", SHARED, fed(500, 1))
    write("linear-layer", LINEAR, fed(320, 1))
    write("hybrid-layer", HYBRID, fed(320, 1))
    write("latent", LATENT, fed(320, 1))
    write("encoder-decoder", T5, decoded)
    write("preallocated", LLAMA, fed(400, 1), max_cache_len=1000)
    write("short", LLAMA, fed(20, 1))
    write("empty", LLAMA, lambda model, cache: None)
    write("one-layer-filled", {**LLAMA, "num_hidden_layers": 2}, first_layer_by_hand)
    with torch.compiler.set_stance("force_eager"):
        write("hidden-queries", LLAMA, fed(400, 1), attn_implementation="flex_attention")
    for dtype in ("bfloat16", "float16", "float64"):
        write(dtype, LLAMA, fed(320, 1), dtype=getattr(torch, dtype))
