"""The text to evaluate on, from a local file or a data set."""

import csv
import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

_NOT_SPACE, _WILDCARD = re.compile(r"\S"), re.compile(r"[*?\[]")


def _position(names: Sequence[str], column: str) -> int:
    """Of the column with this name, or failing that with this name in other letter case."""
    found = [i for i, name in enumerate(names) if name == column]
    found = found or [i for i, name in enumerate(names) if name.strip().lower() == column.lower()]
    if not found:
        raise ValueError(f"it has no column {column!r}: pass --column with one of {list(names)}")
    if len(found) > 1:
        raise ValueError(f"it has {len(found)} columns named {column!r}: rename all but one")
    return found[0]


def _decoded(path: Path) -> str:
    text = path.read_text(encoding="utf-8-sig")
    if "\0" in text:
        raise ValueError("it has NUL characters, as UTF-16 and binary files do: save it as UTF-8 text")
    return text


def _json_cells(path: Path, column: str) -> Iterator[Any]:
    """From objects, or lists of them, that follow one another."""
    text, decoder, end, rows = _decoded(path), json.JSONDecoder(), 0, []
    while start := _NOT_SPACE.search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        rows += value if isinstance(value, list) else [value]
    if not all(isinstance(row, dict) for row in rows):
        raise ValueError(f'each row must be an object, such as {{"{column}": "..."}}')
    if names := list(dict.fromkeys(name for row in rows for name in row)):
        name = names[_position(names, column)]
        yield from (row.get(name) for row in rows)


def _delimited_cells(dialect: str, path: Path, column: str) -> Iterator[str]:
    text = _decoded(path)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # a cell may hold a whole document
    reader = csv.reader(io.StringIO(text), dialect, strict=True)
    rows = (row for row in reader if any(map(str.strip, row)))
    try:
        if header := next(rows, None):
            position = _position(header, column)
            for row in rows:
                if len(row) != len(header):
                    raise ValueError(f"{len(row)} cells, and the header has {len(header)}")
                yield from filter(None, [row[position]])
    except (csv.Error, ValueError) as error:
        form = f"a header, then rows of cells separated by {reader.dialect.delimiter!r}, with quotes closed"
        raise ValueError(f"line {reader.line_num}: {error} (expected {form})") from None


def _parquet_cells(path: Path, column: str) -> list[Any]:
    from pyarrow import parquet  # of the eval extra, which plain text does not need

    with path.open("rb") as file:
        table = parquet.ParquetFile(file).read()
    return table.column(_position(table.column_names, column)).to_pylist()


def _dataset_cells(dataset: str, split: str, column: str) -> Iterable[Any]:
    import datasets  # slow to import, and files need none of it

    name, _, subset = dataset.partition(":")
    if _WILDCARD.search(path := os.path.realpath(name) if os.path.exists(name) else name):
        raise ValueError(f"the datasets library would take {path} for a pattern: rename it, or pass --text FILE")
    datasets.disable_progress_bars()
    try:
        rows = datasets.load_dataset(name, subset or None, split=split)
    except Exception as error:  # the hub, Arrow and fsspec share no narrower base
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"{cause}; check it, or pass a local text with --text FILE") from None
    return rows[rows.column_names[_position(rows.column_names, column)]]


_READERS: dict[str, Callable[[Path, str], Iterable[Any]]] = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), _json_cells),
    ".csv": partial(_delimited_cells, "excel"),
    ".tsv": partial(_delimited_cells, "excel-tab"),
    ".parquet": _parquet_cells,
}


def read_text(file: "str | os.PathLike[str] | None", dataset: str, split: str = "test", column: str = "text") -> str:
    """A local text or table, or else a data set given as NAME or NAME:SUBSET. Blank lines join the rows."""
    if file is not None and not os.path.isfile(file):
        raise ValueError(f"no such file: {file}; check the path given to --text")
    try:
        if file is None:
            cells = _dataset_cells(dataset, split, column)
        elif reader := _READERS.get(Path(file).suffix.lower()):
            cells = reader(Path(file), column)
        else:
            cells = [_decoded(Path(file))]
        texts = [cell for cell in cells if cell is not None]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(f"column {column!r} is not text: pass another with --column")
        if not any(map(str.strip, texts)):
            raise ValueError("it holds no text")
        return "\n\n".join(texts)
    except UnicodeError:
        raise ValueError(f"{file or dataset} is not UTF-8 text: save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {file or f'data set {dataset}'}: {error}") from None
