"""Recipes: how many bits go where. They come from presets, YAML files or code."""

import os
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from huggingface_hub.dataclasses import type_validator

from turboquant_hf.format.codebooks import MAX_BITS
from turboquant_hf.format.layout import Layout
from turboquant_hf.format.methods import METHODS
from turboquant_hf.yaml_files import read_yaml

CONFIGS = Path(__file__).parent / "configs"

Bits = int | list[int] | Literal["exact"]
_BITS = f"a whole number from 1 to {MAX_BITS}, a list of such numbers from widest to narrowest, or 'exact'"
LEAST_BITS, MOST_BITS = 1, 6
_DEFAULT_SKIP, _MOST_SKIP = 0.05, 0.5
_ALLOWED = {
    "bits": f"a number from {LEAST_BITS} to {MOST_BITS}",
    "key_bits": _BITS,
    "value_bits": _BITS,
    "key_signs": "'error', 'qjl' or 'none'",
    "method": "'fitted', 'published' or 'polar'",
    "window": "a whole number from 0 to 65536",
    "pinned": "a whole number from 0 to 64",
    "refined": "a whole number from 0 to 128",
    "skip": f"a number from 0 to {_MOST_SKIP}",
    "seed": "a whole number from 0 to 4294967295",
    "layers": "a mapping from layer numbers, without quotes, to settings",
}
_RANGES = {"window": 2**16, "pinned": 64, "refined": 128, "seed": 2**32 - 1}
_PER_LAYER = [key for key in _ALLOWED if key != "layers"]
_LONGEST_CHAIN = 64


class RecipeError(ValueError):
    """A recipe that cannot be found, read or applied."""


@contextmanager
def _blame(place: str) -> Iterator[None]:
    try:
        yield
    except RecipeError as error:
        raise RecipeError(f"{place}: {error}") from None


def _check_keys(settings: Any, allowed: list[str]) -> None:
    if not isinstance(settings, dict):
        raise RecipeError(f"expected `key: value` lines, not {reprlib.repr(settings)}")
    if unknown := [key for key in settings if key not in allowed]:
        raise RecipeError(f"unknown key {unknown[0]!r}; the keys are {', '.join(allowed)}")


def _shares(bits: Bits) -> list[int]:
    return [] if bits == "exact" else [bits] if isinstance(bits, int) else bits


def _in_range(key: str, value: Any) -> bool:
    if value is None:
        return True
    if key == "bits":
        return LEAST_BITS <= value <= MOST_BITS
    if key == "skip":
        return 0 <= value <= _MOST_SKIP
    if key == "layers":
        return all(type(index) is int for index in value)  # True would pass for layer 1
    if key.endswith("_bits") and value != "exact":
        shares = _shares(value)
        in_range = all(type(bits) is int and 1 <= bits <= MAX_BITS for bits in shares)
        return bool(shares) and in_range and shares == sorted(shares, reverse=True)
    return key not in _RANGES or (type(value) is int and 0 <= value <= _RANGES[key])


def _overriding(settings: dict[str, Any]) -> dict[str, Any]:
    """A later `bits` takes the place of widths that were stated earlier."""
    return {"key_bits": None, "value_bits": None, **settings} if settings.get("bits") else settings


