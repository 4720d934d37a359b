"""What a model's cache will hold, from its config alone."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from transformers import AutoModel, DynamicCache

from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.hf.model import ModelFacts
from turboquant_hf.hf.report import held_tensors
from turboquant_hf.hf.running import CACHE_KEYWORD
from turboquant_hf.kernels.tables import ENDLESS
from turboquant_hf.policy.schedule import STEP_TOKENS
from turboquant_hf.storage.bounds import Bounds, basis_bytes, has_own_basis

_PROBES = (2 * STEP_TOKENS, 4 * STEP_TOKENS)


class LayerShape(NamedTuple):
    forms: tuple[tuple[int, int, torch.dtype], ...]  # the heads, width and dtype of keys and of values, if it has any
    token_bytes: int  # of everything, unpacked
    state_bytes: int  # of what does not grow, such as a recurrent state
    sliding_window: int

    def dense(self, tokens: int) -> int:
        return self.state_bytes + self.token_bytes * min(tokens, self.sliding_window)


def layer_shapes(model: ModelFacts, dtype: torch.dtype) -> list[LayerShape]:
    """Families name these sizes in too many ways. So the decoder runs, on tensors that have shapes and no data."""
    if model.whole_config.is_encoder_decoder or model.cross_layers:
        raise ValueError(
            "the size of a cache with cross-attention depends on the encoder's input, and is not estimated"
        )
    config, caches = type(model.decoder).from_dict(model.decoder.to_dict()), list[Any]()
    try:
        with torch.device("meta"), torch.no_grad():
            decoder = AutoModel.from_config(config, attn_implementation="eager", dtype=dtype).eval()
            decoder.warn_if_padding_and_no_attention_mask = lambda *_: None  # which reads the ids
            for module in decoder.modules():
                if type(module).__name__.endswith("Experts"):  # whose routing depends on data
                    module.forward = lambda states, *_, **__: states
            for tokens in _PROBES:
                caches.append(cache := DynamicCache(config=config))
                ids = torch.zeros(1, tokens, dtype=torch.long)
                decoder(input_ids=ids, use_cache=True, **{CACHE_KEYWORD: cache})
    except (RuntimeError, ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot find a {config.model_type} model's cache from its config: {error}") from error

    def shape(short: Any, long: Any) -> LayerShape:
        window, sizes = getattr(long, "sliding_window", None) or ENDLESS, []
        for layer in (short, long):
            others = {name: x for name, x in vars(layer).items() if name not in ("keys", "values")}
            sizes.append(sum(x.nbytes for x in held_tensors(others) if x.dim()))
        growth = -((sizes[0] - sizes[1]) // (_PROBES[1] - _PROBES[0]))
        pair = [x for x in (getattr(long, name, None) for name in ("keys", "values")) if x is not None and x.dim() == 4]
        forms = tuple((x.shape[1], x.shape[3], x.dtype) for x in pair)
        own = sum(heads * width * kind.itemsize for heads, width, kind in forms)
        return LayerShape(forms, own + growth, max(sizes[0] - growth * _PROBES[0], 0), window)

    return [shape(*pair) for pair in zip(caches[0].layers, caches[1].layers, strict=True)]


class Estimate:
    """For one row of a cache that has these layers."""

    def __init__(self, layers: list[Any], shapes: list[LayerShape]) -> None:
        self.packed, self.others = list[Bounds](), Counter[LayerShape]()
        for layer, shape in zip(layers, shapes, strict=True):
            if isinstance(layer, PackedLayer) and shape.forms:
                settings = layer.new_settings()
                settings.is_latent = layer.model.is_latent(*shape.forms[0][:2])
                settings.is_blind = settings.is_latent or not layer.model.shows_queries
                self.packed.append(Bounds(settings, settings.geometry(shape.forms)))
                shape = shape._replace(token_bytes=0)
            self.others[shape] += 1
        layouts = {layout for bounds in self.packed for layout in bounds.geometry.layouts}
        self.shared = sum(basis_bytes(layout)[0] for layout in layouts if not has_own_basis(layout))

    def nbytes(self, tokens: int, new_tokens: int = 0) -> int:
        total = tokens + new_tokens
        packed = (x.while_decoding(tokens, total) if new_tokens else x.after_prompt(tokens) for x in self.packed)
        shared = self.shared * any(total >= bounds.first_fit for bounds in self.packed)
        return shared + sum(packed) + sum(count * shape.dense(total) for shape, count in self.others.items())
