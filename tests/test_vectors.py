"""The published methods on plain vectors."""

import numpy as np
import pytest
import torch
from helpers import DEVICE, error
from torch.nn.functional import normalize

from turboquant_hf import TurboQuant, TurboQuantConfig, TurboQuantKVCache, run_self_test

MSE = {1: 0.363, 2: 0.117, 3: 0.0345, 4: 0.0095}
PRODUCT_ERROR = {1: 0.571, 2: 0.185, 3: 0.054, 4: 0.015}


def quantizer(dimension=128, bits=3, qjl=True, **options):
    return TurboQuant(TurboQuantConfig(dimension, bits, qjl, **options))


def unit_vectors(kind, width):
    x = {
        "gaussian": torch.randn(512, width),
        "skewed": torch.randn(512, width).mul(2).exp(),
        "one-hot": torch.eye(width)[:512],
    }
    return normalize(x[kind], dim=1).to(DEVICE)


@pytest.mark.parametrize("bits", MSE)
@pytest.mark.parametrize("kind", ["gaussian", "skewed", "one-hot"])
@pytest.mark.parametrize(
    ("width", "options"),
    [(128, {}), (400, {"rotation": "hadamard", "projection": "rademacher"}), (512, {"rotation": "hadamard"})],
)
def test_distortion_is_the_papers(bits, kind, width, options):
    x, queries, results = unit_vectors(kind, width), unit_vectors("gaussian", width), []
    for seed in range(4):
        tq = quantizer(width, bits, seed=seed, **options)
        packed = tq.compress(x)
        product_error = (tq.inner_product(queries, packed) - queries @ x.T).square().mean() * width
        results.append([float((tq.decompress(packed) - x).square().sum(1).mean()), float(product_error)])
    mse, product_error = np.mean(results, 0)
    assert mse == pytest.approx(MSE[bits], rel=0.05) and product_error == pytest.approx(PRODUCT_ERROR[bits], rel=0.05)
    assert 4**-bits < mse < 2.73 * 4**-bits


@pytest.mark.parametrize("projection", ["gaussian", "rademacher"])
def test_qjl_is_unbiased_and_the_plain_estimate_is_not(projection):
    x = normalize(torch.randn(64), dim=0)
    query = x + 0.1 * torch.randn(64)

    def z_score(qjl):
        draws = (quantizer(64, 2, qjl, projection=projection, seed=seed) for seed in range(400))
        errors = np.array([float(tq.inner_product(query, tq.compress(x)) - query @ x) for tq in draws])
        return abs(errors.mean()) / errors.std() * len(errors) ** 0.5

    assert z_score(True) < 3.3 and z_score(False) > 20


@pytest.mark.parametrize("width", [1, 2, 17, 100])
@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 130)])
@pytest.mark.parametrize("codec", ["scalar", "polar"])
def test_any_shape_as_arrays_or_tensors(width, shape, codec):
    tq, x = quantizer(width, 7, codec=codec), torch.randn(*shape, width).double()
    restored, products = (tq.decompress(tq.compress(x.numpy())), tq.inner_product(np.ones((4, width)), tq.compress(x)))
    assert isinstance(restored, np.ndarray) and torch.equal(torch.from_numpy(restored), tq.decompress(tq.compress(x)))
    np.testing.assert_allclose(restored, x, atol=0.25)
    np.testing.assert_allclose(products, x.sum(-1).expand(4, *shape), atol=0.1 * width**0.5 + 0.1)


@pytest.mark.parametrize("codec", ["scalar", "polar"])
def test_zero_tiny_and_huge_vectors(codec):
    tq, x = quantizer(codec=codec), torch.randn(4, 128) * torch.tensor([0, 1e-30, 1, 1e30])[:, None]
    restored = tq.decompress(tq.compress(x))
    assert not restored[0].any() and all(error(restored[i], x[i]) < 0.25 for i in (1, 2, 3))


def test_polar_sizes_and_what_its_error_signs_buy():
    x = unit_vectors("skewed", 128)
    keys, values = quantizer(codec="polar"), quantizer(qjl=False, codec="polar")
    assert (keys.compress(x[0]).nbytes, values.compress(x).nbytes) == (68, 52 * len(x))
    assert error(values.decompress(values.compress(x)), x) ** 2 == pytest.approx(MSE[3], rel=0.1)
    assert error(keys.decompress(keys.compress(x)), x) ** 2 < 0.45 * MSE[3]


def test_compression_ratio_counts_the_bytes_held():
    x = torch.randn(300, 128)
    assert quantizer().compression_ratio() == x.half().nbytes / quantizer().compress(x).nbytes == 256 / 68


def test_the_kv_cache_matches_the_vector_interface():
    config, keys, values, query = (TurboQuantConfig(64), torch.randn(400, 64), torch.randn(400, 64), torch.randn(3, 64))
    cache, plain = TurboQuantKVCache(config), quantizer(64, qjl=False)
    for part in (0, 1, slice(2, 300), slice(300, 384), slice(384, 400)):
        cache.append(keys[part], values[part])
    scores = TurboQuant(config).inner_product(query, TurboQuant(config).compress(keys))
    assert len(cache) == 400 and error(cache.attention_scores(query), scores) < 1e-2
    assert error(cache.attend(query), (scores / 8).softmax(-1) @ plain.decompress(plain.compress(values))) < 1e-2
    assert cache.attend(query[0].numpy()).shape == (64,)
    with pytest.raises(ValueError, match="finite"):
        cache.append(keys[0], values[0] * torch.inf)
    assert len(cache) == 400


@pytest.mark.parametrize("shape", [(0,), (2, 0)])
@pytest.mark.parametrize("ones", [torch.ones, np.ones])
def test_empty_batches_in_the_kv_cache(shape, ones):
    cache, nothing = TurboQuantKVCache(TurboQuantConfig(20)), ones((*shape, 20))
    cache.append(nothing, nothing)
    assert (len(cache), cache.nbytes, cache.attention_scores(ones(20)).shape) == (0, 0, (0,))
    cache.append(ones((3, 20)), ones((3, 20)))
    cache.append(nothing, nothing)
    assert cache.attention_scores(nothing).shape == (*shape, 3)
    assert cache.attend(nothing).shape == nothing.shape and cache.attend(nothing).dtype == cache.attend(ones(20)).dtype


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: quantizer().compress(torch.ones(64)), "width 128"),
        (lambda: quantizer().compress(np.full(128, np.nan)), "finite"),
        (
            lambda: quantizer().inner_product(np.full(128, np.inf), quantizer().compress(np.ones(128))),
            "queries must be finite",
        ),
        (lambda: quantizer(bits=0), "bits must be a whole number from 1 to 8"),
        (lambda: quantizer(bits=9), "bits must be"),
        (lambda: quantizer(dimension=10**5), "needs rotation='hadamard'"),
        (lambda: quantizer(rotation="qr"), "rotation must be"),
        (lambda: quantizer(seed=1).decompress(quantizer().compress(torch.ones(128))), "another config"),
        (lambda: TurboQuantKVCache(TurboQuantConfig(8)).attend(torch.ones(8)), "empty"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_self_test():
    result = run_self_test()
    assert result["mse"] == pytest.approx(MSE[3], rel=0.05) and result["cosine_similarity"] > 0.98
    assert result["inner_product_correlation"] > 0.99 and abs(result["inner_product_bias"]) < 0.004
