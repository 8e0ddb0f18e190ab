"""Tells a file's format from its content. Only CSV, which any text may be, needs a name that says so."""

import json
import re
from typing import Any, Literal

from jkv.errors import InvalidConfig
from jkv.tables.files import File

Format = Literal["JSONL", "JSON", "CSV", "Parquet"]

HEAD_CHARS = 2**16
_CSV_SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_OTHERS = {
    b"PK\x03\x04": "a zip archive or a workbook; unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook; save the sheet as CSV",
    b"ARROW1": "an Arrow file; save it as Parquet",
    b"version https://git-lfs": "a Git LFS pointer; run `git lfs pull`",
}


def format_of(file: File) -> Format | None:
    """None for a file with nothing in it."""
    with file.open() as stored:
        start = stored.read(32)
    if start.startswith(b"PAR1"):
        return "Parquet"
    for magic, what in _OTHERS.items():
        if start.startswith(magic):
            raise InvalidConfig(f"{file.name} is {what}")
    with file.open_text() as text:
        head = text.read(HEAD_CHARS).lstrip("\ufeff \t\n")
    if not head.strip():
        return None
    if file.suffix == ".json" and not re.search(r"\}\s*\n\{", head):
        _refuse_a_table_in_one_object(file, head)
    first, *others = lines = [line.strip() for line in head.split("\n") if line.strip()]
    # A JSONL file may start with a bad line, even one that is a list or half an object.
    if re.match(r"\[\s*[{\]]", head) and not (others and _loads(first) is not None):
        return "JSON"
    if re.match(r'\{\s*\n\s+"', head):
        return "JSON"
    if re.match(r'\{\s*"', head) or any(line[0] == "{" and _loads(line) for line in lines):
        return "JSONL"
    if file.suffix in _CSV_SUFFIXES:
        return "CSV"
    if head[0] == "{":
        return "JSONL"
    if file.suffix == ".json":
        raise InvalidConfig(
            f"{file.name} starts with {first[:20]!r}, and not with JSON objects or a list of them"
        )
    raise InvalidConfig(
        f"{file.name} is not JSONL, a JSON array or Parquet; CSV needs a name that ends in .csv or .tsv"
    )


def _refuse_a_table_in_one_object(file: File, head: str) -> None:
    """Read as one row, such a file would give one answer and no error."""
    request = _is_a_request(_loads(head))
    by_column = not request and re.match(r'\{\s*"[^"]*":\s*\{\s*"\d+":', head)
    if by_column or re.match(r'\{\s*"columns":\s*\[|\{\s*"schema":\s*\{\s*"fields"', head):
        raise InvalidConfig(f'{file.name} is one JSON object; have pandas write it with orient="records"')
    if not request and _has_a_list_for_each_column(head):
        raise InvalidConfig(f"{file.name} has a list for each column; save it as a list of rows")
    if wrapped := re.match(r'\{[^\[}]*"(data|rows|records|items)":\s*\[\s*\{', head):
        raise InvalidConfig(f"{file.name} has its rows under {wrapped[1]!r}; save that list by itself")


def _is_a_request(value: Any) -> bool:
    """Its other fields, such as `logit_bias`, may look like a table's columns."""
    match value:
        case {"prompt": str() | [int(), *_]} | {"messages": [dict(), *_]}:
            return True
    return False


def _has_a_list_for_each_column(head: str) -> bool:
    if not re.match(r'\{\s*"(?!prompt"|messages"|stop")[^"]*":\s*\[\s*[^{\s]', head):
        return False
    if (whole := _loads(head)) is None:
        return len(head) > HEAD_CHARS // 2  # too long to see whole
    return all(isinstance(column, list) for column in whole.values())


def _loads(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return None
