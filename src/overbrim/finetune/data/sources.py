"""What DATA names: a file, a folder of files, or a data set on the Hub."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from overbrim.errors import InvalidInput
from overbrim.finetune.data import arrow_rows
from overbrim.finetune.data.csvfile import csv_rows
from overbrim.finetune.data.decoding import COMPRESSED, text_blocks
from overbrim.finetune.data.jsonfile import json_rows
from overbrim.finetune.data.reading import UNSEEN_SPACES, Reading
from overbrim.finetune.data.records import Document, Record, interpret
from overbrim.platform.extras import require

_READERS = {"json": json_rows, "csv": csv_rows, "parquet": arrow_rows.parquet_rows}
_FORMATS = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".csv": "csv", ".tsv": "csv"}
_FORMATS |= {".parquet": "parquet", ".pq": "parquet"}
_FORMATS |= dict.fromkeys((".txt", ".text", ".md", ".rst"), "text")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ABOUT_THE_DATA = re.compile(r"(readme|licen[sc]e|dataset_infos?)(\.|$)", re.IGNORECASE)
_EVALUATION = {"test", "validation", "valid", "val", "dev", "eval"}
_LIKE_RECORDS = {
    "json": re.compile(r'\s*\[?\s*\{\s*"'),
    "csv": re.compile(
        r'(.*[,;\t])?"?(prompt|query|text|messages)"?[,;\t]"?\w+"?([,;\t].*)?\n', re.I
    ),
}


def python_documentation() -> str:
    from pydoc_data.topics import topics

    # Many topics repeat one another, which would put held-out text among the training text.
    paragraphs = "\n\n".join(topics.values()).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


class Data:
    """Finds the files at once, so that a mistyped path shows before anything slow."""

    def __init__(self, name: str | None, split: str | None, reading: Reading) -> None:
        self.name = "Python's documentation" if name is None else name
        self._split, self._reading = split, reading
        self._files: list[Path] = []
        self._data_set: str | None = None
        if name is not None:
            self._locate(os.path.expanduser(name))
        self._formats = {_format(path, reading) or "text" for path in self._files}
        if "parquet" in self._formats:
            require("pyarrow", "Parquet", "finetune")
        if self._data_set is not None:
            require("datasets", f"The data set {name}", "finetune")

    def files(self) -> set[Path]:
        return {path.resolve() for path in self._files}

    def applicable_options(self) -> set[str]:
        """Return the options of ``Reading`` that make a difference to this data."""
        if self._data_set is not None:
            return {"columns", "ignore_columns", "subset"}
        options = {"format"} if self._formats else set()
        if self._formats - {"parquet"}:
            options.add("encoding")
        return options | {"columns", "ignore_columns"} if self._formats - {"text"} else options

    def records(self) -> Iterator[Record]:
        if self._data_set is not None:
            rows = arrow_rows.data_set_rows(self._data_set, self._split or "train", self._reading)
            yield from self._interpret(rows)
        elif not self._files:
            yield Document(self.name, [python_documentation()])
        for path in self._files:
            records = self._file_records(path)
            if (first := next(records, None)) is None:
                self._reading.notes.add(str(path), "the file is empty, or has no whole record")
            else:
                yield from itertools.chain([first], records)

    def _interpret(self, rows: Iterable[tuple[str, Any]]) -> Iterator[Record]:
        for where, row in rows:
            yield from interpret(where, row, self._reading)

    def _file_records(self, path: Path) -> Iterator[Record]:
        if reader := _READERS.get(_format(path, self._reading) or "text"):
            yield from self._interpret(reader(path, self._reading))
            return
        blocks = itertools.dropwhile(str.isspace, self._noting_spaces(path))
        if first := next(blocks, ""):
            for kind, start in _LIKE_RECORDS.items():
                if self._reading.format is None and start.match(first[:1000]):
                    hint = f"read as plain text; if it holds records, give --format {kind}"
                    self._reading.notes.add(str(path), hint)
            yield Document(str(path), itertools.chain([first], blocks))

    def _noting_spaces(self, path: Path) -> Iterator[str]:
        line, unseen = 1, dict(UNSEEN_SPACES)
        for block in text_blocks(path, self._reading):
            for pattern in list(unseen):
                if found := pattern.search(block):
                    number = line + block.count("\n", 0, found.start())
                    self._reading.notes.add(f"{path}, line {number}", unseen.pop(pattern))
            line += block.count("\n")
            yield block

    def _locate(self, name: str) -> None:
        path = Path(name)
        if os.path.isdir(name):
            if arrow_rows.is_saved_data_set(path) or arrow_rows.has_data_set_card(path):
                self._data_set = name
            else:
                self._files = self._choose_split(path, self._list(path))
        elif os.path.exists(name):
            if self._split is not None:
                raise InvalidInput(
                    f"{name} is one file, so it has no split {self._split!r}. Give a folder, or "
                    "another file as --eval-data."
                )
            self._files = [path]
        elif _HUB_NAME.fullmatch(name) and not (_format(path, Reading()) or path.parent.is_dir()):
            self._data_set = name
        else:
            raise InvalidInput(
                f"Cannot read the data {name}: No such file or folder. Check the path; a data set "
                "on the Hub is named OWNER/NAME."
            )

    def _list(self, folder: Path) -> list[Path]:
        def refuse(error: OSError) -> None:
            raise InvalidInput(f"Cannot list {error.filename}: {error.strerror}. Check its access.")

        files, seen = [], set()
        for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
            # Links may form a loop.
            again = os.path.realpath(parent) in seen
            seen.add(os.path.realpath(parent))
            hidden = (".", "__MACOSX", "~$")
            folders[:] = [] if again else sorted(n for n in folders if not n.startswith(hidden))
            for name in [] if again else sorted(n for n in names if not n.startswith(hidden)):
                path = Path(parent, name)
                if _ABOUT_THE_DATA.match(name) or not _format(path, self._reading):
                    self._reading.notes.add(str(path), "skipped a file that is not named as data")
                else:
                    files.append(path)
        if not files:
            raise InvalidInput(
                f"The folder {folder} has no data file. Their names end in {', '.join(_FORMATS)}; "
                "for other names, give --format."
            )
        return files

    def _choose_split(self, folder: Path, files: list[Path]) -> list[Path]:
        def named(words: set[str]) -> list[Path]:
            return [path for path in files if words & _words(str(path.relative_to(folder)))]

        if self._split is not None:
            if chosen := named({self._split.lower()}):
                return chosen
            raise InvalidInput(
                f"No file in {folder} has the word {self._split!r} in its path, so there is no "
                "such split. Correct --split or --eval-split."
            )
        training = set(named({"train", "training"}))
        others = set(named(_EVALUATION)) - training if training else set()
        for path in sorted(others):
            self._reading.notes.add(str(path), "not trained on, since it is named for evaluation")
        return [path for path in files if path not in others]


def _words(name: str) -> set[str]:
    return {*re.findall(r"[a-z]+", name.lower()), *re.findall(r"\w+", name.lower())}


def _format(path: Path, reading: Reading) -> str | None:
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSED else path
    return reading.format or _FORMATS.get(inner.suffix.lower())
