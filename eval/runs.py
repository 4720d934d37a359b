"""A run's folder: settings, one file for each finished unit of work, results and a table."""

import json
import os
import platform
import re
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


class Run:
    """Running again with the same settings resumes. Under `accelerate launch`, processes share the work."""

    def __init__(self, folder: Path, settings: Row, device: str) -> None:
        self.folder, self.processes = folder, PartialState(cpu=device == "cpu")
        self.device = self.processes.device if device == "cuda" else torch.device(device)
        settings, file = json.loads(json.dumps(settings)), folder / "settings.json"
        with self.processes.main_process_first():
            if file.exists():
                earlier = json.loads(file.read_bytes()).get("settings", {})
                if changed := [key for key in settings | earlier if settings.get(key) != earlier.get(key)]:
                    raise ValueError(
                        f"{folder} holds a run with other settings ({', '.join(changed)}): choose another --output"
                    )
            elif any(folder.glob("results.*")):
                raise ValueError(f"{folder} holds results that this command did not write: choose another --output")
            else:
                folder.mkdir(parents=True, exist_ok=True)
                write_json(file, {"settings": settings, "versions": versions()})
            (folder / "predictions").mkdir(exist_ok=True)

    def complete(self, units: int, work: Callable[[int], Any], description: str) -> list[Any]:
        """Do the units that are not done yet. The main process gets all their results; others get none."""
        files = [self.folder / "predictions" / f"{unit:05}.json" for unit in range(units)]
        mine = range(self.processes.process_index, units, self.processes.num_processes)
        todo = [unit for unit in mine if not files[unit].exists()]
        quiet = not self.processes.is_main_process
        for unit in track(todo, description, console=Console(stderr=True), disable=quiet, auto_refresh=False):
            write_json(files[unit], work(unit))
        self.processes.wait_for_everyone()
        return [] if quiet else [json.loads(file.read_bytes()) for file in files]

    def publish(self, rows: list[Row], text: str) -> None:
        write_json(self.folder / "results.json", rows)
        (self.folder / "results.md").write_text(text + "\n", encoding="utf-8")
        print(f"{text}\n\nwritten to {self.folder}")
