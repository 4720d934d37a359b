"""Every generating model of transformers, built tiny and run with a packed cache beside an exact one.

    python tests/sweep.py > docs/model-sweep.md
    python tests/sweep.py speech blip t5    # only these kinds or models

It exits with an error if any model gives wrong logits, or runs on another cache than the one passed.
"""

import copy
import inspect
import sys
import traceback
import warnings
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from helpers import DEVICE, FINE, TINY, error, packed_tokens, paths, random_tokens
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from turboquant_hf import TurboQuantCache
from turboquant_hf.eval.runs import markdown
from turboquant_hf.hf.running import CACHE_KEYWORD

KINDS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "decoder-with-states": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "encoder-decoder": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "image-to-text": modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    "speech": {
        **modeling_auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        "musicgen": "MusicgenForConditionalGeneration",
    },
}
SIZES = [430, *[1] * 12, 3]
TOKENS = random_tokens(2, sum(SIZES))
SOURCE = 340  # an encoder's tokens, which are more than a sliding window's
IMAGE_TOKEN = 127
STATES = {"encoder_hidden_states", "encoder_outputs"}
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
        "original_max_position_embeddings": 256,
        "decoder_start_token_id": 1,
    },
    **dict.fromkeys(
        ["encoder_hidden_size", "cross_attention_hidden_size", "out_hidden_size", "projection_dim", "embed_dim"], 128
    ),
    **dict.fromkeys(["num_encoder_layers", "num_decoder_layers", "layers", "speech_encoder_layers"], 4),
    **dict.fromkeys(["num_encoder_attention_heads", "num_decoder_attention_heads"], 4),
    **dict.fromkeys(["encoder_num_attention_heads", "decoder_num_attention_heads"], 4),
    **dict.fromkeys(["image_token_id", "image_token_index"], IMAGE_TOKEN),
    **dict.fromkeys(["src_vocab_size", "tgt_vocab_size", "decoder_vocab_size"], 128),
    **{
        "image_size": 32,
        "patch_size": 8,
        "depth": 2,
        "d_kv": 32,
        "dim_head": 32,
        "num_query_tokens": 4,
        "max_source_positions": 170,
    },
    **{"max_text_positions": 1024, "max_decoder_position_embeddings": 1024},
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
    "mllama_text_model": {"cross_attention_layers": [1, 3]},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 256, "num_global_layers": 1},
    "mamba2": {"num_heads": 8, "n_groups": 1},
    "musicgen_decoder": {"num_codebooks": 1},
    "wav2vec2": {"conv_dim": [8] * 7, "num_conv_pos_embeddings": 8},
    "encodec": {"num_filters": 2, "codebook_size": 128},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}
# The parts of models that can be made of any.
PARTS = {
    "encoder-decoder": {"encoder": "bert", "decoder": "bert"},
    "musicgen": {"text_encoder": "t5", "audio_encoder": "encodec", "decoder": "musicgen_decoder"},
    "speech-encoder-decoder": {"encoder": "wav2vec2", "decoder": "bart"},
    "vision-encoder-decoder": {"encoder": "vit", "decoder": "trocr"},
}
VARIANTS = ({}, {"num_key_value_heads": 4}, {"attention_types": [[["global", "local"], 2]], "num_hidden_layers": 6})
WORST_FIRST = ("WRONG", "refused", "dequantized", "packed, in steps", "fused", "exact")
NO_CACHE = "it does not use a Cache"
MOST_PARAMETERS = 250_000_000


def small_config(name, parts=None, **overrides):
    """`name` is a model type or a config class. `parts` names the model types of sub-configs."""
    kind = CONFIG_MAPPING[name] if isinstance(name, str) else name
    known = {field.name for field in fields(kind)} | set(inspect.signature(kind.__init__).parameters)
    settings = {key: value for key, value in {**SMALL, **overrides}.items() if key in known}
    if "kv_lora_rank" in known:
        settings.pop("head_dim", None)
        settings["num_key_value_heads"] = 4
    if kind.is_encoder_decoder or overrides.get("is_decoder") is False:
        settings.pop("is_decoder", None)
    parts = parts or PARTS.get(kind.model_type, {})
    if kind.sub_configs and kind.model_type not in PARTS:
        usual = kind()
        parts = {key: type(part) for key in kind.sub_configs if (part := getattr(usual, key, None))} | parts
    for key, part in parts.items():
        role = {} if key in ("text_config", "decoder", "decoder_config") else {"is_decoder": False}
        if key == "decoder" and kind.model_type.endswith("encoder-decoder"):
            role = {"add_cross_attention": True}
        settings[key] = small_config(part, **{**overrides, **role})
        if kind.model_type in PARTS:
            settings[key] = settings[key].to_dict() | role
    config = kind(**settings | OWN.get(kind.model_type, {}))
    config.decoder_start_token_id = getattr(config, "decoder_start_token_id", None) or 1
    return config


