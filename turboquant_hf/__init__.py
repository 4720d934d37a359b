"""A packed KV cache for Hugging Face transformers, with kernels that attend straight from it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from turboquant_hf.format.codebooks import build_lloyd_max_codebook
from turboquant_hf.format.rotations import generate_rotation_matrix
from turboquant_hf.recipe import Recipe, RecipeError
from turboquant_hf.selftest import run_self_test
from turboquant_hf.vectors import PackedVectors, TurboQuant, TurboQuantConfig, TurboQuantKVCache

if TYPE_CHECKING:
    from turboquant_hf.hf.cache import TurboQuantCache
    from turboquant_hf.hf.enabling import disable, enable

__version__ = "0.1.0"
__all__ = [
    "PackedVectors",
    "Recipe",
    "RecipeError",
    "TurboQuant",
    "TurboQuantCache",
    "TurboQuantConfig",
    "TurboQuantKVCache",
    "build_lloyd_max_codebook",
    "disable",
    "enable",
    "generate_rotation_matrix",
    "run_self_test",
]


def __getattr__(name: str) -> Any:
    # Importing transformers takes seconds, which users of plain vectors need not wait for.
    if module := {"TurboQuantCache": "cache", "enable": "enabling", "disable": "enabling"}.get(name):
        return getattr(import_module(f"turboquant_hf.hf.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
