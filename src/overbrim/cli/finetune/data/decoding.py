"""Turns a file into text, a block at a time, so that the way it was saved makes no difference."""

from __future__ import annotations

import bz2
import codecs
import gzip
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from overbrim.cli.extras import require
from overbrim.cli.finetune.data.reading import Reading
from overbrim.errors import InvalidInput

BLOCK_BYTES = 1 << 20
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
# Nearly any bytes are valid Windows-1252, but Western text has neither the commonest UTF-8
# sequences nor whole words beyond ASCII.
_NOT_WESTERN = re.compile(
    rb"[\xc2\xc3\xd0\xd1][\x80-\xbf]|[\xe2-\xe8\xef][\x80-\xbf]{2}|[\x80-\xff]{4}"
)
_LINE_END = re.compile(r"\r{1,8}\n|\r")


def text_blocks(path: Path, reading: Reading) -> Iterator[str]:
    """Yield the file's text, with ``\\n`` for every kind of line end."""
    encoding, decoder = None, codecs.getincrementaldecoder("ascii")()
    line, held = 1, ""
    for raw, following in itertools.pairwise(itertools.chain(_byte_blocks(path), [b""])):
        # ASCII says nothing, so the first block with anything else settles the encoding.
        if encoding is None and (reading.encoding or b"\0" in raw or not raw.isascii()):
            encoding = _encoding(path, raw + following, reading)
            decoder = codecs.getincrementaldecoder(encoding)()
        try:
            if encoding == "cp1252" and not reading.encoding and (odd := _NOT_WESTERN.search(raw)):
                raw.decode()  # The first byte that is not UTF-8 is the one to show, if any.
                raise UnicodeDecodeError(encoding, raw, *odd.span(), "")
            text = held + decoder.decode(raw, not following)
        except UnicodeError as error:
            at = getattr(error, "start", 0)
            line += raw.count(b"\n", 0, at)
            raise InvalidInput(
                f"{path}, line {line}: the byte 0x{raw[at : at + 1].hex()} is not "
                f"{reading.encoding or 'UTF-8'} text, or the file is cut short. Save all of it as "
                "UTF-8, or name its encoding, as in --encoding cp1251."
            ) from error
        # The other half of a line end may be in the next block; DOS ends a file with Ctrl-Z.
        whole = text[:-8] + text[-8:].rstrip("\r") if following else text.removesuffix("\x1a")
        # Joining files leaves a byte-order mark at the start of each.
        held, text = text[len(whole) :], _LINE_END.sub("\n", whole).replace("\ufeff", "")
        line += text.partition("\0")[0].count("\n")
        if "\0" in text:
            raise InvalidInput(
                f"{path}, line {line}: there is a NUL character, so this is not plain text. Remove "
                "it, or name the file's encoding with --encoding."
            )
        if text:
            yield text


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


def _byte_blocks(path: Path) -> Iterator[bytes]:
    try:
        with COMPRESSED.get(path.suffix.lower(), open)(path, "rb") as file:
            for magic, what in _NOT_TEXT.items():
                if file.peek(len(magic)).startswith(magic):
                    raise InvalidInput(f"{path} is {what}.")
            yield from iter(lambda: file.read(BLOCK_BYTES), b"")
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInput(
            f"Cannot read the data file {path}: {cause}. Check that it is whole and readable."
        ) from error


def _encoding(path: Path, sample: bytes, reading: Reading) -> str:
    require("charset_normalizer", "Text beyond ASCII", "finetune")
    from charset_normalizer import from_bytes

    if len(sample) == 2 * BLOCK_BYTES:  # It must not end inside a character.
        ends = (
            end for end in range(len(sample) // 4 * 4, 0, -4) if sample[end - 2 : end].isascii()
        )
        sample = sample[: next(ends, 0)]
    # Without a zero byte to show for it, short Western text passes for Chinese in UTF-16.
    wide = ["utf_16_le", "utf_16_be"] * (sample.count(0) > max(1, len(sample) // 100))
    allowed = ["utf_16", "utf_32", *(wide or ["utf_8", "cp1252"])]
    # Data may be code or noise, so no text is too odd, and valid UTF-8 is UTF-8.
    matches = from_bytes(sample, cp_isolation=allowed, threshold=1e9, preemptive_behaviour=False)
    best = min(matches, key=lambda each: "utf_8" not in each.could_be_from_charset, default=None)
    if best is None or (reading.encoding and not best.bom):
        return reading.encoding or "utf_8"
    if reading.encoding or not (best.bom or best.encoding == "utf_8"):
        near = re.search(r".{0,10}[^\0-\x7f].{0,10}|$", str(best))
        reading.notes.add(
            f"{path} ({near[0]!r})" if near and near[0] else str(path),
            f"read as {best.encoding.replace('cp', 'Windows-').replace('_', '-')}"
            + (", as its first bytes say" if best.bom else "; if that is wrong, give --encoding"),
        )
    return best.encoding