def small_model(kind, name, parts=None, **overrides):
    names = KINDS[kind][name]
    model_class = getattr(transformers, names if isinstance(names, str) else names[0])
    config = small_config(name, parts, add_cross_attention=kind == "decoder-with-states", **overrides)
    if not isinstance(config, model_class.config_class):
        config = config.get_text_config(decoder=True)
    with torch.device("meta"):
        if model_class(copy.deepcopy(config)).num_parameters() > MOST_PARAMETERS:
            raise ValueError("the model is not tiny")
    torch.manual_seed(0)
    return model_class(config).to(DEVICE, torch.float32).eval()


def sources(kind, model):
    """Inputs that the model may take besides its decoder's tokens, fullest first."""
    noise = partial(torch.randn, device=DEVICE)
    text = {"input_ids": random_tokens(2, SOURCE, seed=1)} if model.config.is_encoder_decoder else {}
    named = inspect.signature(model.forward).parameters.keys() | {model.main_input_name}
    if kind == "decoder-with-states":
        states = noise(2, SOURCE, 128)
        return [{"encoder_outputs": (states,)} if "encoder_outputs" in named else {"encoder_hidden_states": states}]
    if kind == "causal":
        return [{}]
    tiles = {
        "pixel_values": noise(2, 1, 4, 3, 32, 32),
        "aspect_ratio_ids": TOKENS.new_ones(2, 1),
        "aspect_ratio_mask": TOKENS.new_ones(2, 1, 4),
    }
    image = {"pixel_values": noise(2, 3, 32, 32)}
    images = [tiles, image | {"qformer_input_ids": TOKENS[:, :4]}, image, {"flattened_patches": noise(2, SOURCE, 770)}]
    sounds = [{"input_values": noise(2, 8000)}]
    sounds += [{"input_features": noise(2, *shape)} for shape in ((80, SOURCE), (SOURCE, 80), (SOURCE, 128), (64, 160))]
    offered = [each for each in {"image-to-text": images, "speech": sounds}.get(kind, []) if each.keys() <= named]
    return [*offered, *(each | text for each in offered if text), text]


def by_forward(model, source, cache):
    """The logits after the prompt, and the cache that the model hands back."""
    logits, is_seq2seq = [], model.config.is_encoder_decoder
    parameters = inspect.signature(model.forward).parameters
    every_step = {name for name, each in parameters.items() if each.default is each.empty} | STATES
    for piece in TOKENS.split(SIZES, 1):
        tokens = {"decoder_input_ids" if is_seq2seq else "input_ids": piece}
        output = model(**source, **tokens, **{CACHE_KEYWORD: cache}, use_cache=True)
        logits.append(output.logits)
        if not is_seq2seq:
            source = {key: value for key, value in source.items() if key in every_step}
    return torch.cat(logits[1:], -2), output.get(CACHE_KEYWORD)


def force_tokens(ids, scores):
    return torch.full_like(scores, -torch.inf).index_fill(1, TOKENS[0, ids.shape[1] % 100], 0)


def by_generate(model, source, cache):
    """The same through `generate()`, which is made to choose the same tokens whatever the logits."""
    prompt = TOKENS[:, : SIZES[0]].clone()
    is_seq2seq = model.config.is_encoder_decoder
    generate = partial(transformers.GenerationMixin.generate, model) if "whisper" in model.config.model_type else None
    output = (generate or model.generate)(
        **source,
        **{"decoder_input_ids" if is_seq2seq else "input_ids": prompt},
        **({} if cache is None else {CACHE_KEYWORD: cache}),
        logits_processor=transformers.LogitsProcessorList([force_tokens]),
        forced_eos_token_id=None,
        max_new_tokens=5,
        do_sample=False,
        use_cache=True,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits[1:], 1), output.get(CACHE_KEYWORD)


def plain_cache(kind, model, decoder=DynamicCache):
    """What a careful user of transformers would pass."""
    if kind == "decoder-with-states":
        return EncoderDecoderCache(decoder(), DynamicCache())
    cache = decoder(config=model.config)
    return EncoderDecoderCache(cache, DynamicCache()) if model.config.is_encoder_decoder else cache


