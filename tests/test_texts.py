"""The texts that evaluations read."""

import json

import pyarrow
import pytest
from pyarrow import parquet

from turboquant_hf.eval.texts import read_text

ROWS = ['één, "twee"\ndrie', "NA", "007", "2024-01-01"]
TEXT = "\n\n".join(ROWS)
CSV = 'id,Text\n1,"één, ""twee""\ndrie"\n2,NA\n\n  \n3,007\n4,\n5,2024-01-01\n,\n'
FILES = {
    "txt": TEXT,
    "jsonl": "\n".join(json.dumps({"Text": row}, ensure_ascii=False) for row in [*ROWS, None]) + "\n\n",
    "json": json.dumps([{"text": row} for row in ROWS], indent=1),
    "csv": CSV,
    "tsv": CSV.replace(",", "\t").replace("één\t", "één,"),
}


@pytest.mark.parametrize("suffix", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline", "case"), [("utf-8", "\n", str.lower), ("utf-8-sig", "\r\n", str.upper)]
)
def test_files_as_users_save_them(tmp_path, suffix, encoding, newline, case):
    (file := tmp_path / f"a.{case(suffix)}").write_text(FILES[suffix], encoding, newline=newline)
    assert read_text(file, "") == TEXT


@pytest.mark.parametrize("stem", ["log[1]", "log?", "l*", "log1::x"])
def test_a_name_is_never_a_pattern(tmp_path, stem):
    for name in (stem, "log1"):
        (tmp_path / f"{name}.jsonl").write_text(json.dumps({"text": name}))
        (tmp_path / f"{name}.csv").write_text(f"text\n{name}")
        with (tmp_path / f"{name}.parquet").open("wb") as file:
            parquet.write_table(pyarrow.table({"text": [name]}), file)
    assert {read_text(tmp_path / f"{stem}.{suffix}", "") for suffix in ("jsonl", "csv", "parquet")} == {stem}


def test_a_cell_may_hold_a_book(tmp_path):
    (tmp_path / "a.csv").write_text(f"text\n{'word ' * 10**5}")
    assert read_text(tmp_path / "a.csv", "") == "word " * 10**5


def test_a_data_set_in_a_folder(tmp_path):
    for name in ("set1", "set[1]"):
        (tmp_path / name).mkdir()
        parquet.write_table(pyarrow.table({"text": ROWS}), tmp_path / name / "test.parquet")
    assert read_text(None, str(tmp_path / "set1")) == TEXT
    with pytest.raises(ValueError, match=r"cannot read data set .*--text FILE"):
        read_text(None, str(tmp_path / "set1"), split="absent")
    with pytest.raises(ValueError, match="for a pattern"):
        read_text(None, str(tmp_path / "set[1]"))


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        *((f"a.{suffix}", b"\n", "holds no text") for suffix in FILES),
        ("a.jsonl", b"", "holds no text"),
        ("a.jsonl", b'{"text": "a"}\n{"text": }', "line 2"),
        ("a.jsonl", b'{"text": 1}', "'text' is not text"),
        ("a.jsonl", b'{"body": "a"}', "no column 'text'.*body"),
        ("a.jsonl", b"3", "must be an object"),
        pytest.param("a.json", b"[" * 10**5, "Stack overflow", id="deep"),
        ("a.csv", b"id;text\n1;a", "no column 'text'.*id;text.*separated by ','"),
        ("a.csv", b"text,text\na,b", "2 columns named 'text'"),
        ("a.csv", b"text\none\ntwo, three", "line 3: 2 cells, and the header has 1"),
        ("a.csv", b'text\n"one\ntwo', "line 3: .*quotes"),
        ("a.csv", "text\néén".encode("cp1252"), "not UTF-8"),
        ("a.txt", "one".encode("utf-16-le"), "NUL characters"),
        ("a.parquet", b"", "Parquet"),
    ],
)
def test_errors_name_the_file_and_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        read_text(tmp_path / name, "")