@dataclass(frozen=True)
class Recipe:
    """The settings of a cache. docs/recipes.md explains each; the defaults are the `default` preset."""

    key_bits: Bits | None = None
    value_bits: Bits | None = None
    key_signs: Literal["error", "qjl", "none"] = "error"
    method: Literal["fitted", "published", "polar"] = "fitted"
    window: int = 56
    pinned: int = 16
    seed: int = 0
    layers: dict[int, dict[str, Any]] = field(default_factory=dict)
    bits: float | int | None = field(default=None, kw_only=True)
    skip: float | int | None = field(default=None, kw_only=True)
    refined: int = field(default=0, kw_only=True)
    name: str = field(default="custom", compare=False)

    def __post_init__(self) -> None:
        for setting in fields(self)[:-1]:
            value = getattr(self, setting.name)
            try:
                type_validator(setting.name, value, setting.type)
                valid = _in_range(setting.name, value)
            except TypeError:
                valid = False
            if not valid:
                raise RecipeError(f"{setting.name} must be {_ALLOWED[setting.name]}, not {reprlib.repr(value)}")
        try:
            for shares in self._stated():
                METHODS[self.method].check(shares, self.key_signs)
        except ValueError as error:
            raise RecipeError(str(error)) from None
        for index, overrides in self.layers.items():
            with _blame(f"layers: {index}"):
                _check_keys(overrides, _PER_LAYER)
                self.for_layer(index)

    @classmethod
    def load(cls, source: "str | os.PathLike[str] | Recipe") -> "Recipe":
        """From a preset's name or a YAML file's path. A `Recipe` is returned as it is."""
        if isinstance(source, Recipe):
            return source
        if not isinstance(source, str | os.PathLike):
            raise RecipeError(f"a recipe is a preset's name, a file's path or a Recipe, not {source!r}")
        return _load(os.fspath(source), Path(), ())

    @staticmethod
    def is_shipped(name: str) -> bool:
        return name.lower() in _shipped()

    def settings(self) -> dict[str, Any]:
        """What `Recipe(**settings)` takes, as plain data."""
        return {key: value for key, value in asdict(self).items() if key != "name"}

    def for_layer(self, index: int) -> "Recipe":
        return replace(self, **_overriding(self.layers.get(index, {})), layers={}) if self.layers else self

    def check_layers(self, count: int) -> None:
        if missing := [index for index in self.layers if not 0 <= index < count]:
            raise RecipeError(f"{self.name}: layers: the model has layers 0 to {count - 1}, and no layer {missing[0]}")

    @property
    def is_allotted(self) -> bool:
        """Whether the cache decides where the bits go."""
        return self.key_bits is None and self.value_bits is None and self.method == "fitted" and self.key_signs != "qjl"

    @property
    def mean_bits(self) -> float:
        """For the cache to allot. Left out, it is 3-bit indices on both sides and the keys' signs."""
        return self.bits or 3 + (self.key_signs != "none") / 2

    @property
    def skipped_attention(self) -> float:
        """The most of a query's attention that may fall on pages whose values go unread."""
        # Its error stays a small part of the codes' own, which halves with each bit.
        unstated = _DEFAULT_SKIP * min(2 ** (3.5 - self.mean_bits), 2) * self.is_allotted
        return float(unstated if self.skip is None else self.skip)

    def _stated(self) -> tuple[list[int], list[int]]:
        """Each side's index bits where they are not allotted. A side that the recipe leaves out follows `bits`."""
        bits = self.bits or 3.5
        values = int(bits)
        keys, quarters = divmod(int(4 * (2 * bits - values - (bits >= 3.5))), 4)
        shares = [min(keys + quarters, MAX_BITS), keys, keys, keys] if quarters else keys
        return _shares(self.key_bits or shares), _shares(self.value_bits or values)

    def key_layout(self, width: int, extra_bits: int = 0) -> Layout | None:
        """At stated widths. None for keys that stay exact."""
        shares = self._stated()[0]
        return METHODS[self.method].key_layout(width, shares, self.key_signs, extra_bits) if shares else None

    def value_layout(self, width: int) -> Layout | None:
        shares = self._stated()[1]
        return METHODS[self.method].value_layout(width, shares) if shares else None


@cache
def _shipped() -> dict[str, Path]:
    return {path.stem: path for path in CONFIGS.glob("**/*.yaml")}


def presets() -> list[str]:
    return sorted(path.stem for path in CONFIGS.glob("*.yaml"))


def describe(preset: str) -> str:
    """The comment that its file begins with."""
    return _shipped()[preset].read_text("utf-8").partition("\n")[0].removeprefix("# ")


def _read(path: Path) -> Any:
    try:
        return read_yaml(path)
    except ValueError as error:
        raise RecipeError(f"cannot be read as YAML: {error}") from None


def _load(source: str, folder: Path, children: tuple[Path, ...]) -> Recipe:
    path = _shipped().get(source.lower()) or folder / os.path.expanduser(source)
    if not os.path.isfile(path):
        raise RecipeError(f"unknown recipe {source!r}: no such file, and the presets are {', '.join(presets())}")
    if path.resolve() in children:
        raise RecipeError(f"a cycle returns to {path}; a chain must end in a preset or a file that extends nothing")
    if len(children) == _LONGEST_CHAIN:
        raise RecipeError(f"a chain may have at most {_LONGEST_CHAIN} files")
    with _blame(str(path)):
        settings = _read(path)
        _check_keys(settings, ["extends", "match", *_ALLOWED])
        settings.pop("match", None)
        base = Recipe()
        if "extends" in settings:
            with _blame("extends"):
                if not isinstance(parent := settings.pop("extends"), str):
                    raise RecipeError(f"expected a preset's name or a file's path, not {reprlib.repr(parent)}")
                base = _load(parent, path.parent, (*children, path.resolve()))
        name = path.stem if path in _shipped().values() else str(path)
        own = replace(base, **{"layers": {}, **_overriding(settings)}, name=name)
        indices = sorted(base.layers.keys() | own.layers.keys())
        return replace(own, layers={i: base.layers.get(i, {}) | _overriding(own.layers.get(i, {})) for i in indices})
