"""Recipes and their files."""

import pytest
import yaml
from helpers import against_exact, random_tokens, tiny_config, tiny_model
from transformers import AutoConfig

from turboquant_hf import Recipe, RecipeError, TurboQuantCache
from turboquant_hf.recipe import CONFIGS, presets

TEXT = "# Mine.\nextends: compact\nwindow: 32\nlayers:\n  0: {key_bits: 8, value_bits: exact}\n"


def test_the_presets():
    assert presets() == ["compact", "default", "paper", "paper-2.5", "paper-3.5", "polar", "quality"]
    assert Recipe.load("Default") == Recipe()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "mine.yaml").write_text(TEXT, encoding, newline=newline)
    layers = {0: {"key_bits": 8, "value_bits": "exact"}}
    assert Recipe.load(tmp_path / "mine.yaml") == Recipe([4, 2, 2, 2], 2, "none", window=32, layers=layers)


def test_layers_merge_through_extends_and_take_effect(tmp_path):
    (tmp_path / "base.yaml").write_text(TEXT)
    (tmp_path / "child.yaml").write_text("extends: base.yaml\nlayers: {0: {key_bits: 6}, 1: {value_bits: 5}}")
    _, cache = against_exact(tiny_model(), random_tokens(1, 401), [400, 1], tmp_path / "child.yaml")
    assert [(row.key_bits, row.value_bits) for row in cache.layer_reports()] == [(6, 32), (2.5, 5)]
    assert "child.yaml" in cache.report()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("keybits: 3", "unknown key 'keybits'; the keys are .*key_bits"),
        ("key_bits: 9", "key_bits must be a whole number from 1 to 8.* not 9"),
        ("key_bits: true", "key_bits must be"),
        ("key_bits: 2.5", "key_bits must be"),
        ("value_bits: [2, 4]", "widest to narrowest"),
        ("value_bits: []", "value_bits must be"),
        ("key_signs: yes", "key_signs must be 'error', 'qjl' or 'none'"),
        ("window: -1", "window must be a whole number from 0"),
        ("layers: [1]", "layers must be a mapping"),
        ("layers: {0: {bits: 3}}", "layers: 0: unknown key 'bits'"),
        ("layers: {0: {value_bits: 0}}", "layers: 0: value_bits must be"),
        ("layers: {7: {value_bits: 4}}", "layers 0 to 1, and no layer 7"),
        ("method: polar\nkey_signs: qjl", "method 'polar' takes"),
        ("extends: bad.yaml", "extends: a cycle"),
        ("extends: tiny", "extends: unknown recipe 'tiny'.*presets are compact"),
        ("window: [", "cannot be read as YAML"),
        ("window: !!python/object/apply:builtins.int ['3']", "cannot be read as YAML"),
        ("", "expected `key: value` lines"),
    ],
)
def test_errors_name_the_file_the_key_and_what_is_allowed(tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(RecipeError, match=rf"bad\.yaml: .*{cause}"):
        TurboQuantCache(tiny_config(), tmp_path / "bad.yaml")


@pytest.mark.parametrize("path", sorted((CONFIGS / "models").glob("*.yaml")), ids=lambda path: path.stem)
def test_a_models_own_file_is_picked_only_for_that_model(path):
    match = yaml.safe_load(path.read_bytes())["match"]
    assert f"recipe: {path.stem}\n" in TurboQuantCache(AutoConfig.for_model(**match)).report()
    assert TurboQuantCache(AutoConfig.for_model(**match), "default").recipe == Recipe()
    assert TurboQuantCache(AutoConfig.for_model(**{**match, "num_hidden_layers": 2})).recipe.name == "default"
    assert path.read_text().startswith("# Measured")
