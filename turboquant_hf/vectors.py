"""TurboQuant on plain vectors, as published, over the cache's own codebooks, layout and kernels."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from turboquant_hf.format.bases import Encoder
from turboquant_hf.format.codebooks import MAX_BITS
from turboquant_hf.format.layout import PAGE, Layout, pages_for, spread_bits
from turboquant_hf.format.methods import METHODS
from turboquant_hf.format.rotations import DenseRotation, HadamardRotation, Projection, generate_projection
from turboquant_hf.kernels.backend import Backend, backend_for
from turboquant_hf.kernels.tables import Side

Vectors = Tensor | np.ndarray
# Elements transformed at once: a block that stays in cache.
_BLOCK = 2**20
# A float32 matrix of this side takes 1 GiB.
_MOST_DENSE = 16384


@dataclass(frozen=True)
class TurboQuantConfig:
    """`bits` counts index bits. QJL, or the polar variant's error signs, add one a coordinate."""

    dimension: int
    bits: int = 3
    qjl_enabled: bool = True
    rotation: Literal["dense", "hadamard"] = "dense"
    projection: Projection = "gaussian"
    codec: Literal["scalar", "polar"] = "scalar"
    seed: int = 0

    def __post_init__(self) -> None:
        ranges = {"dimension": range(1, 2**20 + 1), "bits": range(1, MAX_BITS + 1), "seed": range(2**32)}
        for name, allowed in ranges.items():
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or isinstance(value, bool) or int(value) not in allowed:
                raise ValueError(f"{name} must be a whole number from {allowed[0]} to {allowed[-1]}, not {value!r}")
        choices = {
            "rotation": ("dense", "hadamard"),
            "projection": ("gaussian", "rademacher"),
            "codec": ("scalar", "polar"),
        }
        for name, options in choices.items():
            if getattr(self, name) not in options:
                raise ValueError(f"{name} must be {options[0]!r} or {options[1]!r}, not {getattr(self, name)!r}")
        if self.dimension > _MOST_DENSE and (self.rotation == "dense" or self.qjl_enabled):
            raise ValueError(f"a dimension above {_MOST_DENSE} needs rotation='hadamard' and qjl_enabled=False")

    @cached_property
    def layout(self) -> Layout:
        width, method = int(self.dimension), "polar" if self.codec == "polar" else "published"
        return Layout(width, spread_bits([int(self.bits)], width), METHODS[method], bool(self.qjl_enabled))


