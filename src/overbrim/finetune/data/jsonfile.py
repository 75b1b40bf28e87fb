"""Reads JSON Lines, or a JSON array of any length, one value at a time.

Python's parser does the work. Arrow's turns text that looks like a date into a timestamp, and the
streaming parsers read a string of any length before they yield it and do not count lines.
"""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from overbrim.errors import InvalidInput
from overbrim.finetune.data.decoding import text_blocks
from overbrim.finetune.data.reading import Reading, excerpt

_VISIBLE = re.compile(r"\S")


class Spelled(float):
    """A number that remembers its spelling: an answer of 1.50 must not become 1.5."""

    __slots__ = ("spelling",)  # A record may hold a million of them.

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


def json_rows(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
    cursor, in_array = _Cursor(path, reading), False
    while cursor.peek():
        if cursor.take("]" if in_array else "["):
            in_array = not in_array
        else:
            yield cursor.value()
        cursor.take(",")
    if in_array:
        raise InvalidInput(
            f"{cursor.where()}: the file ends inside its array, so it was cut short. Export or "
            "copy it again."
        )


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(repeated, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {excerpt(repeated)} appears twice")
    return found


class _Cursor:
    """A window on the text, which reaches past the largest record allowed."""

    def __init__(self, path: Path, reading: Reading) -> None:
        self._path, self._reading = path, reading
        self._blocks = text_blocks(path, reading)
        self._parser = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_float=Spelled)
        self._text, self._at, self._line, self._ended = "", 0, 1, False

    def where(self, lines_on: int = 0) -> str:
        return f"{self._path}, line {self._line + lines_on}"

    def peek(self) -> str:
        """Return the next character that is not white space, or nothing at the end."""
        while True:
            found = _VISIBLE.search(self._text, self._at)
            self._advance(found.start() if found else len(self._text))
            if found or self._ended:
                return found[0] if found else ""
            self._fill()

    def take(self, sign: str) -> bool:
        found = self.peek() == sign
        self._at += found
        return found

    def value(self) -> tuple[str, Any]:
        self._fill()
        where, limit = self.where(), self._at + self._reading.record_characters
        try:
            value, end = self._parser.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            endless = error.msg.startswith("Unterminated") and len(self._text) > limit
            if endless or error.pos > limit:
                raise self._reading.too_large(where) from None
            lines_on = self._text.count("\n", self._at, error.pos)
            begun = f" in the record that starts on line {self._line}" if lines_on else ""
            near = self._text[max(self._at, error.pos - 20) : error.pos + 20]
            raise InvalidInput(
                f"{self.where(lines_on)}: this is not JSON{begun} "
                f"({error.msg.removesuffix(' at')}, near {near!r}). Correct or remove it."
            ) from None
        except (ValueError, RecursionError) as error:
            raise InvalidInput(f"{where}: {error}. Correct or remove the record.") from None
        if end > limit:
            raise self._reading.too_large(where)
        self._advance(end)
        return where, value

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fill(self) -> None:
        # The margin keeps an escape or a word that the window cuts beyond the limit.
        wanted = self._reading.record_characters + 16
        # No more than a block beyond that, since parsed values take many times their text's size.
        while len(self._text) - self._at <= wanted and not self._ended:
            block = next(self._blocks, "")
            self._text, self._at, self._ended = self._text[self._at :] + block, 0, not block