class Reference(NamedTuple):
    drive: Any
    source: dict
    logits: torch.Tensor
    length: int  # 0 if the model does not use a Cache


def references(kind, model):
    """For `forward` and for `generate`, the exact run on the first source that the model accepts."""
    for drive in (by_forward, by_generate):
        for source in sources(kind, model):
            with suppress(Exception):
                # `generate()` makes its own cache, but never one with a half for states that it does not know of.
                given = plain_cache(kind, model) if drive is by_forward or kind == "decoder-with-states" else None
                logits, returned = drive(model, source, given)
                cache = returned if isinstance(returned, Cache) else given
                length = max((layer_length(layer) for layer in decoder_half(cache).layers), default=0) if cache else 0
                if logits.isfinite().all() and logits.any():
                    yield Reference(drive, source, logits, length)
                    break


def decoder_half(cache):
    return getattr(cache, "self_attention_cache", cache)


def layer_length(layer):
    return int(layer.get_seq_length()) if isinstance(layer, transformers.CacheLayerMixin) else 0


class NoisyCache(DynamicCache):
    def update(self, *args, **kwargs):
        return tuple(x * (1 + 0.01 * torch.randn_like(x)) for x in super().update(*args, **kwargs))


def judge(kind, model, reference):
    """The path that a packed cache takes in the reference's run, and the reason for an unusual one."""
    drive, source, exact, length = reference
    try:
        logits, returned = drive(model, source, cache := TurboQuantCache(model.config, FINE))
    except Exception as fault:
        if isinstance(fault, ValueError) and "turboquant_hf" in traceback.extract_tb(fault.__traceback__)[-1].filename:
            return "refused", str(fault)
        with suppress(type(fault)):
            drive(model, source, plain_cache(kind, model))
            return "WRONG", repr(fault)
        return "refused", "the model takes no DynamicCache either"
    if not (difference := error(logits, exact)) < 0.03:
        # Some tiny models magnify any error, so a large one is judged against noise of 8-bit size.
        noisy, clean = (drive(model, source, plain_cache(kind, model, each))[0] for each in (NoisyCache, DynamicCache))
        if not difference < error(noisy, clean):
            return "WRONG", f"logits differ by {difference:.2f} in {drive.__name__}"
    if not length:
        return "exact", NO_CACHE
    if returned is not None and decoder_half(returned).layers is not cache.layers:
        return "WRONG", f"it ran on a {type(returned).__name__} in {drive.__name__}"
    if (held := max(map(layer_length, cache.layers))) != length:
        return "WRONG", f"it holds {held} tokens for {length} in {drive.__name__}"
    if not packed_tokens(cache):
        if any(row.exact == length for row in cache.layer_reports()):
            return "WRONG", f"nothing was packed in {drive.__name__}"
        return "exact", "its tiny layers are not of a kind that packs"
    taken = paths(cache)
    path = "dequantized" if "dequantized" in taken else "fused" if "fused" in taken else "packed, in steps"
    return path, "run on text alone" if kind in ("image-to-text", "speech") and source.keys() <= {"input_ids"} else ""


@torch.no_grad()
def outcome(kind, name, parts=None):
    for overrides in VARIANTS:
        try:
            model = small_model(kind, name, parts, **overrides)
        except Exception:
            continue
        if verdicts := [judge(kind, model, reference) for reference in references(kind, model)]:
            return min(verdicts, key=lambda verdict: (WORST_FIRST.index(verdict[0]), verdict[1]))
    return "not tested", "no generic tiny config runs with transformers' own cache"


def takes_states(name):
    model_class = getattr(transformers, KINDS["causal"][name])
    return bool(STATES & inspect.signature(model_class.forward).parameters.keys())


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    chosen, is_wrong = set(sys.argv[1:]), False
    print(f"# Model sweep\n\nWritten by `python tests/sweep.py` with transformers {transformers.__version__}.", end=" ")
    print("[Models](models.md) explains the paths.")
    for kind, names in KINDS.items():
        groups = {}
        for name in (name for name in names if not chosen or chosen & {kind, name}):
            if kind != "decoder-with-states" or takes_states(name):
                groups.setdefault(result := outcome(kind, name), []).append(name)
                print(kind, name, *result, file=sys.stderr)
        rows = [
            {"path": path, "count": len(names), "models": ", ".join(names), "reason": reason}
            for (path, reason), names in sorted(groups.items())
        ]
        if rows:
            print(f"\n## {kind}\n\n{markdown(rows)}")
        is_wrong |= any(path == "WRONG" for path, _ in groups)
    sys.exit(is_wrong)
