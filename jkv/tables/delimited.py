"""Reads CSV and TSV. Every cell is text as it was typed, or None if it is empty."""

import csv
import functools
import io
import itertools
import logging
from collections.abc import Collection, Iterator
from typing import NamedTuple, TextIO

from jkv.errors import InvalidConfig
from jkv.tables.files import File
from jkv.tables.formats import HEAD_CHARS
from jkv.userfiles import MAX_LINE_CHARS, Line, check_decoded

log = logging.getLogger(__name__)

_MAX_TITLE_ROWS = 20


class Header(NamedTuple):
    names: list[str]
    lines: int  # up to its own end
    delimiter: str
    padded: bool  # whether a space follows each delimiter


def find_header(file: File, expected: Collection[str]) -> Header:
    """The first row that has the most of the `expected` names, under the delimiter that gives it them."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    with file.open_text() as text:
        head = text.read(HEAD_CHARS)
    check_decoded(file.name, head, 1)
    if not head.strip(',;|" \t\n'):
        raise InvalidConfig(f"{file.name} has no header")
    candidates = []
    for delimiter in ",\t;|" if file.suffix == ".csv" else "\t,;|":
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        rows = (names for cells in reader if (names := _trimmed([cell.strip() for cell in cells])))
        for index, names in enumerate(itertools.islice(rows, _MAX_TITLE_ROWS + 1)):
            rank = len(set(expected).intersection(names)), -index, len(names)
            candidates.append((rank, names, reader.line_num, delimiter))
    (_, titles, _), names, lines, delimiter = max(candidates, key=lambda candidate: candidate[0])
    if titles:
        log.warning("%s: the header is on line %d, so the lines above it are skipped", file.name, lines)
    line = head.split("\n")[lines - 1]
    padded = 0 < line.count(delimiter) == line.count(f"{delimiter} ")
    return Header(_as_names(names), lines, delimiter, padded)


def _as_names(cells: list[str]) -> list[str]:
    """pandas and R write a column of row labels with no name. It gets the one that pandas gives it."""
    return [cell.strip() or f"Unnamed: {i}" for i, cell in enumerate(cells)]


def read_csv(file: File, header: Header) -> Iterator[Line]:
    """Rows are numbered from 1, without the header and empty rows."""
    width, number, line, warned = len(header.names), 0, header.lines, False
    with file.open_text() as text:
        body = itertools.islice(_lines(file, text), header.lines, None)
        reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
        try:
            for written in reader:
                first, line, cells = line + 1, header.lines + reader.line_num, _trimmed(written)
                if line > first and not warned and (warned := _looks_like_rows(written, header)):
                    log.warning(
                        "%s: lines %d to %d are read as one row, since a quote opens a cell there; if they "
                        "are several rows, save the file with quotes around the cells that hold one",
                        *(file.name, first, line),
                    )
                # Joined files repeat their header. In a table of one column, that may be a real cell, and an
                # empty cell is written as "".
                if (cells or written == [""]) if width == 1 else (cells and _as_names(cells) != header.names):
                    number += 1
                    row = {name: cell or None for name, cell in zip(header.names, written, strict=False)}
                    error = None
                    if len(cells) > width:
                        error = (
                            f"it has {len(cells)} cells and the header has {width}; "
                            f"put quotes around a cell that holds {header.delimiter!r}"
                        )
                    yield Line(number, dict.fromkeys(header.names) | row, error)
        except csv.Error as error:
            raise InvalidConfig(
                f"{file.name}, line {line + 1}: {error}; a cell that starts with a quote must end with one, "
                "and have those inside it doubled"
            ) from None


def _looks_like_rows(cells: list[str], header: Header) -> bool:
    """Many programs write TSV with no quoting, and a text that starts with a quote then swallows rows."""
    if header.delimiter != "\t":
        return False
    tabs = {line.count("\t") for line in "\t".join(cells).split("\n")}
    return tabs == {len(header.names) - 1} != {0}


def _lines(file: File, text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(functools.partial(text.readline, MAX_LINE_CHARS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARS:
            raise InvalidConfig(f"{file.name}, line {number} has more than {MAX_LINE_CHARS} characters")
        check_decoded(file.name, line, number)
        yield line.removeprefix("\ufeff")


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that spreadsheets pad a row with."""
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]
