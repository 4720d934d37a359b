"""The caches that the released code saved, and copies of any saved cache to damage."""

import json
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from transformers import AutoConfig

FOLDER = Path(__file__).parent / "data" / "released"
CASES = sorted(path.stem for path in FOLDER.glob("*.safetensors"))


def read(path):
    with safe_open(path, "pt") as file:
        return {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118


class Released:
    """One saved cache, with its config and what `probing` saw in it."""

    def __init__(self, case):
        self.path = FOLDER / f"{case}.safetensors"
        self.contents, metadata = read(self.path.with_suffix(".expected"))
        self.config = AutoConfig.for_model(**json.loads(metadata["config"]))
        self.max_cache_len, self.later_loss = (json.loads(metadata[name]) for name in ("max_cache_len", "later_loss"))


class Copy:
    """A saved cache's parts, to change and write elsewhere."""

    def __init__(self, path):
        self.tensors, self.metadata = read(path)
        self.header = json.loads(self.metadata.pop("cache"))

    def write(self, path):
        tensors = {name: tensor.contiguous().clone() for name, tensor in self.tensors.items()}
        save_file(tensors, path, {"cache": json.dumps(self.header), **self.metadata})
        return path
