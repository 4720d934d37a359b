"""Masks that hide more than padding, and attention that takes no mask."""

import pytest
import torch
from helpers import DEVICE, FINE, against_exact, attend, error, feed, one_layer, randn, random_tokens, tiny_model
from torch.nn.functional import scaled_dot_product_attention as sdpa
from transformers import modeling_flash_attention_utils as flash

from turboquant_hf import TurboQuantCache


def block_causal(sizes):
    document = torch.arange(len(sizes), device=DEVICE).repeat_interleave(torch.tensor(sizes, device=DEVICE))
    return (document[:, None] == document).tril()


def eager(cache, keys, values, query, mask):
    keys, values = cache.update(keys, values, 0)
    logits = query @ keys.transpose(2, 3) * query.shape[3] ** -0.5
    return logits.masked_fill(~mask, torch.finfo(logits.dtype).min).softmax(-1) @ values


def additive(cache, keys, values, query, mask):
    return attend(cache, keys, values, query, torch.where(mask, 0.0, torch.finfo(torch.float32).min))


def biased(tokens):
    """Keys, values and queries. The keys are far from zero, so a page without its mean is lost."""
    vectors = randn(3, 1, 2, tokens, 32)
    vectors[0] += 20 * randn(32)
    return vectors


@pytest.mark.parametrize("call", [attend, additive, eager])
@pytest.mark.parametrize("pieces", [[700], [200, 500], [200, *[1] * 500]], ids=["one prompt", "two", "decoded"])
def test_a_document_that_is_hidden_when_packed_keeps_its_sinks_and_its_fit(call, pieces):
    vectors, mask = biased(701), block_causal([200, 500, 1])
    mask[-1, :200] = True
    cache, start = TurboQuantCache(one_layer(32), "default"), 0
    for size in [*pieces, 1]:
        out = call(cache, *vectors[..., start : start + size, :], mask[start : start + size, : start + size])
        start += size
    assert 0 < error(out, sdpa(vectors[2, ..., -1:, :], vectors[0], vectors[1], mask[-1:])) < 0.3
    assert torch.equal(cache.layers[0].keys[:, :, :4], vectors[0, :, :, :4])


@pytest.mark.parametrize("call", [attend, eager])
def test_every_document_has_its_first_token_pinned(call):
    vectors, cache = biased(1600), TurboQuantCache(one_layer(32), "default")
    call(cache, *vectors, block_causal([40] * 40))
    assert torch.equal(cache.layers[0].keys[:, :, ::40], vectors[0, :, :, ::40]) and cache.layer_reports()[0].packed


@pytest.mark.parametrize("hidden", [slice(128, 384), slice(0, 600)], ids=["whole pages", "everything"])
def test_tokens_that_no_query_has_seen_can_be_shown_later(hidden):
    vectors, mask = biased(601), block_causal([600])
    mask[:, hidden] = False
    cache = TurboQuantCache(one_layer(32), "default")
    attend(cache, *vectors[..., :-1, :], mask)
    assert 0 < error(attend(cache, *vectors[..., -1:, :]), sdpa(vectors[2, ..., -1:, :], *vectors[:2])) < 0.3


@pytest.mark.parametrize("call", [attend, additive, eager])
def test_what_padding_holds_changes_nothing(call):
    vectors, mask, outputs = biased(801), block_causal([801]), []
    mask[:, :200] = False
    for _ in range(2):
        vectors[..., :200, :] = 5 * randn(3, 1, 2, 200, 32)
        cache = TurboQuantCache(one_layer(32), "default")
        call(cache, *vectors[..., :-1, :], mask[:-1, :-1])
        outputs.append(call(cache, *vectors[..., -1:, :], mask[-1:]))
    assert torch.equal(*outputs)


def test_nor_how_triton_rounds(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TURBOQUANT_BACKEND", "triton")
    test_what_padding_holds_changes_nothing(attend)


def flash_kernel(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1)):
    """Flash-attention's contract: tokens before heads, and the last query aligned with the last key."""
    mask = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device).tril(k.shape[1] - q.shape[1])
    if window_size[0] >= 0:
        mask = mask.triu(k.shape[1] - q.shape[1] - window_size[0])
    return sdpa(*(x.transpose(1, 2) for x in (q, k, v)), mask, scale=softmax_scale, enable_gqa=True).transpose(1, 2)


