"""Recipes and their files."""

import pytest
from helpers import against_exact, random_tokens, tiny_config, tiny_model

from turboquant_hf import Recipe, RecipeError, TurboQuantCache
from turboquant_hf.recipe import presets

TEXT = "# Mine.\nextends: compact\nwindow: 32\nlayers:\n  0: {key_bits: 8, value_bits: exact}\n"


def aliases(first, link):
    """Twelve short lines, each of which stands for nine of the line before."""
    lines = [f"  {i}: &a{i} {link.format(', '.join([f'*a{i - 1}'] * 9))}" for i in range(1, 12)]
    return "\n".join(["window:", f"  0: &a0 {first}", *lines])


def test_the_presets():
    assert presets() == ["compact", "default", "extreme", "paper", "paper-2.5", "paper-3.5", "polar", "quality"]
    assert Recipe.load("Default") == Recipe()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_editors_save_them(tmp_path, encoding, newline):
    (tmp_path / "mine.yaml").write_text(TEXT, encoding, newline=newline)
    layers = {0: {"key_bits": 8, "value_bits": "exact"}}
    assert Recipe.load(tmp_path / "mine.yaml") == Recipe(
        key_signs="none", window=32, refined=64, layers=layers, bits=2.25
    )


def test_layers_merge_through_extends_and_take_effect(tmp_path):
    (tmp_path / "base.yaml").write_text(TEXT)
    (tmp_path / "child.yaml").write_text("extends: base.yaml\nlayers: {0: {key_bits: 6}, 1: {value_bits: 5}}")
    _, cache = against_exact(tiny_model(), random_tokens(1, 401), [400, 1], tmp_path / "child.yaml")
    assert [(row.key_bits, row.value_bits) for row in cache.layer_reports()] == [(6, 32), (2.5, 5)]
    assert "child.yaml" in cache.report()


@pytest.mark.parametrize("header", ["", "%YAML 1.1\n---\n"])
def test_leading_zeros_are_decimal(tmp_path, header):
    (tmp_path / "mine.yaml").write_text(header + "window: 064\nlayers: {08: {seed: 1}, 010: {seed: 2}}")
    assert Recipe.load(tmp_path / "mine.yaml") == Recipe(window=64, layers={8: {"seed": 1}, 10: {"seed": 2}})


def test_aliases_and_merges_work_and_a_users_match_is_ignored(tmp_path):
    layers = "{0: &a {seed: 1, window: 2}, 1: *a, 2: &b {<<: *a, seed: 3}, 3: {<<: *b, pinned: 4}}"
    (tmp_path / "mine.yaml").write_text(f"match: {{model_type: gpt_neox}}\nlayers: {layers}")
    first, third = {"seed": 1, "window": 2}, {"seed": 3, "window": 2}
    assert Recipe.load(tmp_path / "mine.yaml").layers == {0: first, 1: first, 2: third, 3: third | {"pinned": 4}}


def test_a_chain_of_files_is_limited(tmp_path):
    (tmp_path / "0.yaml").write_text("seed: 7")
    for index in range(1, 65):
        (tmp_path / f"{index}.yaml").write_text(f"extends: {index - 1}.yaml")
    assert Recipe.load(tmp_path / "63.yaml").seed == 7
    with pytest.raises(RecipeError, match="at most 64 files"):
        Recipe.load(tmp_path / "64.yaml")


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
        ("layers: {0: {bit: 3}}", "layers: 0: unknown key 'bit'"),
        ("bits: 0.9", "bits must be a number from 1 to 6, not 0.9"),
        ("bits: .nan", "bits must be"),
        ("bits: 0", "bits must be"),
        ("bits: true", "bits must be"),
        ("layers: {0: {bits: '3'}}", "layers: 0: bits must be"),
        ("layers: {0: {value_bits: 0}}", "layers: 0: value_bits must be"),
        ("layers: {7: {value_bits: 4}}", "layers 0 to 1, and no layer 7"),
        ("method: polar\nkey_signs: qjl", "method 'polar' takes"),
        ("extends: bad.yaml", "extends: a cycle"),
        ("extends: tiny", "extends: unknown recipe 'tiny'.*presets are compact"),
        ("window: [", "cannot be read as YAML"),
        ("window: !!python/object/apply:builtins.int ['3']", "cannot be read as YAML"),
        ("", "expected `key: value` lines"),
        ("window: 8\nseed: 1\nwindow: 16", 'line 3: found duplicate key "window"$'),
        ("layers:\n  1: {seed: 1}\n  01: {window: 2}", 'line 3: found duplicate key "1"'),
        ("layers: {0: &a {seed: 1}, 1: {<<: *a, window: 2, window: 3}}", 'duplicate key "window"'),
        ("layers: {1: {seed: 1}, '1': {window: 2}}", "layer numbers, without quotes"),
        ("layers: {true: {seed: 1}}", "layers must be a mapping from layer numbers"),
        ("layers: {on: {seed: 1}}", "layers must be a mapping from layer numbers"),
        ("window: 1:30", "window must be .* not '1:30'"),
        ("window: 2024-13-45", "cannot be read as YAML"),
        ("extends: 1.10", "extends: expected a preset's name or a file's path"),
        pytest.param(f"extends: {'x' * 300}", "extends: unknown recipe", id="long name"),
        pytest.param("window: " + "[" * 5000 + "]" * 5000, "nested more than 16 levels", id="deep"),
        ("window: &a [*a]", "nested more than 16 levels"),
        pytest.param("window: 8\n" + "#" * 2**17, "larger than 128 KiB", id="large"),
        pytest.param(aliases("[1]", "[{}]"), "larger than 128 KiB", id="aliases"),
        pytest.param(aliases("{a: 1}", "{{<<: [{}]}}"), "(larger|nested more) than", id="merges"),
    ],
)
def test_errors_name_the_file_the_key_and_what_is_allowed(tmp_path, text, cause):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(RecipeError, match=rf"bad\.yaml: .*{cause}"):
        TurboQuantCache(tiny_config(), tmp_path / "bad.yaml")


@pytest.mark.parametrize("name", ["smollm2-135m", "pythia-410m", "pythia-1.4b"])
def test_a_file_that_extends_a_model_file_of_the_first_release(tmp_path, name):
    (tmp_path / "mine.yaml").write_text(f"extends: {name}\nwindow: 8")
    recipe = Recipe.load(tmp_path / "mine.yaml")
    assert len(recipe.layers) >= 24 and not any(recipe.for_layer(index).is_allotted for index in recipe.layers)
