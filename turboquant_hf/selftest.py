"""Checks of an installation: a device's kernels against the reference, and the method against theory."""

from dataclasses import replace
from types import ModuleType

import torch
from torch import Tensor

from turboquant_hf import fitting
from turboquant_hf.kernels import composed, reference
from turboquant_hf.kernels.dispatch import backend_for
from turboquant_hf.pages import Span
from turboquant_hf.recipe import Recipe
from turboquant_hf.store import Store
from turboquant_hf.vectors import TurboQuant, TurboQuantConfig

# Of relative RMS error against float64. The GPU's fp16 operands give about a quarter of it.
TOLERANCE = 4e-3


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def check_kernels(device: torch.device, backend: ModuleType | None = None) -> list[dict[str, object]]:
    """A row for each preset and kernel, with its error against the reference and whether that passes."""
    backend, rows = backend or backend_for(device), list[dict[str, object]]()
    generator = torch.Generator().manual_seed(0)
    precise = torch.float64 if device.type in ("cpu", "cuda") else torch.float32
    for preset, width in (("default", 128), ("quality", 64), ("compact", 80), ("paper", 128), ("paper-2.5", 64)):
        keys, values, query = (
            torch.randn(2, heads, n, width, generator=generator).to(device) for heads, n in ((2, 700), (2, 700), (6, 2))
        )
        mask = (torch.rand(2, 1, 2, 700, generator=generator) > 0.2).to(device)
        store = Store(Recipe.load(preset))
        store.append(keys + 2, values)
        store.settle()
        span, scale = Span(0, store.length), width**-0.5
        side, other = store.sides
        expected = reference.attend(side, other, span, query.to(precise), mask, scale)
        in_steps = composed.attend(backend, side, other, span, query, mask, scale)
        errors = {
            "attend": relative_error(backend.attend(side, other, span, query, mask, scale), expected),
            "score, accumulate": relative_error(in_steps, expected),
        }
        decoded = composed.dequantize(reference, side, span)
        errors["unpack"] = relative_error(composed.dequantize(backend, side, span), decoded)
        # Codes on a cell's edge may round either way, so encoders are compared by their distortion.
        assert side.pages
        pages = replace(side.pages, slabs=(torch.zeros_like(side.pages.slabs[0]),))
        encoder = fitting.encoder_for(pages, 0)
        means = pages.page_means(pages.splits(pages.count)[0])
        reference.encode(pages.layout, keys[:, :, : pages.end] + 2, means, encoder, pages.slabs[0], 0)
        distortion = relative_error(composed.dequantize(reference, replace(side, pages=pages), span), keys + 2)
        errors["encode"] = abs(relative_error(decoded, keys + 2) / distortion - 1)
        rows += [
            {"preset": preset, "width": width, "kernel": name, "error": error, "passed": error < TOLERANCE}
            for name, error in errors.items()
        ]
    return rows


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
