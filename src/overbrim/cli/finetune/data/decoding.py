"""Turns a file into text, a block at a time, so that the way it was saved makes no difference."""

from __future__ import annotations

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from overbrim.cli.finetune.data.reading import Reading
from overbrim.errors import InvalidInput

BLOCK_BYTES = 1 << 20
COMPRESSED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}

# UTF-32 comes first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a ZIP archive or an Office document. Unpack it, or save it as CSV or text",
    b"\xd0\xcf\x11\xe0": "an Office document. Save it as CSV or text",
    b"%PDF-": "a PDF. Extract its text",
    b"{\\rtf": "rich text. Save it as plain text",
    b"\x1f\x8b": "compressed. End its name in .gz, or unpack it",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard. Unpack it",
    b"version https://git-lfs": "a Git LFS pointer. Fetch the data with `git lfs pull`",
}
# Western text has neither the commonest UTF-8 sequences nor whole words beyond ASCII.
_NOT_WESTERN = re.compile(
    rb"[\xc2\xc3\xd0\xd1][\x80-\xbf]|[\xe2-\xe8\xef][\x80-\xbf]{2}|[\x80-\xff]{4}"
    rb"|[\x81\x8d\x8f\x90\x9d]"
)
_LINE_END = re.compile(r"\r+\n|\r")


def check_encoding(name: str) -> None:
    try:
        "".encode(name)
    except (LookupError, UnicodeError) as error:
        raise InvalidInput(
            f"--encoding {name} is not a text encoding. Try utf-8, utf-16 or cp1252."
        ) from error


def text_blocks(path: Path, reading: Reading) -> Iterator[str]:
    """Yield the file's text, with ``\\n`` for every kind of line end."""
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
            raw = file.read(BLOCK_BYTES)
            decoder = _Decoder(path, raw, reading)
            while raw:
                following = file.read(BLOCK_BYTES)
                if text := decoder.decode(raw, final=not following):
                    yield text
                raw = following
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(
            f"Cannot read the data file {path}: {cause}. Check that it is whole and readable."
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


class _Decoder:
    def __init__(self, path: Path, start: bytes, reading: Reading) -> None:
        for magic, what in _NOT_TEXT.items():
            if start.startswith(magic):
                raise InvalidInput(f"{path} is {what}.")
        self._path, self._notes = path, reading.notes
        named = reading.encoding and codecs.lookup(reading.encoding).name
        marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
        if (
            marked
            and named
            and not named.startswith(marked.removesuffix("-le").removesuffix("-be"))
        ):
            self._notes.add(str(path), f"read as {marked}, as its first bytes say, not as {named}")
        known = marked or named or _unmarked_utf16(start)
        self._use(known or "utf-8")
        # ASCII says nothing, so the first other character settles it.
        self._undecided, self._guessed = known is None, False
        self._line, self._held = 1, ""

    def _use(self, encoding: str) -> None:
        self._encoding, self._codec = encoding, codecs.getincrementaldecoder(encoding)()

    def decode(self, raw: bytes, *, final: bool) -> str:
        text = self._held + self._characters(raw, final)
        # The other half of a line end may be in the next block; DOS ends a file with Ctrl-Z.
        whole = text.removesuffix("\x1a") if final else text.rstrip("\r")
        self._held = text[len(whole) :]
        # Joining files leaves a byte-order mark at the start of each.
        text = (_LINE_END.sub("\n", whole) if "\r" in whole else whole).replace("\ufeff", "")
        if "\0" in text:
            line = self._line + text.count("\n", 0, text.index("\0"))
            raise InvalidInput(
                f"{self._path}, line {line}: there is a NUL character, so this is not plain text. "
                "Remove it, or name the file's encoding with --encoding."
            )
        self._line += text.count("\n")
        return text

    def _characters(self, raw: bytes, final: bool) -> str:
        if self._guessed and (sign := _NOT_WESTERN.search(raw)):
            raise self._refusal(raw, sign.start())
        try:
            text = self._codec.decode(raw, final)
        except UnicodeDecodeError as error:
            raw = bytes(error.object)
            if not self._undecided or b"\0" in raw or _NOT_WESTERN.search(raw):
                raise self._refusal(raw, error.start) from error
            self._use("cp1252")
            self._guessed = True
            text = self._codec.decode(raw, final)
            sample = text[max(0, error.start - 10) : error.start + 10]
            self._notes.add(
                f"{self._path}, line {self._line_at(raw, error.start)} ({sample!r})",
                "not UTF-8, so read as Windows-1252; if that looks wrong, give --encoding",
            )
        except UnicodeError as error:
            raise InvalidInput(
                f"{self._path}, line {self._line}: this is not {self._encoding} text ({error}). "
                "Name another --encoding, such as utf-16-le."
            ) from error
        self._undecided &= text.isascii()
        return text

    def _line_at(self, raw: bytes, offset: int) -> int:
        before = self._held + raw[:offset].decode(self._encoding, "replace")
        return self._line + _LINE_END.sub("\n", before).count("\n")

    def _refusal(self, raw: bytes, offset: int) -> InvalidInput:
        return InvalidInput(
            f"{self._path}, line {self._line_at(raw, offset)}: the byte {raw[offset]:#04x} is not "
            f"{self._encoding} text. Save the whole file as UTF-8, or name its encoding, as in "
            "--encoding cp1251."
        )


def _unmarked_utf16(start: bytes) -> str | None:
    """It shows in the zero half of each space, digit and Latin letter."""
    even, odd = start[:4096:2].count(0), start[1:4096:2].count(0)
    if max(even, odd) > max(1, 10 * min(even, odd), len(start[:4096]) / 40):
        return "utf-16-be" if even > odd else "utf-16-le"
    return None
