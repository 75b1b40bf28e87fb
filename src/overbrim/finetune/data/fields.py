"""One row's values, cleaned and counted as they are taken."""

from __future__ import annotations

import ast
import json
import math
import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from overbrim.errors import InvalidInput
from overbrim.finetune.data.reading import UNSEEN_SPACES, Reading, column_key, excerpt

_UNWRITABLE = re.compile("[\0\ud800-\udfff]")
_TRUTH = dict.fromkeys(("1", "1.0", "true", "yes"), True)
_TRUTH |= dict.fromkeys(("0", "0.0", "false", "no"), False)
# Keys of a record or a message, and the value with which each says "learn this".
_MARKS = dict.fromkeys(("weight", "loss_weight", "sample_weight", "loss_scale", "loss_mask"), True)
_MARKS |= dict.fromkeys(("train", "training", "trainable", "learn", "loss", "kto_tag"), True)
_MARKS |= {"masked": False}
_LABELS = dict.fromkeys(("good", "chosen", "accepted", "desirable", "correct", "positive"), True)
_LABELS |= dict.fromkeys(("bad", "rejected", "undesirable", "incorrect", "wrong", "-1"), False)


def truth(value: object) -> bool | None:
    """Return a yes or a no as JSON or a spreadsheet spells it, and None for anything else."""
    return _TRUTH.get(column_key(str(value))) if isinstance(value, str | int | float) else None


def is_filled(value: object) -> bool:
    """pandas writes a missing value as NaN."""
    return value not in (None, "", [], {}) and not (type(value) is float and math.isnan(value))


class Fields:
    def __init__(self, where: str, row: Mapping[str, Any], reading: Reading) -> None:
        self.where, self.reading, self._characters = where, reading, 0
        self.unused = self.keyed(row)

    def keyed(self, raw: Mapping[str, Any]) -> dict[str, Any]:
        found = {column_key(name): value for name, value in raw.items()}
        if len(found) < len(raw):
            raise self.refusal("two column names differ only in case or spaces. Rename one")
        for key in found.keys() & self.reading.ignore_columns:
            self.note(f"{excerpt(key)} is ignored, as --ignore-columns asks")
            del found[key]
        return found

    def note(self, what: str) -> None:
        self.reading.notes.add(self.where, what)

    def refusal(self, text: str) -> InvalidInput:
        return InvalidInput(f"{self.where}: {text}.")

    def unsupported(self, key: str, problem: str) -> InvalidInput:
        return self.refusal(
            f"{problem}. Change the data, or train without it by --ignore-columns {key}"
        )

    def take(self, *keys: str) -> Any:
        """Return the first of these columns that is filled."""
        return next((self.unused.pop(k) for k in keys if is_filled(self.unused.get(k))), None)

    def text(self, value: Any, name: str) -> str:
        if value is None:
            return ""
        value = str(value) if type(value) is int else getattr(value, "spelling", value)
        if not isinstance(value, str):
            raise self.refusal(f"{name} is {excerpt(value)}, which is not text. Make it a string")
        self._characters += len(value)
        if self._characters > self.reading.record_characters:
            raise self.reading.too_large(self.where)
        self._check_writable(value, name)
        text = unicodedata.normalize("NFC", value.replace("\r\n", "\n").removeprefix("\ufeff"))
        for pattern, what in UNSEEN_SPACES.items():
            if pattern.search(text):
                self.note(what)
        if text.strip(" ") not in (text, ""):
            self.note("spaces around a text are kept as they are")
        return text

    def _check_writable(self, text: str, name: str) -> None:
        if bad := _UNWRITABLE.search(text):
            kind = "a NUL character" if bad[0] == "\0" else "half of a character that was cut"
            raise self.refusal(f"{name} holds {bad[0]!a}, {kind}. Remove it")

    def parsed(self, value: Any, name: str, *, or_python: bool = False) -> Any:
        """A table's cell, or a call's arguments, can hold a structure only as JSON in a string.

        ``or_python`` also takes a Python literal, which is how pandas writes a list to CSV.
        """
        if not isinstance(value, str):
            return value
        if len(value) > self.reading.record_characters:
            raise self.reading.too_large(self.where)
        try:
            return json.loads(value) if value.strip() else None
        except (ValueError, RecursionError) as error:
            if or_python:
                with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    return ast.literal_eval(value.strip())
            raise self.refusal(f"{name} is not JSON ({error}). Write it as JSON") from None

    def structure(self, value: Any, name: str) -> Any:
        """Return a value that goes to the chat template whole, and so bypasses ``text``."""
        value = self.parsed(value, name)
        self._check_writable(json.dumps(value, ensure_ascii=False, default=str), name)
        return value

    def pop_marks(self, keyed: dict[str, Any], owner: str) -> bool | None:
        """Remove the keys that say whether to learn a record or a message. None if none does."""
        said = []
        for key in sorted(keyed.keys() & _MARKS.keys()):
            if is_filled(value := keyed.pop(key)):
                if (yes := truth(value)) is None:
                    problem = f"{owner} has {key} {excerpt(value)}, and only 0 and 1 are supported"
                    raise self.unsupported(key, problem)
                said.append(yes == _MARKS[key])
        return all(said) if said else None

    def pop_label(self, keyed: dict[str, Any], owner: str) -> bool | None:
        """Remove a label that calls a reply good or bad. One that names a topic stays."""
        value = keyed.get("label")
        good = _LABELS.get(column_key(str(value)), truth(value))
        if good is not None:
            del keyed["label"]
        elif is_filled(value) and re.fullmatch(r"[-+\d., ]+", str(value)):
            problem = f"{owner} has label {excerpt(value)}, which is neither good (1) nor bad (0)"
            raise self.unsupported("label", problem)
        return good