def ragged_flash_kernel(
    q,
    k,
    v,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    softmax_scale=None,
    causal=False,
    window_size=(-1, -1),
):
    rows = (
        x[None].split(ends.diff().tolist(), 1) for x, ends in ((q, cu_seqlens_q), (k, cu_seqlens_k), (v, cu_seqlens_k))
    )
    return torch.cat([flash_kernel(*row, 0, softmax_scale, causal, window_size)[0] for row in zip(*rows, strict=True)])


@pytest.fixture
def flash_model(monkeypatch, request):
    """transformers' own flash-attention wrapper, over those kernels."""
    monkeypatch.setattr(flash, "_loaded_implementation", None)
    monkeypatch.setattr(
        flash,
        "_lazy_imports",
        lambda *_, **__: (flash_kernel, ragged_flash_kernel, None, flash._pad_input, flash._unpad_input),
    )
    model = tiny_model("mistral", dtype=torch.float16, sliding_window=getattr(request, "param", None))
    model.config._attn_implementation = "flash_attention_2"
    return model


@pytest.mark.parametrize("flash_model", [None, 400], indirect=True)
@pytest.mark.parametrize("padding", [None, 150])
def test_flash_attention_with_max_cache_len(flash_model, padding):
    mask = padding and (torch.arange(503, device=DEVICE) >= torch.tensor([[0], [padding]], device=DEVICE)).long()
    difference, cache = against_exact(flash_model, random_tokens(2, 503), [500, 1, 2], mask=mask, max_cache_len=1000)
    assert 0 < difference < 0.03 and not cache.is_compileable


def test_flash_attention_refuses_a_preallocated_cache_whose_config_hides_it(flash_model):
    config = type(flash_model.config).from_dict(flash_model.config.to_dict())
    with pytest.raises(ValueError, match=r"model\.config"):
        feed(flash_model, random_tokens(1, 8), TurboQuantCache(config, FINE, max_cache_len=1000), [8])


def test_flex_attention_with_max_cache_len_and_padding():
    model = tiny_model(attention="flex_attention")
    mask = (torch.arange(402, device=DEVICE) >= torch.tensor([[0], [150]], device=DEVICE)).long()
    with torch.compiler.set_stance("force_eager"):
        difference, _ = against_exact(model, random_tokens(2, 402), [400, 1, 1], mask=mask, max_cache_len=512)
    assert 0 < difference < 0.03


def test_a_saved_cache_remembers_its_documents(tmp_path):
    vectors, mask, cache = biased(1100), block_causal([300, 300, 20, 480]), TurboQuantCache(one_layer(32), "default")
    attend(cache, *vectors[..., :630, :], mask[:630, :630])
    cache.save(tmp_path / "cache")
    loaded = TurboQuantCache.load(tmp_path / "cache", one_layer(32), device=DEVICE)
    for each in (cache, loaded):
        attend(each, *vectors[..., 630:, :], mask[630:])
    assert torch.equal(loaded.layers[0].keys, cache.layers[0].keys)
    assert torch.equal(loaded.layers[0].keys[:, :, [0, 300, 600, 620]], vectors[0, :, :, [0, 300, 600, 620]])


def test_one_rows_documents_change_no_other_row():
    vectors, document, found = randn(2, 2, 400, 32), torch.arange(400, device=DEVICE) // 40, []
    causal = torch.ones(400, 400, dtype=torch.bool, device=DEVICE).tril()
    for second in (causal, causal & (document[:, None] == document)):
        attend(cache := TurboQuantCache(one_layer(32)), vectors, vectors, mask=torch.stack([causal, second])[:, None])
        found.append(cache.layers[0].keys[0])
    assert torch.equal(*found) and 0 < error(found[0], vectors[0]) < 0.3


@pytest.mark.parametrize(("width", "is_grouped"), [(64, True), (320, False)])
def test_a_first_prompt_gives_sdpa_grouped_heads_only_where_flash_attention_takes_them(monkeypatch, width, is_grouped):
    calls, (keys, query) = [], (randn(1, heads, 40, width) for heads in (2, 4))
    monkeypatch.setattr(
        "turboquant_hf.hf.call.scaled_dot_product_attention", lambda *args, **kw: calls.append(kw) or sdpa(*args, **kw)
    )
    out = attend(TurboQuantCache(one_layer(width, group=2)), keys, keys, query)
    assert [call["enable_gqa"] for call in calls] == [is_grouped]
    assert error(out, sdpa(query, keys, keys, is_causal=True, enable_gqa=True)) < 1e-5
