"""Every causal LM of transformers, built tiny and fed through a packed cache beside the exact one.

    python tests/sweep.py > docs/model-sweep.md

It exits with an error if any model gives wrong logits.
"""

import inspect
import sys
import warnings
from dataclasses import fields

import torch
import transformers
from helpers import FINE, TINY, error, feed, packed_tokens, paths, random_tokens
from transformers import AutoModelForCausalLM, DynamicCache
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from turboquant_hf import TurboQuantCache
from turboquant_hf.eval.runs import markdown

SIZES = [430, *[1] * 12, 3]
# Each family names its sizes its own way. A config takes those of these that it has.
SMALL = {
    **TINY,
    **dict.fromkeys(
        ["hidden_size", "d_model", "n_embd", "emb_dim", "embedding_size", "word_embed_proj_dim", "lru_width"], 128
    ),
    **dict.fromkeys(["num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers"], 4),
    **dict.fromkeys(
        ["n_head", "n_heads", "num_heads", "attention_heads", "decoder_attention_heads", "encoder_attention_heads"], 4
    ),
    **dict.fromkeys(["ffn_dim", "d_ff", "dff", "n_inner", "decoder_ffn_dim", "encoder_ffn_dim", "ffn_hidden_size"], 64),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "expert_ffn_hidden_size"], 32),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 2),
    # Every expert is always chosen, so that routing cannot magnify a small error.
    **dict.fromkeys(["num_experts_per_tok", "moe_k", "moe_topk"], 2),
    **dict.fromkeys(["n_positions", "max_seq_len", "max_target_positions"], 1024),
    **dict.fromkeys(
        ["qk_rope_head_dim", "qk_nope_head_dim", "rotary_dim", "mamba_d_state", "hidden_size_per_layer_input"], 16
    ),
    **dict.fromkeys(
        ["kv_lora_rank", "q_lora_rank", "v_head_dim", "kv_channels", "global_head_dim", "mamba_chunk_size"], 32
    ),
    **{
        "n_group": 1,
        "topk_group": 1,
        "mamba_n_heads": 8,
        "mamba_d_head": 32,
        "mamba_d_ssm": 256,
        "num_kv_shared_layers": 0,
    },
    **{
        "vocab_size_per_layer_input": 128,
        "sliding_window": 300,
        "sliding_window_size": 300,
        "initializer_range": 0.06,
        "init_std": 0.06,
    },
    **{
        "is_decoder": True,
        "eos_token_id": 2,
        "attn_layer_period": 2,
        "attn_layer_offset": 1,
        "attn_layer_indices": [1, 3],
    },
}
# What some families need besides.
OWN = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 64},
    },
    "dots1": {"n_shared_experts": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 16},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
MOST_PARAMETERS = 250_000_000


def small_config(kind, **overrides):
    known = {field.name for field in fields(kind)} | set(inspect.signature(kind.__init__).parameters)
    settings = {key: value for key, value in {**SMALL, **overrides}.items() if key in known}
    if "kv_lora_rank" in known:
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = 4
    settings |= OWN.get(kind.model_type, {})
    return kind(**settings)


def build(name):
    """A tiny model and its exact logits, or None if none of a few generic configs gives one that runs."""
    for overrides in (
        {},
        {"num_key_value_heads": 4},
        {"attention_types": [[["global", "local"], 2]], "num_hidden_layers": 6},
    ):
        try:
            kind = CONFIG_MAPPING[name]
            parts = {
                key: small_config(type(getattr(kind(), key)), **overrides) for key in kind.sub_configs if "text" in key
            }
            config = kind(**parts) if parts else small_config(kind, **overrides)
            with torch.device("meta"):
                if AutoModelForCausalLM.from_config(config).num_parameters() > MOST_PARAMETERS:
                    continue
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(TOKENS.device).eval()
            plain = DynamicCache(config=model.config)
            return model, feed(model, TOKENS, plain, SIZES), plain
        except Exception:
            continue
    return None


TOKENS = random_tokens(2, sum(SIZES))


class NoisyCache(DynamicCache):
    def update(self, *args, **kwargs):
        return tuple(x * (1 + 0.01 * torch.randn_like(x)) for x in super().update(*args, **kwargs))


@torch.no_grad()
def outcome(name):
    if (built := build(name)) is None:
        return "not tested", "no generic tiny config runs with DynamicCache"
    model, exact, plain = built
    try:
        cache = TurboQuantCache(model.config, FINE)
        difference = error(feed(model, TOKENS, cache, SIZES), exact)
    except ValueError as refusal:
        return "refused", str(refusal)
    except Exception as crash:
        return "WRONG", repr(crash)
    # Some tiny models magnify any error, so a large one is judged against noise of 8-bit size.
    if not (
        difference < 0.03 or difference < error(feed(model, TOKENS, NoisyCache(config=model.config), SIZES), exact)
    ):
        return "WRONG", f"logits differ by {difference:.2f}"
    if not packed_tokens(cache):
        reason = "its tiny layers are not of a kind that packs" if plain.get_seq_length() else "it does not use a Cache"
        return "exact", reason
    kinds = paths(cache)
    return ("dequantized" if "dequantized" in kinds else "fused" if "fused" in kinds else "packed, in steps", "")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    groups = {}
    for name in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        groups.setdefault(result := outcome(name), []).append(name)
        print(name, *result, file=sys.stderr)
    rows = [
        {"path": path, "count": len(names), "models": ", ".join(names), "reason": reason}
        for (path, reason), names in sorted(groups.items())
    ]
    print(f"# Model sweep\n\nWritten by `python tests/sweep.py` with transformers {transformers.__version__}.", end=" ")
    print(f"[Models](models.md) explains the paths.\n\n{markdown(rows)}")
    sys.exit(any(path == "WRONG" for path, _ in groups))
