"""What a row of any format means: a document, a prompt with its completion, or a conversation."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from overbrim.cli.finetune.data.reading import UNSEEN_SPACES, Reading, excerpt
from overbrim.errors import InvalidInput

# A row takes the first of these that it has.
_SHAPES = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("text",),
)
_ROLES = {"system", "developer", "user", "assistant", "tool"}
_OTHER_NAMES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_UNWRITABLE = re.compile("[\0\ud800-\udfff]")

Message = dict[str, Any]


@dataclass(frozen=True)
class Document:
    where: str
    blocks: Iterable[str]


@dataclass(frozen=True)
class Pair:
    where: str
    prompt: str
    completion: str
    system: str = ""


@dataclass(frozen=True)
class Conversation:
    where: str
    messages: list[Message]
    tools: Any = None
    # Replies before this message belong to the prompt.
    first_trained: int = 0


Record = Document | Pair | Conversation


def column_key(name: str) -> str:
    return name.strip().casefold()


def _shapes(reading: Reading) -> tuple[tuple[str, ...], ...]:
    return (tuple(map(column_key, reading.columns)),) if reading.columns else _SHAPES


def find_shape(keys: Container[str], reading: Reading) -> tuple[str, ...] | None:
    return next((shape for shape in _shapes(reading) if all(key in keys for key in shape)), None)


def wanted_columns(reading: Reading) -> str:
    if reading.columns:
        return f"--columns asks for {' and '.join(reading.columns)}: check the spelling."
    return (
        "A record needs text, or prompt and completion, or messages. Name other columns with "
        "--columns NAME or --columns PROMPT,COMPLETION."
    )


def interpret(where: str, row: Any, reading: Reading) -> Iterator[Record]:
    """Yield the row's record: none if it is empty, and several if it only wraps a list of rows."""
    if isinstance(row, str) and not reading.columns:
        row = {"text": row}
    if not isinstance(row, Mapping):
        raise InvalidInput(
            f"{where}: the record is {excerpt(row)}, not an object. {wanted_columns(reading)}"
        )
    fields = _Fields(where, row, reading)
    # Where rows of several shapes share a table, each has nulls in the others' columns.
    filled = {key for key, value in fields.unused.items() if value not in (None, "")}
    shape = find_shape(filled, reading) or find_shape(fields.unused, reading)
    if shape is None:
        for number, inner in enumerate(_wrapped_rows(where, row, reading), 1):
            yield from interpret(f"{where}, record {number}", inner, reading)
        return
    record = _record(shape, fields)
    for key in sorted(fields.unused.keys() & filled):
        reading.notes.add(where, f"the column {excerpt(key)} is not trained on")
    if record is None:
        reading.notes.add(where, f"skipped a record with an empty {' or '.join(shape)}")
    else:
        yield record


def _wrapped_rows(where: str, row: Mapping[str, Any], reading: Reading) -> list[Any]:
    lists = [each for each in row.values() if isinstance(each, list) and each]
    first = lists[0][0] if len(lists) == 1 else None
    if isinstance(first, Mapping) and find_shape(set(map(column_key, first)), reading):
        return lists[0]
    found = ", ".join(map(excerpt, list(row)[:12])) or "no columns"
    raise InvalidInput(f"{where}: the record has {found}. {wanted_columns(reading)}")


