"""`estimate` against what caches really hold, and `plan`."""

import pytest
import torch
from helpers import attend, feed, fill, one_layer, randn, random_tokens, tiny_config
from test_families import FAMILIES, build

from turboquant_hf import TurboQuantCache, __version__
from turboquant_hf.cli import main
from turboquant_hf.recipe import presets


@pytest.mark.parametrize("recipe", ["default", "extreme", "paper"])
@pytest.mark.parametrize("tokens", [300, 1000, 1100, 2048, 2000, 5000, 8100, 16384])
def test_an_upper_bound_that_is_under_an_eighth_too_high(recipe, tokens):
    config, keys = one_layer(128), randn(1, 2, tokens, 128, dtype=torch.bfloat16)
    for chunk in (tokens, 512, 384, 256):
        cache = TurboQuantCache(config, recipe)
        for part in keys.split(chunk, 2):
            fill(cache, part)
        assert cache.nbytes <= TurboQuantCache.estimate(config, tokens, recipe=recipe) < 1.12 * cache.nbytes


@pytest.mark.parametrize("recipe", ["default", "extreme"])
def test_new_tokens_bound_every_step(recipe):
    cache, most = TurboQuantCache(config := one_layer(64), recipe), 0
    for length in range(8, 1400, 8):
        attend(cache, *randn(2, 3, 2, 8, 64, dtype=torch.bfloat16))
        most = max(most, cache.nbytes)
        if length in (96, 248, 400, 1000, 1392):
            assert most <= TurboQuantCache.estimate(config, 8, 3, recipe, new_tokens=length - 8) < 1.5 * most


@pytest.mark.parametrize("family", FAMILIES)
def test_sliding_hybrid_and_latent_layers(family):
    model = build(family)
    feed(model, random_tokens(1, 1536), cache := TurboQuantCache(model.config), [512] * 3)
    assert cache.nbytes <= TurboQuantCache.estimate(model.config, 1536, dtype=torch.float32) < 1.25 * cache.nbytes


@pytest.mark.parametrize("wrong", [{"tokens": -1}, {"tokens": 1.5}, {"tokens": 1, "batch": 0}])
def test_impossible_sizes_are_refused(wrong):
    with pytest.raises(ValueError, match="must be a whole number"):
        TurboQuantCache.estimate(tiny_config(), **wrong)


def test_plan(tmp_path, capsys):
    (config := tiny_config()).save_pretrained(tmp_path)
    main(["plan", str(tmp_path), "--memory", "64MiB", "--cache-only", "--batch", "2"])
    lines = (line.replace(",", "").split() for line in capsys.readouterr().out.splitlines())
    table = {line[0]: [*map(int, line[1:])] for line in lines if line and line[0] in ("bf16", "fp8", *presets())}
    assert table["bf16"] == [512, 65536, 32] and table["fp8"] == [256, 131072, 64] and len(table) == 2 + len(presets())
    fits, spills = (TurboQuantCache.estimate(config, 0, 2, new_tokens=table["default"][1] + x) for x in (0, 1))
    assert fits <= 2**26 < spills
    with pytest.raises(SystemExit, match="the weights alone"):
        main(["plan", str(tmp_path), "--memory", "1kB"])


def test_version_and_presets(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    main(["presets"])
    version, *lines = capsys.readouterr().out.splitlines()
    assert version == f"turboquant-hf {__version__}" and [line.split()[0] for line in lines] == presets()
