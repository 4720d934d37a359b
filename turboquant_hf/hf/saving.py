"""Saved caches: one safetensors file, whose format docs/saved-caches.md defines."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from transformers.cache_utils import LinearAttentionLayer

from turboquant_hf.hf.layer import PackedLayer
from turboquant_hf.hf.model import ModelFacts
from turboquant_hf.hf.report import held_tensors
from turboquant_hf.hf.restoring import INPUT_IDS, SavedCache
from turboquant_hf.recipe import Recipe
from turboquant_hf.storage.pool import bookkeeping
from turboquant_hf.storage.saved import format_1, format_2
from turboquant_hf.storage.saved.header import Header, Layer, either
from turboquant_hf.storage.saved.reading import dtype_name

FORMAT = "turboquant_hf.cache"
VERSION = 2
_READERS: dict[str, Any] = {"1": format_1, "2": format_2}


def _describe_layer(layer: Any, tensors: dict[str, Tensor]) -> dict[str, Any]:
    facts = {}
    if isinstance(layer, PackedLayer):
        layer.settle()
        facts = format_2.write_layer(layer.sequences, tensors).model_dump(exclude_unset=True)
    elif type(layer) is not LinearAttentionLayer and any(x.dim() for x in held_tensors(vars(layer))):
        raise ValueError(f"cannot save this model's cache: the format has no place for a {type(layer).__name__}")
    if isinstance(layer, LinearAttentionLayer):
        used = (i for i, is_used in layer.has_previous_state.items() if is_used)
        states = {f"conv.{i}": layer.conv_states[i][..., -layer.conv_kernel_size[i] :] for i in used}
        states |= {f"recurrent.{i}": state for i, state in layer.recurrent_states.items() if state is not None}
        # Configs give these sizes under too many names for a reader to check them there.
        facts["states"] = {name: {"dtype": dtype_name(x.dtype), "shape": x.shape} for name, x in states.items()}
        tensors |= {name: x.detach().clone() for name, x in states.items()}
    return facts


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    """A draft to write, which then takes the place of `path`, with the mode that writing in place would leave."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".saving-") as folder:
        draft = Path(folder) / "draft"
        # A new file shows what the umask allows. `os.umask` reads it only by setting it, for every thread.
        draft.touch()
        mode = (path if path.is_file() else draft).stat().st_mode
        yield draft
        with draft.open("rb+") as file:
            # safetensors makes its files private. File systems that have no modes may refuse to set one.
            if draft.stat().st_mode != mode:
                draft.chmod(mode)
            os.fsync(file.fileno())
        draft.replace(path)


def save(
    path: "str | os.PathLike[str]",
    layers: list[Any],
    model: ModelFacts,
    recipe: Recipe,
    max_cache_len: int | None,
    input_ids: Tensor | None,
) -> None:
    header: dict[str, Any] = {"model": model.identity, "max_cache_len": max_cache_len, "layers": []}
    header["recipe"] = {**recipe.settings(), "name": recipe.name}
    tensors = {} if input_ids is None else {INPUT_IDS: input_ids}
    for index, layer in enumerate(layers):
        own: dict[str, Tensor] = {}
        header["layers"].append(_describe_layer(layer, own))
        tensors |= {f"layers.{index}.{name}": tensor.cpu().contiguous() for name, tensor in own.items()}
    with _replacing(Path(path)) as draft:
        save_file(tensors, draft, {"format": FORMAT, "version": str(VERSION), "cache": json.dumps(header)})


def _read_header(metadata: dict[str, str], model: ModelFacts) -> Header[Any]:
    if metadata.get("format") != FORMAT:
        raise ValueError("it is not a saved TurboQuantCache")
    version = metadata.get("version", "")
    if version.isdecimal() and int(version) > VERSION:
        raise ValueError(f"its format version {version} is newer than {VERSION}; upgrade turboquant_hf")
    if version not in _READERS:
        raise ValueError(f"its header is damaged: {version!r} is no format version")
    entry: Any = Annotated[Layer, either("length", _READERS[version].AttentionLayer, Layer)]
    header = Header[entry].parse(metadata.get("cache", ""))
    for name, ours in model.identity.items():
        theirs = header.model.get(name)
        if None not in (ours, theirs) and ours != theirs:
            raise ValueError(f"it is another model's cache: its {name} is {theirs!r}, and this model's is {ours!r}")
    return header


@contextmanager
def opened(path: "str | os.PathLike[str]", model: ModelFacts, device: torch.device) -> Iterator[SavedCache]:
    """Open a saved cache for `model`. Whatever goes wrong inside the block is reported with the path."""
    try:
        with safe_open(path, "pt") as file, bookkeeping(device):
            header = _read_header(metadata := file.metadata() or {}, model)
            yield SavedCache(file, header, _READERS[metadata["version"]].read_layer, model, device)
    except SafetensorError as error:
        raise ValueError(f"cannot load {path}: it is truncated or damaged ({error})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
