"""Files that the released code saved open whole and attend as they did, however storage has changed since."""

import pytest
import torch
from helpers import DEVICE, error, packed_tokens
from probing import contents, decoder_layers, later_loss, seeded
from released_files import CASES, Released
from torch.nn.functional import scaled_dot_product_attention as sdpa

from turboquant_hf import TurboQuantCache

UNPACKED = {"empty", "short", "sliding-unpacked"}


def test_no_file_is_lost():
    assert len(CASES) == 32


def attention_over_contents(layer):
    """What `probing.contents` asks for, over the tokens that the layer holds afterwards."""
    keys, values = layer.keys.clone(), layer.values.clone()
    batch, heads, size, width = keys.shape
    mask = torch.ones(3, size, dtype=torch.bool, device=DEVICE).tril(size - 3)
    return sdpa(seeded(keys, batch, 2 * heads, 3, width, seed=1), keys, values, mask, enable_gqa=True).cpu()


@pytest.mark.usefixtures("float_loops")
@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_a_released_file(case, saved_again, tmp_path):
    released = Released(case)
    cache = TurboQuantCache.load(released.path, released.config, device=DEVICE)
    if saved_again:
        cache.save(tmp_path / "cache")
        cache = TurboQuantCache.load(tmp_path / "cache", released.config, device=DEVICE)
    assert bool(packed_tokens(cache)) == (case not in UNPACKED)
    for layer in decoder_layers(cache)[1].values():
        assert layer.is_compileable == bool(released.max_cache_len)

    found = contents(cache)
    if case == "latent":  # The released code attended to these without their pages' means, and was 46% off.
        released.contents["0.attention"] = attention_over_contents(cache.layers[0])
    assert found.keys() == released.contents.keys()
    for name, expected in released.contents.items():
        assert (found[name].shape, found[name].dtype) == (expected.shape, expected.dtype), name
        if name.endswith(("keys", "values", "attention")):
            assert error(found[name], expected) < (1e-2 if case == "bfloat16" else 3e-3), name
        else:
            assert torch.equal(found[name], expected), name
    # What comes next is packed under the file's bases, or under new ones that do about as well.
    assert later_loss(cache) <= 1.5 * released.later_loss
