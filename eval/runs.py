"""A run's folder: settings, one file for each finished unit of work, results and a table."""

import hashlib
import json
import os
import platform
import re
import shutil
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from rich.console import Console
from rich.progress import track
from tabulate import tabulate

from turboquant_hf import __version__

Row = dict[str, Any]


def versions() -> dict[str, str]:
    packages = {name: version(name) for name in ("torch", "transformers", "numba")}
    return {"python": platform.python_version(), "turboquant_hf": __version__, **packages}


def write_json(path: Path, value: Any) -> None:
    """An interruption leaves the file whole or absent."""
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps(value, indent=1), encoding="utf-8")
    draft.replace(path)


def _as_text(cell: Any) -> Any:
    """A cell that Markdown shows as it is."""
    return re.sub(r"([\\|*_`<>\[\]&$~])", r"\\\1", " ".join(cell.split())) if isinstance(cell, str) else cell


def markdown(rows: list[Row], columns: dict[str, str] | None = None) -> str:
    """A table of the rows' `columns`, each given with its format."""
    columns = columns or dict.fromkeys((key for row in rows for key in row), ".4g")

    def cell(value: Any, form: str) -> str:
        if isinstance(value, bool | str | None):
            return "" if value is None else _as_text(str(value))
        return f"{value:,}" if isinstance(value, int) else format(value, form)

    cells = [[cell(row.get(key), form) for key, form in columns.items()] for row in rows]
    return tabulate(cells, [key.replace("_", " ") for key in columns], "github", disable_numparse=True)


def _holds(folder: Path, settings: Row) -> bool:
    """Whether the folder holds this very run. Anything else that the run would overwrite is refused."""
    if not any(any(folder.glob(name)) for name in ("settings.json", "predictions/*", "results.*")):
        return False
    try:
        earlier = dict(json.loads((folder / "settings.json").read_bytes())["settings"])
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        raise ValueError(f"{folder} holds files that this command did not write: choose another --output") from None
    if changed := [key for key in settings | earlier if settings.get(key) != earlier.get(key)]:
        raise ValueError(f"{folder} holds a run with other settings ({', '.join(changed)}): choose another --output")
    return True


class Run:
    """Running again with the same settings resumes. Under `accelerate launch`, processes share the work.

    A run works in a subfolder named after its settings, and takes the folder only once every unit is
    done. So one that fails keeps its units, and stands in no other's way.
    """

    def __init__(self, folder: Path, settings: Row, device: str) -> None:
        self.folder, self.processes = folder, PartialState(cpu=device == "cpu")
        self.device = self.processes.device if device == "cuda" else torch.device(device)
        text = json.dumps(settings, sort_keys=True)
        self.settings, digest = json.loads(text), hashlib.sha256(text.encode()).hexdigest()[:12]
        with self.processes.main_process_first():
            self.workplace = folder if _holds(folder, self.settings) else folder / f"unfinished-{digest}"
            self.predictions = self.workplace / "predictions"
            self.predictions.mkdir(parents=True, exist_ok=True)
            if not (file := self.workplace / "settings.json").exists():
                write_json(file, {"settings": settings, "versions": versions()})

    def complete(self, units: int, work: Callable[[int], Any], description: str) -> list[Any]:
        """Do the units that are not done yet. The main process gets all their results; others get none."""
        files = [self.predictions / f"{unit:05}.json" for unit in range(units)]
        mine = range(self.processes.process_index, units, self.processes.num_processes)
        todo = [unit for unit in mine if not files[unit].exists()]
        quiet = not self.processes.is_main_process
        for unit in track(todo, description, console=Console(stderr=True), disable=quiet, auto_refresh=False):
            write_json(files[unit], work(unit))
        self.processes.wait_for_everyone()
        if quiet:
            return []
        done = [json.loads(file.read_bytes()) for file in files]
        if not _holds(self.folder, self.settings):  # another run may have finished there meanwhile
            for name in ("settings.json", "predictions"):
                (self.workplace / name).replace(self.folder / name)
            shutil.rmtree(self.workplace)
        return done

    def publish(self, rows: list[Row], text: str) -> None:
        write_json(self.folder / "results.json", rows)
        (self.folder / "results.md").write_text(text + "\n", encoding="utf-8")
        print(f"{text}\n\nwritten to {self.folder}")
