"""What every reader shares: the user's choices, and the notes on what was not taken as it came."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, field

from overbrim.errors import InvalidInput

RECORD_CHARACTERS = 4_000_000
_MOST_NOTES = 20
# These change the tokens unseen, but may be meant: Markdown breaks a line with trailing spaces.
UNSEEN_SPACES = {
    re.compile("\xa0"): "no-break spaces are kept as they are",
    re.compile(" \n"): "spaces at the end of a line are kept as they are",
}


class Notes:
    """Counts each kind of event, so that a million odd rows make one line."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._first: dict[str, str] = {}

    def add(self, where: str, what: str) -> None:
        self._counts[what] += 1
        self._first.setdefault(what, where)

    def lines(self) -> list[str]:
        return [
            f"{self._first[what]}{f' and {count - 1:,} more' if count > 1 else ''}: {what}."
            for what, count in self._counts.items()
        ]

    def count(self, *starts: str) -> int:
        """Return the number of events whose description starts so."""
        return sum(count for what, count in self._counts.items() if what.startswith(starts))

    def summary(self) -> str:
        return " ".join(self.lines()[:_MOST_NOTES])


@dataclass(kw_only=True)
class Reading:
    format: str | None = None
    encoding: str | None = None
    columns: tuple[str, ...] = ()
    ignore_columns: frozenset[str] = frozenset()
    subset: str | None = None
    record_characters: int = RECORD_CHARACTERS
    # Read as releases before 0.3 did, since a run that began then must keep its tokens. Set before
    # anything is read or rendered, once the checkpoint to resume has been opened.
    legacy: bool = False
    notes: Notes = field(default_factory=Notes)

    def __post_init__(self) -> None:
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, UnicodeError) as error:
            raise InvalidInput(
                f"--encoding {self.encoding} is not a text encoding. Try utf-8, utf-16 or cp1252."
            ) from error

    def too_large(self, where: str) -> InvalidInput:
        return InvalidInput(
            f"{where}: the record has more than {self.record_characters:,} characters. Look for a "
            "quote that is never closed, split the record, or raise --max-record-chars."
        )


def column_key(name: str) -> str:
    return unicodedata.normalize("NFC", name.strip().casefold())


def excerpt(value: object) -> str:
    text = repr(value[:60] if isinstance(value, str) else value)
    return text if len(text) <= 60 else f"{text[:57]}..."
