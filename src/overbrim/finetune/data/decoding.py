"""Turns a file into text, a block at a time. Legacy code pages are never guessed."""

from __future__ import annotations

import bz2
import codecs
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from overbrim.errors import InvalidInput
from overbrim.finetune.data.reading import Reading

BLOCK_CHARACTERS = 1 << 20
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Office document. Unpack it, or save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text",
    b"{\\rtf": "rich text. Save it as plain text",
    b"\x1f\x8b": "compressed. End its name in .gz, or unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
_FIX = "Save the file as UTF-8. If all data files have one other encoding, give --encoding"
# Bad bytes decode to a lone surrogate, which no valid text holds, so the error can name their line.
_BAD_BYTES = "\ud800"
codecs.register_error(__name__, lambda error: (_BAD_BYTES, error.end))  # type: ignore[attr-defined]


def text_blocks(path: Path, reading: Reading) -> Iterator[str]:
    """Yield the file's text, with ``\\n`` for every kind of line end."""
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as raw:
            encoding = _encoding(path, raw.peek(64), reading)
            with io.TextIOWrapper(raw, encoding, errors=__name__) as file:
                yield from _checked_blocks(path, file)
    except UnicodeError as error:
        raise InvalidInput(f"{path}: {error}. {_FIX}, such as utf-16-le.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(
            f"Cannot read {path}: {cause}. Check that it is whole and readable."
        ) from error


def text_lines(path: Path, reading: Reading) -> Iterator[str]:
    rest, count = "", 0
    for block in text_blocks(path, reading):
        *whole, rest = (rest + block).split("\n")
        yield from (f"{line}\n" for line in whole)
        count += len(whole)
        if len(rest) > reading.record_characters:
            raise reading.too_large(f"{path}, line {count + 1}")
    if rest:
        yield rest


def _encoding(path: Path, start: bytes, reading: Reading) -> str:
    for magic, what in _NOT_TEXT.items():
        if start.startswith(magic):
            raise InvalidInput(f"{path} is {what}.")
    # Goes by a byte-order mark, or by the zero bytes of UTF-16 and UTF-32. Otherwise UTF-8.
    found = json.detect_encoding(start)
    has_mark = found in ("utf-8-sig", "utf-16", "utf-32")
    if reading.encoding and not has_mark:
        return reading.encoding
    if reading.encoding or not (has_mark or found == "utf-8"):
        reading.notes.add(str(path), f"read as {found}, as its first bytes say")
    return found


def _checked_blocks(path: Path, file: io.TextIOWrapper) -> Iterator[str]:
    line = 1
    problems = {
        _BAD_BYTES: f"this is not {file.encoding} text, or is cut short. {_FIX}, such as cp1252",
        "\0": "there is a NUL character. Remove it, or give an encoding: --encoding utf-16-le",
    }
    while text := file.read(BLOCK_CHARACTERS):
        for character, problem in problems.items():
            if (at := text.find(character)) >= 0:
                *above, before = text[:at].split("\n")
                after = f" (after {before[-20:]!r})" if before else ""
                raise InvalidInput(f"{path}, line {line + len(above)}{after}: {problem}.")
        line += text.count("\n")
        # Joining files leaves a byte-order mark at the start of each, and Ctrl-Z at the very end.
        text = text.removesuffix("\x1a") if len(text) < BLOCK_CHARACTERS else text
        if text := text.replace("\ufeff", ""):
            yield text