class _Fields:
    """One row's values, cleaned and counted as they are taken."""

    def __init__(self, where: str, row: Mapping[str, Any], reading: Reading) -> None:
        self.where, self._reading, self._characters = where, reading, 0
        self.unused = {column_key(name): value for name, value in row.items()}
        if len(self.unused) < len(row):
            raise self.refusal("two column names differ only in case or spaces. Rename one")

    def refusal(self, text: str) -> InvalidInput:
        return InvalidInput(f"{self.where}: {text}.")

    def take(self, key: str) -> Any:
        return self.unused.pop(key, None)

    def text(self, value: Any, name: str) -> str:
        if value is None:
            return ""
        value = str(value) if type(value) is int else getattr(value, "spelling", value)
        if not isinstance(value, str):
            raise self.refusal(f"{name} is {excerpt(value)}, which is not text. Make it a string")
        self._characters += len(value)
        if self._characters > self._reading.record_characters:
            raise self._reading.too_large(self.where)
        if bad := _UNWRITABLE.search(value):
            kind = "a NUL character" if bad[0] == "\0" else "half of a character that was cut"
            raise self.refusal(f"{name} holds {bad[0]!a}, {kind}. Remove it")
        text = unicodedata.normalize("NFC", value.replace("\r\n", "\n").removeprefix("\ufeff"))
        for pattern, what in UNSEEN_SPACES.items():
            if pattern.search(text):
                self._reading.notes.add(self.where, what)
        if text.strip(" ") not in (text, ""):
            self._reading.notes.add(self.where, "spaces around a text are kept as they are")
        return text

    def parsed(self, value: Any, name: str) -> Any:
        """A table can hold a list only as JSON in a cell."""
        if not isinstance(value, str):
            return value
        try:
            return json.loads(value) if value.strip() else None
        except (ValueError, RecursionError) as error:
            raise self.refusal(f"{name} is not JSON ({error}). Write it as a JSON list") from None

    def messages(self, value: Any, name: str) -> list[Message]:
        value = self.parsed(value, name) or []
        if not isinstance(value, list) or not all(isinstance(each, Mapping) for each in value):
            raise self.refusal(
                f"{name} is {excerpt(value)}. Make it a list of objects with a role and a content"
            )
        return [self._message(each, f"message {n}") for n, each in enumerate(value, 1)]

    def _message(self, raw: Mapping[str, Any], name: str) -> Message:
        rest = {column_key(key): value for key, value in raw.items() if value is not None}
        role = rest.pop("role" if "role" in rest else "from", None)
        content = rest.pop("content" if "content" in rest else "value", None)
        if not isinstance(role, str) or (content is None and "tool_calls" not in rest):
            raise self.refusal(f"{name} is {excerpt(dict(raw))}. Give it a role and a content")
        if isinstance(content, list):
            if not all(isinstance(part, Mapping) and part.get("text") for part in content):
                raise self.refusal(f"{name} has a part that is not text. Remove it")
            content = "".join(self.text(part["text"], name) for part in content)
        else:
            content = self.text(content, name)
        role = unicodedata.normalize("NFKC", column_key(role))
        role, notes = _OTHER_NAMES.get(role, role), self._reading.notes
        if role not in _ROLES:
            notes.add(self.where, f"the role {excerpt(role)} is unknown, so it is not a reply")
        if not (content.strip() or rest):
            notes.add(self.where, "a message is empty")
        for key in sorted(rest.keys() - {"tool_calls", "tool_call_id", "name"}):
            notes.add(self.where, f"a message's {excerpt(key)} is left to the chat template")
        return {"role": role, "content": content, **rest}


def _record(shape: tuple[str, ...], fields: _Fields) -> Record | None:
    values = [fields.take(key) for key in shape]
    if shape in _SHAPES[:2] or isinstance(values[0], list):
        return _conversation(shape, values, fields)
    texts = [fields.text(value, key) for value, key in zip(values, shape, strict=True)]
    if not all(map(str.strip, texts)):
        return None
    if len(texts) == 1:
        return Document(fields.where, texts)
    prompt, completion = texts
    for key in ("input", "context") if shape[0] in ("instruction", "question") else ():
        if more := fields.text(fields.take(key), key):
            prompt += f"\n\n{more}"
    return Pair(fields.where, prompt, completion, fields.text(fields.take("system"), "system"))


def _conversation(shape: tuple[str, ...], values: list[Any], fields: _Fields) -> Record | None:
    parts = [fields.messages(value, key) for value, key in zip(values, shape, strict=True)]
    if not all(parts):
        return None
    messages = [message for part in parts for message in part]
    if messages[0]["role"] != "system" and (text := fields.text(fields.take("system"), "system")):
        messages.insert(0, {"role": "system", "content": text})
    first_trained = len(messages) - len(parts[-1])
    tools = fields.parsed(fields.take("tools"), "tools") or None
    return Conversation(fields.where, messages, tools, first_trained)
