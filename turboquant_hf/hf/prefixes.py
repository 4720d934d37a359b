"""The ids of a saved cache's tokens, and how far new ones may reuse them."""

import re
from typing import Any

import torch
from torch import Tensor

from turboquant_hf.hf.model import ModelFacts

_PLACEHOLDER = re.compile(r"(image|video|audio)_token_(id|index)")


def as_rows(ids: Any) -> Tensor:
    """[batch, tokens] on the CPU, from a tensor or a list of either shape."""
    rows = torch.atleast_2d(torch.as_tensor(ids, device="cpu"))
    if rows.dim() != 2 or (rows.numel() and (rows.is_floating_point() or rows.dtype == torch.bool)):
        raise ValueError(f"token ids are whole numbers, [batch, tokens], and these are {rows.dtype} {[*rows.shape]}")
    return rows.long()


def held_ids(ids: Any, batch: int, length: int) -> Tensor:
    """Those of a cache's tokens. There may be one more, since generate() never feeds the last that it returns."""
    rows = as_rows(ids)
    if len(rows) != batch or rows.shape[1] not in (length, length + 1):
        raise ValueError(f"input_ids is {[*rows.shape]}, and the cache holds {batch} rows of {length} tokens")
    return rows[:, :length].clone(memory_format=torch.contiguous_format)


def shared_length(held: Tensor, new: Tensor, model: ModelFacts) -> int:
    """In every row. An image's placeholders end it, since equal ids do not make equal images."""
    if len(new) != len(held):
        raise ValueError(f"the cache holds {len(held)} rows, and the new ids have {len(new)}")
    if model.changes_rope and (held.shape[1] > model.first_context) != (new.shape[1] > model.first_context):
        return 0
    fields = model.whole_config.to_dict().items()
    placeholders = held.new_tensor([x for name, x in fields if _PLACEHOLDER.fullmatch(name) and x is not None])
    most = max(min(held.shape[1], new.shape[1] - 1), 0)
    is_same = (held[:, :most] == new[:, :most]) & ~torch.isin(held[:, :most], placeholders)
    return int(is_same.all(0).cumprod(0).sum())
