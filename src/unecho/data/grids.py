"""Tables that are rows of cells under a header: CSV and its relatives, and sheets."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from unecho.data.cells import MOST_CHARACTERS, shown
from unecho.data.columns import Columns, Record
from unecho.data.sources import read_text, require_few_rows, require_few_values
from unecho.errors import UnechoError, excerpt

HEADER_SEARCH = 50  # rows of titles and notes that may stand above the header
_SEPARATORS = ",;\t|"
_LINE = re.compile(r"[^\r\n]++(?:\r\n?|\n)?|\r\n?|\n")  # io.StringIO would copy the text at 4 bytes a letter
_MOST_COLUMNS = 20_000

type Grid = Iterable[Sequence[Any]]


class Header(NamedTuple):
    """A row that may be the header. The least is the likeliest."""

    lacking: int
    unlikeness: tuple[int, int]
    number: int
    cells: Sequence[Any]


def find_header(grid: Grid, columns: Columns) -> Header:
    candidates = []
    for number, cells in enumerate(islice(grid, HEADER_SEARCH), 1):
        names = {columns.name(shown(cell)) for cell in cells[:_MOST_COLUMNS]} - {""}
        unlikeness = -len(names & columns.known), -min(len(names), 2)
        candidates.append(Header(len(columns.missing(names)), unlikeness, number, cells))
    return min(candidates, default=Header(len(columns.missing([])), (0, 0), 0, []))


def grid_records(grid: Grid, name: str, columns: Columns) -> Iterator[Record]:
    rows = iter(grid)
    top = list(islice(rows, HEADER_SEARCH))
    header = find_header(top, columns)
    titles = [shown(cell) for cell in header.cells[:_MOST_COLUMNS]]
    columns.require(titles, name)
    names = columns.names(titles, f"{name}, row {header.number}")
    width = len(names)
    for number, cells in enumerate(chain(top[header.number :], rows), header.number + 1):
        if not _has_text(cells) or _repeats(cells, names, columns):
            continue
        place = f"{name}, row {number}"
        if len(cells) > width and _has_text(cells[width:]):
            raise UnechoError(
                f"{place} has more cells than the header ({excerpt(''.join(map(shown, cells[width:])))}). "
                "Quote text that holds the separator."
            )
        require_few_values(name, number * width)
        values = dict(zip_longest(names, cells[:width]))
        values.pop("", None)  # pandas' index
        yield Record(place, values)


def _has_text(cells: Sequence[Any]) -> bool:
    """The fence that ends a block pasted from Markdown is none."""
    return any(cell is not None and str(cell).strip() not in ("", "```") for cell in cells)


def _repeats(cells: Sequence[Any], names: list[str], columns: Columns) -> bool:
    """Files that were put end to end repeat their header."""
    typed = (str(cell or "").lstrip("\ufeff") for cell in chain(cells, [""]))
    return all(columns.name(cell) == name for name, cell in zip(names, typed, strict=False) if name)


def delimited_records(path: Path, columns: Columns) -> Iterator[Record]:
    text = read_text(path)
    if re.match(r'\s*+\[?\s*+\{\s*+"', text):
        raise UnechoError(f"{path} holds JSON. Give it a name that ends in .json or .jsonl.")
    require_few_values(path, max(map(text.count, _SEPARATORS + "\r\n")))
    dialect: dict[str, Any] = {"skipinitialspace": not columns.verbatim}
    limit = csv.field_size_limit(MOST_CHARACTERS)
    try:
        dialect["delimiter"] = min(
            _SEPARATORS, key=lambda each: find_header(_readable(text, delimiter=each, **dialect), columns)[:2]
        )
        if dialect["delimiter"] == "\t" and _quotes_are_text(text, columns, **dialect):
            dialect["quoting"] = csv.QUOTE_NONE
        if text.count("\n") > columns.most_rows:  # counting is far quicker than reading
            filled = sum(map(any, _readable(text, **dialect)))
            require_few_rows(path, filled - HEADER_SEARCH, columns.most_rows)
        yield from grid_records(_checked(text, path, **dialect), str(path), columns)
    finally:
        csv.field_size_limit(limit)


def _rows(text: str, **dialect: Any) -> Iterator[list[str]]:
    return csv.reader((line[0] for line in _LINE.finditer(text)), **dialect)


def _readable(text: str, **dialect: Any) -> Iterator[list[str]]:
    with suppress(csv.Error):
        yield from _rows(text, **dialect)


def _checked(text: str, path: Path, **dialect: Any) -> Iterator[list[str]]:
    number = 1
    try:
        for cells in _rows(text, strict=True, **dialect):
            yield cells
            number += 1
    except csv.Error as error:
        cause = f"a cell is over {MOST_CHARACTERS:,} characters" if "field limit" in str(error) else error
        raise UnechoError(f"{path}, row {number}: {cause}. Check its quotation marks.") from None


def _quotes_are_text(text: str, columns: Columns, **dialect: Any) -> bool:
    """Tab-separated files seldom quote. Take it that this one does not, if quoting would spoil its rows."""
    if '"' not in text:
        return False
    try:
        quoted = [len(cells) for cells in _rows(text, strict=True, **dialect) if cells]
    except csv.Error:
        return True
    plain = [len(cells) for cells in _readable(text, quoting=csv.QUOTE_NONE, **dialect) if cells]
    width = len(find_header(_readable(text, **dialect), columns).cells)
    return plain != quoted and len(plain) - plain.count(width) <= len(quoted) - quoted.count(width)
