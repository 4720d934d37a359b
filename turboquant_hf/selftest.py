"""Checks of an installation: a device's kernels against the reference, and the method against theory."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

from turboquant_hf.format import allotted
from turboquant_hf.format.bases import Basis, encoder_for, plain_basis
from turboquant_hf.format.layout import KEYS, PAGE, VALUES
from turboquant_hf.kernels import reference
from turboquant_hf.kernels.backend import Backend, backend_for
from turboquant_hf.kernels.tables import Queries
from turboquant_hf.recipe import Recipe
from turboquant_hf.storage import attention
from turboquant_hf.storage.sequences import Sequences
from turboquant_hf.storage.settings import Settings
from turboquant_hf.storage.upkeep import filled
from turboquant_hf.vectors import TurboQuant, TurboQuantConfig

# Of relative RMS error against float64. The GPU's fp16 operands give about a quarter of it.
TOLERANCE = 4e-3
# For products of bytes, which give about half of it. The codes' own error is ten times as large.
BYTES_TOLERANCE = 0.02
# Preset, head width and dtype. A dtype changes how every layout loads and stores alike, so one preset tries them.
CASES = (
    ("default", 128, torch.float32),
    ("default", 128, torch.float16),
    ("default", 128, torch.bfloat16),
    ("extreme", 80, torch.float32),
    ("stated widths", 64, torch.float32),
    ("paper", 128, torch.float32),
    ("paper-2.5", 64, torch.float32),
)
_STATED = Recipe(key_bits=[4, 3, 2, 1], value_bits=3)
_TOKENS = 906  # enough for `extreme` to refine some
_CPU = torch.device("cpu")


def _precise(tensor: Tensor) -> Tensor:
    """In float64, and so on the CPU: not every device has it."""
    return tensor.cpu().double()


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((_precise(actual) - _precise(expected)).norm() / _precise(expected).norm())


def _encoding_error(backend: Backend, layer: Sequences, vectors: Tensor) -> float:
    """Codes on a cell's edge may round either way, so encoders are compared by their distortion."""
    layout, segment, vectors = (
        layer.geometry.layouts[KEYS],
        layer.rows[0].history.runs[0].segment,
        vectors[:1, :, :PAGE],
    )
    _, matrix, importance = segment.frames[KEYS]
    parts = (matrix.tensor, importance.tensor) if matrix and importance else plain_basis(layout, 0, layer.device)
    basis = Basis(*(part[None].cpu() for part in parts))
    means = torch.full((*vectors.shape[:2], 1, layout.padded), 2, dtype=torch.bfloat16)

    def distortion(kernels: Backend, device: torch.device) -> float:
        encoder = encoder_for(layout, Basis(*(part.to(device) for part in basis)), segment.page_rows[KEYS])
        words = kernels.encode(layout, vectors.to(device), means.to(device), encoder)[0, 0].cpu()
        if layout.method.is_allotted:
            record = allotted.Record.of(basis.matrix[0], layout.padded)
            method = allotted.METHODS[KEYS]
            levels = method.scaled_levels(record.plan, words[0, method.code_rows(record.plan)], torch.float32)
            decoded = levels @ record.matrix(torch.float32)
        else:
            decoded = layout.method.levels(layout, words.mT.contiguous(), torch.float32) @ basis.matrix[0].float()
        return relative_error(decoded[..., : layout.width] + 2, vectors[0])

    return abs(distortion(backend, layer.device) / distortion(reference, _CPU) - 1)


def _vectors_error(backend: Backend, recipe: Recipe, vectors: Tensor) -> float:
    layout, z = recipe.key_layout(vectors.shape[3]), vectors[:1, :, :PAGE].float().cpu()
    assert layout
    encoder = encoder_for(layout, Basis(*(part[None] for part in plain_basis(layout, 0, _CPU))))
    slab = reference.encode(layout, z, z.new_zeros(1, 1, 1, layout.padded), encoder).flatten(0, 2).to(vectors.device)
    generator = torch.Generator().manual_seed(0)
    levels = reference.unpack(layout, slab.cpu())[:-5]
    coded, weights = (torch.randn(3, size, generator=generator) for size in levels.shape[::-1])
    return max(
        relative_error(backend.unpack(layout, slab)[:-5], levels),
        relative_error(backend.score(layout, [slab], len(levels), coded.to(slab.device)), coded @ levels.T),
        relative_error(backend.accumulate(layout, [slab], weights.to(slab.device)), weights @ levels),
    )


def _errors(
    backend: Backend, device: torch.device, preset: str, width: int, dtype: torch.dtype
) -> Iterator[tuple[str, float, float]]:
    """Each kernel's name, its error and the most that it may be."""
    generator = torch.Generator().manual_seed(0)
    keys, values, query = (
        (torch.randn(2, heads, count, width, generator=generator) + mean).to(device, dtype)
        for heads, count, mean in ((2, _TOKENS, 2), (2, _TOKENS, 0), (6, 2, 0))
    )
    mask = (torch.rand(2, 1, 2, _TOKENS, generator=generator) > 0.2).to(device)
    layer = filled(Settings(_STATED if preset == "stated widths" else Recipe.load(preset)), keys, values)
    twin = copy.deepcopy(layer)
    twin.move(_CPU)
    tables, rounded = layer.tables, TOLERANCE + torch.finfo(dtype).eps / 2  # for results that come in `dtype`
    coarse = BYTES_TOLERANCE if backend.rounds_to_bytes(layer.geometry) else rounded
    call = Queries(query, 2, 0, _TOKENS, width**-0.5, mask)
    precise, weights = call._replace(vectors=_precise(query), mask=mask.cpu()), mask.expand(-1, 6, -1, -1).to(dtype)

    def tokens(kernels: Backend, own: Sequences) -> Tensor:
        sides = (attention.dequantize(kernels, own.tables, side, 0, _TOKENS + 3, False) for side in (KEYS, VALUES))
        return torch.cat(list(sides))

    yield "encode", _encoding_error(backend, layer, keys), TOLERANCE
    yield "attend", relative_error(backend.attend(tables, call), reference.attend(twin.tables, precise)), coarse
    yield "logits", relative_error(backend.logits(tables, call), reference.logits(twin.tables, precise)), coarse
    sums = reference.weighted_sum(twin.tables, precise._replace(vectors=_precise(weights)))
    yield "weighted sum", relative_error(backend.weighted_sum(tables, call._replace(vectors=weights)), sums), rounded
    yield "dequantize", relative_error(tokens(backend, layer), tokens(reference, twin)), rounded
    yield "plain vectors", _vectors_error(backend, layer.settings.recipe, keys), TOLERANCE
    backend.append(tables, keys[:, :, :3], values[:, :, :3], None)
    appended = tokens(reference, layer)[:, :, _TOKENS - 1 :]
    yield "append", relative_error(appended, torch.cat([keys, values]).cpu()[:, :, [-1, 0, 1, 2]]), 0


def check_kernels(device: torch.device, backend: Backend | None = None) -> list[dict[str, object]]:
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
