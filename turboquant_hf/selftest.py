"""Checks of an installation: a device's kernels against the reference, and the method against theory."""

from collections.abc import Iterator
from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor

from turboquant_hf import fitting, paging
from turboquant_hf.kernels import composed, reference
from turboquant_hf.kernels.dispatch import backend_for
from turboquant_hf.pages import Span, Tokens
from turboquant_hf.recipe import Recipe
from turboquant_hf.store import Store
from turboquant_hf.vectors import TurboQuant, TurboQuantConfig

# Of relative RMS error against float64. The GPU's fp16 operands give about a quarter of it.
TOLERANCE = 4e-3
# Preset, head width and dtype. A dtype changes how every layout loads and stores alike, so one preset tries them.
CASES = (
    ("default", 128, torch.float32),
    ("default", 128, torch.float16),
    ("default", 128, torch.bfloat16),
    ("quality", 64, torch.float32),
    ("compact", 80, torch.float32),
    ("paper", 128, torch.float32),
    ("paper-2.5", 64, torch.float32),
)
_TOKENS = 700


def _precise(tensor: Tensor) -> Tensor:
    """In float64, and so on the CPU: not every device has it."""
    return tensor.cpu().double()


def _on_cpu(side: Tokens) -> Tokens:
    """A copy with the same packed bytes, and its exact tokens in float64."""
    copy = paging.map_tensors(side, lambda tensor, axis: tensor.cpu().clone())
    return replace(copy, exact=copy.exact.double())


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((_precise(actual) - _precise(expected)).norm() / _precise(expected).norm())


def _encoding_error(backend: ModuleType, side: Tokens, vectors: Tensor) -> float:
    """Codes on a cell's edge may round either way, so encoders are compared by their distortion."""

    def distortion(kernels: ModuleType, side: Tokens, vectors: Tensor) -> float:
        assert side.pages
        pages = replace(side.pages, slabs=(torch.zeros_like(side.pages.slabs[0]),))
        means, encoder = pages.page_means(pages.splits(pages.count)[0]), fitting.encoder_for(pages, 0)
        kernels.encode(pages.layout, vectors[:, :, : pages.end], means, encoder, pages.slabs[0], 0)
        decoded = composed.dequantize(reference, _on_cpu(replace(side, pages=pages)), Span(0, vectors.shape[2]))
        return relative_error(decoded, vectors)

    return abs(distortion(backend, side, vectors) / distortion(reference, _on_cpu(side), vectors.cpu()) - 1)


def _appending_error(backend: ModuleType, store: Store, keys: Tensor, values: Tensor) -> float:
    """Over the whole of two empty windows, so that a stray write shows too."""
    windows = []
    for kernels in (backend, reference):
        sides = [replace(side, exact=torch.zeros_like(side.exact)) for side in store.sides]
        kernels.append(*sides, keys, values, store.length)
        windows.append(torch.cat([side.exact for side in sides]))
    return relative_error(*windows)


def _errors(
    backend: ModuleType, device: torch.device, preset: str, width: int, dtype: torch.dtype
) -> Iterator[tuple[str, float, float]]:
    """Each kernel's name, its error and the most that it may be."""
    generator = torch.Generator().manual_seed(0)
    keys, values, query = (
        (torch.randn(2, heads, count, width, generator=generator) + mean).to(device, dtype)
        for heads, count, mean in ((2, _TOKENS, 2), (2, _TOKENS, 0), (6, 2, 0))
    )
    mask = (torch.rand(2, 1, 2, _TOKENS, generator=generator) > 0.2).to(device)
    store = Store(Recipe.load(preset))
    store.append(keys, values)
    store.settle()
    span, scale = Span(0, _TOKENS), width**-0.5
    (side, other), (exact_side, exact_other) = store.sides, map(_on_cpu, store.sides)
    expected = reference.attend(exact_side, exact_other, span, _precise(query), mask.cpu(), scale)
    decoded = composed.dequantize(reference, exact_side, span)
    call = (side, other, span, query, mask, scale)
    rounded = TOLERANCE + torch.finfo(dtype).eps / 2  # for results that come in `dtype`

    yield "append", _appending_error(backend, store, keys[:, :, :3], values[:, :, :3]), 0
    yield "encode", _encoding_error(backend, side, keys), TOLERANCE
    yield "attend", relative_error(backend.attend(*call), expected), rounded
    yield "score, accumulate", relative_error(composed.attend(backend, *call), expected), rounded
    yield "unpack", relative_error(composed.dequantize(backend, side, span), decoded), rounded


def check_kernels(device: torch.device, backend: ModuleType | None = None) -> list[dict[str, object]]:
    """A row for each case and kernel, with its error against the reference and whether that passes."""
    backend = backend or backend_for(device)
    return [
        {
            "back end": backend.NAME,
            "preset": preset,
            "width": width,
            "dtype": str(dtype).removeprefix("torch."),
            "kernel": kernel,
            "error": error,
            "passed": error <= most,
        }
        for preset, width, dtype in CASES
        for kernel, error, most in _errors(backend, device, preset, width, dtype)
    ]


def run_self_test(dimension: int = 128, bits: int = 3, count: int = 2000, seed: int = 0) -> dict[str, float]:
    """TurboQuant_prod on random unit vectors.

    Returns the reconstruction's `mse` and `cosine_similarity`, and the estimates'
    `inner_product_correlation` with the true products and their mean error, `inner_product_bias`.
    """
    generator = torch.Generator().manual_seed(seed)
    x, noise = torch.nn.functional.normalize(torch.randn(2, count, dimension, generator=generator), dim=-1)
    # Queries lean toward their vectors: against unrelated ones, a shrunken estimate would look unbiased.
    queries = torch.nn.functional.normalize(x * torch.rand(count, 1, generator=generator) * 2 + noise, dim=-1)
    quantizer = TurboQuant(TurboQuantConfig(dimension, bits, seed=seed))
    restored = quantizer.decompress(quantizer.compress(x))
    pairs = zip(queries.split(256), x.split(256), strict=True)
    estimates = torch.cat([quantizer.inner_product(q, quantizer.compress(part)).diagonal() for q, part in pairs])
    true = (queries * x).sum(-1)
    return {
        "mse": float((restored - x).square().sum(-1).mean()),
        "cosine_similarity": float(torch.cosine_similarity(restored, x).mean()),
        "inner_product_correlation": float(torch.corrcoef(torch.stack([estimates, true]))[0, 1]),
        "inner_product_bias": float((estimates - true).mean()),
    }