@dataclass(frozen=True, eq=False)
class PackedVectors:
    """What `compress` returns: whole pages, and the vectors left over."""

    config: TurboQuantConfig
    shape: tuple[int, ...]  # of the input, without its last axis
    pages: Tensor = field(repr=False)  # [pages, rows, 128] int16
    rest: Tensor = field(repr=False)  # [rows, vectors left over] int16
    from_numpy: bool

    def __len__(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.pages.nbytes + self.rest.nbytes

    def slabs(self) -> list[Tensor]:
        last = torch.nn.functional.pad(self.rest, (0, -self.rest.shape[1] % PAGE))
        return [words for words in (self.pages.contiguous(), last[None]) if words.numel()]


def _backend(layout: Layout, device: torch.device) -> Backend:
    return backend_for(device, [Side(1, layout.width, torch.float32, layout)])


def _like(result: Tensor, numpy: bool) -> Any:
    return result.cpu().numpy() if numpy else result


class TurboQuant:
    """TurboQuant_mse, or with QJL TurboQuant_prod. Results are float32, and arrays for arrays."""

    def __init__(self, config: TurboQuantConfig) -> None:
        self.config, self.layout = config, config.layout
        width = self.layout.padded
        self.rotation = (DenseRotation if config.rotation == "dense" else HadamardRotation)(width, config.seed)
        has_projection = config.qjl_enabled and config.codec == "scalar"
        self.projection = generate_projection(width, config.projection, config.seed).T if has_projection else None

    def _rows(self, x: Any, name: str) -> tuple[Tensor, tuple[int, ...]]:
        """[n, dimension], and the shape that n stands for."""
        x = x.detach() if isinstance(x, Tensor) else torch.from_numpy(np.require(x, requirements=["C", "W"]))
        if x.dim() == 0 or x.shape[-1] != self.config.dimension:
            raise ValueError(
                f"{name} must have width {self.config.dimension} in the last axis, not shape {list(x.shape)}"
            )
        if x.is_complex():
            raise ValueError(f"{name} must be real, not {x.dtype}")
        return x.reshape(-1, x.shape[-1]), tuple(x.shape[:-1])

    def _rotate(self, x: Tensor, name: str) -> tuple[Tensor, Tensor]:
        """Rotated vectors, brought near 1 so that squares cannot overflow, and the factors that undo this."""
        x = x.float()
        sizes = x.abs().amax(-1, keepdim=True)
        if not sizes.isfinite().all():
            raise ValueError(f"{name} must be finite in float32, but some entries are NaN or infinite")
        factors = torch.exp2(sizes.clamp_min(1e-37).log2().floor())
        x = x / factors
        spare = self.layout.padded - self.layout.width
        return self.rotation.forward(torch.nn.functional.pad(x, (0, spare)) if spare else x), factors

    def compress(self, x: Vectors) -> PackedVectors:
        """Pack one vector [dimension], or a batch [..., dimension]."""
        rows, shape = self._rows(x, "vectors")
        layout, step = self.layout, max(_BLOCK // self.layout.padded // PAGE, 1)
        words = rows.new_empty(pages_for(len(rows)), layout.rows, PAGE, dtype=torch.int16)
        ones = rows.new_ones(1, 1, layout.padded, dtype=torch.float32)
        encoder = Encoder(ones, ones, None if self.projection is None else self.projection.to(rows.device))
        for page in range(0, len(words), step):
            block = words[page : page + step]
            with torch.autocast(rows.device.type, enabled=False):
                rotated, factors = self._rotate(rows[page * PAGE : (page + step) * PAGE], "vectors")
                block.copy_(_backend(layout, rows.device).quantize(layout, rotated[None, None], encoder)[:, 0, 0])
            # A power of two scales bf16 exactly. Polar's radius has its exponent in its last word.
            scales = block[:, layout.groups[0].scale_row + layout.method.scale_words - 1 :].view(torch.bfloat16)
            scales *= torch.nn.functional.pad(factors[:, 0], (0, -len(factors) % PAGE)).view(-1, 1, PAGE)
        whole, rest = divmod(len(rows), PAGE)
        pages = words[:whole] if whole > 64 else words[:whole].clone()
        last = words[whole, :, :rest].clone() if rest else words.new_empty(layout.rows, 0)
        return PackedVectors(self.config, shape, pages, last, not isinstance(x, Tensor))

    def _check(self, packed: PackedVectors) -> None:
        if not isinstance(packed, PackedVectors):
            raise TypeError(f"expected what compress() returns, not a {type(packed).__name__}")
        if packed.config != self.config:
            raise ValueError(
                f"these vectors were packed under another config, {packed.config}; this one is {self.config}"
            )

    def _unrotate(self, coded: Tensor) -> Tensor:
        """From [..., columns]. QJL's bits serve inner products only, but error signs refine the vector."""
        index, signs = coded[..., : self.layout.padded], coded[..., self.layout.padded :]
        refined = index + signs if self.layout.sketch and self.projection is None else index
        return self.rotation.backward(refined)[..., : self.layout.width]

    def decompress(self, packed: PackedVectors) -> Any:
        """The reconstruction of least squared error, in the input's shape."""
        self._check(packed)
        backend, step = (_backend(self.layout, packed.rest.device), max(_BLOCK // self.layout.padded // PAGE, 1))
        out = packed.rest.new_empty(pages_for(len(packed)) * PAGE, self.layout.width, dtype=torch.float32)
        done = 0
        for words in (block for slab in packed.slabs() for block in slab.split(step)):
            out[done : done + len(words) * PAGE] = self._unrotate(backend.unpack(self.layout, words))
            done += len(words) * PAGE
        return _like(out[: len(packed)].reshape(*packed.shape, self.layout.width), packed.from_numpy)

    def _scores(self, query: Vectors, slabs: list[Tensor], count: int) -> Tensor:
        rows, shape = self._rows(query, "queries")
        if not count or not len(rows):
            return rows.new_zeros(*shape, count, dtype=torch.float32)
        with torch.autocast(slabs[0].device.type, enabled=False):
            coded, factors = self._rotate(rows.to(slabs[0].device), "queries")
            coded = coded * factors
            if self.layout.sketch:
                coded = torch.cat([coded, coded if self.projection is None else coded @ self.projection.to(coded)], -1)
            scores = _backend(self.layout, coded.device).score(self.layout, slabs, count, coded)
        return scores.reshape(*shape, count)

    def inner_product(self, query: Vectors, packed: PackedVectors) -> Any:
        """Every query's product with every packed vector, [*queries, *vectors]. With QJL it is unbiased."""
        self._check(packed)
        scores = self._scores(query, packed.slabs(), len(packed))
        return _like(scores.reshape((*scores.shape[:-1], *packed.shape)), not isinstance(query, Tensor))

    def compression_ratio(self, original_bits: int = 16) -> float:
        """How many times smaller a packed vector is, scales included, than one of 16-bit floats."""
        return original_bits * self.layout.width / (16 * self.layout.rows)


class _Growing:
    """Packed vectors in pages, with the last page filled in place."""

    def __init__(self) -> None:
        self.slabs: list[Tensor] = []
        self.count = 0

    @torch.inference_mode(False)  # so that a later call, in any mode, can fill the page
    def extend(self, packed: PackedVectors) -> None:
        words = torch.cat([packed.pages.transpose(0, 1).flatten(1), packed.rest], 1)
        used = self.count % PAGE
        if used:
            filling, words = words[:, : PAGE - used], words[:, PAGE - used :]
            self.slabs[-1][-1, :, used : used + filling.shape[1]] = filling
        if words.numel():
            words = torch.nn.functional.pad(words, (0, -words.shape[1] % PAGE)).unflatten(1, (-1, PAGE))
            self.slabs.append(words.transpose(0, 1).clone(memory_format=torch.contiguous_format))
        self.count += len(packed)


class TurboQuantKVCache:
    """One head's keys, under the config as given, and its values, without QJL."""

    def __init__(self, config: TurboQuantConfig) -> None:
        self.config = config
        self._key_codec = TurboQuant(config)
        self._value_codec = TurboQuant(
            TurboQuantConfig(
                config.dimension, config.bits, False, config.rotation, config.projection, config.codec, config.seed
            )
        )
        self._keys, self._values = _Growing(), _Growing()

    def __len__(self) -> int:
        return self._keys.count

    @property
    def nbytes(self) -> int:
        return sum(slab.nbytes for slab in (*self._keys.slabs, *self._values.slabs))

    def append(self, key: Vectors, value: Vectors) -> None:
        """Add one token [dimension], or several [tokens, dimension]."""
        keys, values = self._key_codec.compress(key), self._value_codec.compress(value)
        if len(keys) != len(values):
            raise ValueError(f"got {len(keys)} keys and {len(values)} values")
        self._keys.extend(keys)
        self._values.extend(values)

    def attention_scores(self, query: Vectors) -> Any:
        """The estimates of query . key, [..., tokens], before any scaling or softmax."""
        return _like(self._key_codec._scores(query, self._keys.slabs, len(self)), not isinstance(query, Tensor))

    def attend(self, query: Vectors) -> Any:
        """softmax(scores / sqrt(dimension)) @ values, in the query's shape."""
        if not len(self):
            raise ValueError("the cache is empty: append a key and a value first")
        scores, layout = self._key_codec._scores(query, self._keys.slabs, len(self)), self._value_codec.layout
        if not scores.numel():
            return _like(scores.new_empty(*scores.shape[:-1], layout.width), not isinstance(query, Tensor))
        weights = (scores / math.sqrt(layout.width)).softmax(-1).reshape(-1, len(self))
        sums = _backend(layout, scores.device).accumulate(layout, self._values.slabs, weights)
        out = self._value_codec._unrotate(sums).reshape(*scores.shape[:-1], layout.width)
        return _like(out, not isinstance(query, Tensor))
