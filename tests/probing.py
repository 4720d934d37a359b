"""What a cache shows through its public interface, with no model to run.

tests/data/released holds the released code's answers to these very calls, so their inputs may never change.
"""

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention as sdpa


def decoder_layers(cache):
    """The cache that takes the decoder's own tokens, and its attention layers that hold any, by index."""
    cache = getattr(cache, "self_attention_cache", cache)
    return cache, {i: layer for i, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None}


def seeded(like, *shape, seed=0):
    # NumPy guarantees this stream across versions and machines.
    return torch.from_numpy(np.random.RandomState(seed).standard_normal(shape)).to(like)


def step(cache, index, keys, values):
    """Append tokens, and attend causally with two seeded query heads for each KV head."""
    batch, heads, tokens, width = keys.shape
    length, (size, offset) = int(cache.get_seq_length(index)), cache.get_mask_sizes(tokens, index)
    mask = torch.ones(tokens, size, dtype=torch.bool, device=keys.device).tril(length - offset)
    query = seeded(keys, batch, 2 * heads, tokens, width, seed=1)
    return sdpa(query, *cache.update(keys, values, index), mask, enable_gqa=True)


def contents(cache):
    """A number for each token held, each recurrent state, and then attention's output for three new tokens."""
    cache, layers = decoder_layers(cache)
    shown = {}
    for index, layer in enumerate(cache.layers):
        for kind in ("conv_states", "recurrent_states"):
            shown |= {f"{index}.{kind}.{i}": x for i, x in getattr(layer, kind, {}).items() if x is not None}
    for index, layer in layers.items():
        held = {"keys": layer.keys, "values": layer.values}
        shown[f"{index}.length"] = torch.tensor(int(layer.get_seq_length()))
        shown |= {f"{index}.{name}": x.float() @ seeded(x.float(), x.shape[3]) for name, x in held.items()}
        new = (seeded(x, *x.shape[:2], 3, x.shape[3], seed=2 + i) for i, x in enumerate(held.values()))
        shown[f"{index}.attention"] = step(cache, index, *new)
    return {name: x.cpu().contiguous().clone() for name, x in shown.items()}


def later_loss(cache, tokens=400):
    """Append blends of tokens that each layer holds. Returns the largest relative error that they come back with."""
    cache, layers = decoder_layers(cache)
    losses = [0.0]
    for index, layer in layers.items():
        copies = (x[:, :, torch.arange(-tokens, 0) % x.shape[2]] for x in (layer.keys, layer.values))
        # A plain copy of a packed token would come back nearly exact under its old basis, and under no other.
        given = [0.8 * x + 0.6 * x.roll(7, 2) for x in copies]
        step(cache, index, *given)
        for x, held in zip(given, (layer.keys, layer.values), strict=True):
            count = min(tokens, held.shape[2])
            losses.append(
                float((held[:, :, -count:] - x[:, :, -count:]).float().norm() / x[:, :, -count:].float().norm())
            )
    return float(np.max(losses))
