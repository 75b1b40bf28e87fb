"""Reads a table as spreadsheets save it: any separator, and anything above the header.

Python's parser does the work rather than Arrow's, which takes the rest of a file for one cell
after a quote that is never closed, and counts rows where people count lines. Dialect sniffers
expect a table to start on the first line, so the header's names choose the separator.
"""

from __future__ import annotations

import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from overbrim.errors import InvalidInput
from overbrim.finetune.data.decoding import text_lines
from overbrim.finetune.data.reading import Reading, column_key, excerpt
from overbrim.finetune.data.records import find_shape, wanted_columns

_SEPARATORS = ",;\t|"
_HEADER_LINES = 50
_QUOTING = "Put a cell that holds a separator or a quote in quotes, and double the quotes inside."


def csv_rows(path: Path, reading: Reading) -> Iterator[tuple[str, dict[str, str]]]:
    lines = text_lines(path, reading)
    top: list[str] = []
    for line in lines:
        top.append(line)
        if len(top) == _HEADER_LINES or sum(map(len, top)) > reading.record_characters:
            break
    if not any(map(str.strip, top)):
        return
    above, separator, names = _find_header(path, top, reading)
    _note_preamble(path, top[:above], reading)
    keys = [column_key(name) for name in names]
    if repeated := [key for key in keys if key and keys.count(key) > 1]:
        raise InvalidInput(
            f"{path}, line {above + 1}: two columns are named {repeated[0]!r}. Rename one."
        )
    width = max(index for index, key in enumerate(keys) if key) + 1
    # With one column nothing needs separating, and a comma is part of the text.
    separator = separator if len(names) > 1 else "\0"
    body = itertools.chain(top[above + 1 :], lines)
    for where, cells in _parse(path, body, above + 2, separator, reading):
        if not any(map(str.strip, cells)):
            continue
        if len(cells) < width or any(map(str.strip, cells[width:])):
            raise InvalidInput(
                f"{where}: the row has {len(cells)} cell{'s' * (len(cells) > 1)}, and the header "
                f"on line {above + 1} names {width}. {_QUOTING} Remove a row that is not data."
            )
        if width > 1 and all(column_key(a) == b for a, b in zip(cells, keys, strict=False)):
            reading.notes.add(where, "skipped a repeat of the header")
            continue
        # Text of several lines keeps its indentation.
        trimmed = [cell if "\n" in cell else cell.strip(" ") for cell in cells]
        if trimmed != cells:
            reading.notes.add(where, "trimmed the spaces around a cell")
        named = zip(names, trimmed, strict=False)
        yield where, {name: cell for name, cell in named if name.strip()}


def _parse(
    path: Path, lines: Iterator[str], first_line: int, separator: str, reading: Reading
) -> Iterator[tuple[str, list[str]]]:
    where, characters = "", 0

    def within_limit() -> Iterator[str]:
        nonlocal characters
        for line in lines:
            if (characters := characters + len(line)) > reading.record_characters:
                raise reading.too_large(where)
            yield line

    rows = csv.reader(within_limit(), delimiter=separator, skipinitialspace=True, strict=True)
    while True:
        where, characters = f"{path}, line {first_line + rows.line_num}", 0
        # The limit is the whole process's, so it is ours only while a row is read.
        usual = csv.field_size_limit(reading.record_characters)
        try:
            cells = next(rows, None)
        except csv.Error as error:
            unclosed = "end of data" in str(error)
            cause = "a quote is never closed" if unclosed else "a cell goes on after its quotes"
            raise InvalidInput(f"{where}: {cause}. {_QUOTING}") from None
        finally:
            csv.field_size_limit(usual)
        if cells is None:
            return
        yield where, cells


def _find_header(path: Path, top: Sequence[str], reading: Reading) -> tuple[int, str, list[str]]:
    """Return the first line that names the most columns to train on: a title may be "Text"."""
    found = []
    for (index, line), separator in itertools.product(enumerate(top), _SEPARATORS):
        names = next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True), [])
        if shape := find_shape({column_key(name) for name in names}, reading):
            found.append((len(shape), (index, separator, names)))
    if not found:
        index, line = next((index, line) for index, line in enumerate(top) if line.strip())
        raise InvalidInput(
            f"{path}, line {index + 1}: neither {excerpt(line.strip())} nor another of the first "
            f"{_HEADER_LINES} lines is a header with the columns needed. {wanted_columns(reading)}"
        )
    return max(found, key=lambda each: each[0])[1]


def _note_preamble(path: Path, lines: Sequence[str], reading: Reading) -> None:
    for number, line in enumerate(lines, 1):
        if line.startswith("```"):
            raise InvalidInput(
                f"{path}, line {number}: this is a Markdown code fence. Remove it, and the one at "
                "the end."
            )
        if line.strip(f"{_SEPARATORS} \n"):
            where = f"{path}, line {number} ({excerpt(line.strip())})"
            reading.notes.add(where, "skipped a line above the header")
