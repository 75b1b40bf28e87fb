"""What a row of any format means: a document, a prompt with its completion, or a conversation."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from overbrim.errors import InvalidInput
from overbrim.finetune.data.fields import Fields, is_filled, truth
from overbrim.finetune.data.messages import MEDIA_KEYS, Turn, read_tools, read_turns
from overbrim.finetune.data.reading import Reading, column_key, excerpt

_CHATS = ("messages", "conversations")
# A row takes the first of these that it has. Beside a chosen reply, any other may be the bad one.
_SHAPES = (
    *((key, "chosen") for key in (*_CHATS, "prompt", "instruction", "question", "input")),
    ("query", "chosen"),
    ("chosen", "rejected"),
    *((key,) for key in _CHATS),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("text",),
    ("query", "response"),
)
_REJECTED = ("rejected", "rejected_response")
_MASKS = {"completion_mask", "assistant_masks"}
# A reply depends on these, and they have no place in what the model would see.
_UNSEEN_BY_MODEL = {"choices", "options", *MEDIA_KEYS}
_JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"(role|content)"\s*:|\s*\[?\s*\{\s*"from".*"value"\s*:')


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
    # Earlier prompts with their completions.
    history: tuple[tuple[str, str], ...] = ()
    # Variables of the chat template, such as tools.
    variables: dict[str, Any] = field(default_factory=dict)

    def turns(self) -> list[Turn]:
        system = [_turn("system", self.system)] * bool(self.system)
        return system + _exchanges([*self.history, (self.prompt, self.completion)])


@dataclass(frozen=True)
class Conversation:
    where: str
    turns: list[Turn]
    variables: dict[str, Any] = field(default_factory=dict)


Record = Document | Pair | Conversation


def _turn(role: str, content: str) -> Turn:
    return Turn({"role": role, "content": content}, role == "assistant")


def _exchanges(pairs: Iterable[tuple[str, str]]) -> list[Turn]:
    return [turn for pair in pairs for turn in map(_turn, ("user", "assistant"), pair)]


def find_shape(keys: Container[str], reading: Reading) -> tuple[str, ...] | None:
    usual = [shape for shape in _SHAPES if not (reading.legacy and "query" in shape)]
    shapes = [tuple(map(column_key, reading.columns))] if reading.columns else usual
    return next((shape for shape in shapes if all(key in keys for key in shape)), None)


def wanted_columns(reading: Reading) -> str:
    if reading.columns:
        return f"--columns asks for {' and '.join(reading.columns)}: check the spelling."
    return (
        "A record needs text, or prompt and completion, or messages. Name other columns with "
        "--columns NAME or --columns PROMPT,COMPLETION."
    )


def interpret(where: str, row: Any, reading: Reading) -> Iterator[Record]:
    """Yield the row's record: none if it is skipped, and several if it wraps a list of rows."""
    if isinstance(row, str) and not reading.columns:
        row = {"text": row}
    if not isinstance(row, Mapping):
        raise InvalidInput(
            f"{where}: the record is {excerpt(row)}, not an object. {wanted_columns(reading)}"
        )
    fields = Fields(where, row, reading)
    preferred = _pop_preference(fields.unused)
    # Where rows of several shapes share a table, each has nulls in the others' columns.
    filled = {key for key, value in fields.unused.items() if value not in (None, "")}
    # With its chosen reply missing, a row must not fall back on another.
    filled |= fields.unused.keys() & {"chosen"} if "rejected" in filled else set()
    shape = find_shape(filled, reading) or find_shape(fields.unused, reading)
    if shape is None:
        for number, inner in enumerate(_wrapped_rows(where, row, reading), 1):
            yield from interpret(f"{where}, record {number}", inner, reading)
        return
    if shape[-1] in _REJECTED and reading.columns and not reading.legacy:
        raise fields.refusal("--columns asks to learn the rejected reply. Name the chosen one")
    shape = ("chosen",) if shape[-1] == "rejected" else shape
    values = [fields.unused.pop(key) for key in shape]
    if fields.pop_marks(fields.unused, "the record") is False:
        fields.note("skipped a record that is marked not to be learned")
        return
    record = _record(shape, values, fields)
    if record is None:
        fields.note(f"skipped a record with an empty {' or '.join(shape)}")
    elif not preferred or _is_labelled_bad(record, fields):
        fields.note("skipped a record that is labelled bad")
    else:
        _check_unused(record, fields)
        yield record


def _pop_preference(unused: dict[str, Any]) -> bool:
    """Return False where ``chosen`` or ``rejected`` is no reply but a flag against the record."""
    flags = {
        key: truth(unused.pop(key))
        for key in ("chosen", "rejected")
        if isinstance(value := unused.get(key), bool | str)
        and column_key(str(value)) in ("true", "false")
        and (isinstance(value, bool) or not {"chosen", "rejected"} <= unused.keys())
    }
    return bool(flags.get("chosen", True)) and not flags.get("rejected")


def _is_labelled_bad(record: Record, fields: Fields) -> bool:
    if not isinstance(record, Document):
        return fields.pop_label(fields.unused, "the record") is False
    # Beside a plain text, a label is usually its class.
    if column_key(str(label := fields.unused.get("label"))) in ("false", "bad", "rejected"):
        problem = f"the text has label {excerpt(label)}, which may be a class or may call it bad"
        raise fields.unsupported("label", problem)
    return False


def _check_unused(record: Record, fields: Fields) -> None:
    refused = _MASKS if isinstance(record, Document) else _MASKS | _UNSEEN_BY_MODEL
    for key in sorted(key for key, value in fields.unused.items() if is_filled(value)):
        if key in refused or (isinstance(record, Conversation) and key == "context"):
            problem = f"the column {excerpt(key)} changes the record's meaning, and cannot be used"
            raise fields.unsupported(key, problem)
        if key in _REJECTED:
            fields.note("preference data: the chosen reply is learned, and the rejected one is not")
        else:
            fields.note(f"the column {excerpt(key)} is not trained on")


def _wrapped_rows(where: str, row: Mapping[str, Any], reading: Reading) -> list[Any]:
    lists = [each for each in row.values() if isinstance(each, list) and each]
    first = lists[0][0] if len(lists) == 1 else None
    if isinstance(first, Mapping) and find_shape(set(map(column_key, first)), reading):
        return lists[0]
    found = ", ".join(map(excerpt, list(row)[:12])) or "no columns"
    raise InvalidInput(f"{where}: the record has {found}. {wanted_columns(reading)}")


def _holds_messages(key: str, value: Any) -> bool:
    in_a_cell = isinstance(value, str) and _JSON_MESSAGES.match(value[:99])
    return key in _CHATS or isinstance(value, list | Mapping) or bool(in_a_cell)


def _record(shape: tuple[str, ...], values: list[Any], fields: Fields) -> Record | None:
    # A text or a completion that merely looks like messages is what its author wants learned.
    if any(
        _holds_messages(key, value)
        for key, value in zip(shape, values, strict=True)
        if key in (*_CHATS, "prompt", "chosen") or not isinstance(value, str)
    ):
        return _conversation(shape, values, fields)
    texts = [fields.text(value, key) for value, key in zip(values, shape, strict=True)]
    if not all(map(str.strip, texts)):
        return None
    if len(texts) == 1:
        return Document(fields.where, texts)
    prompt, completion = texts
    instruction = shape[0] in ("instruction", "question")
    for key in ("input", "context") if instruction or not fields.reading.columns else ():
        # A column named prompt is often made from the others.
        if (more := fields.text(fields.take(key), key)) and (instruction or more not in prompt):
            prompt += f"\n\n{more}"
    system, history = _system(fields), _history(fields)
    return Pair(fields.where, prompt, completion, system, history, _variables(fields))


def _system(fields: Fields) -> str:
    return fields.text(fields.take("system", "system_prompt", "system_message"), "system")


def _history(fields: Fields) -> tuple[tuple[str, str], ...]:
    pairs = fields.parsed(fields.take("history"), "history", or_python=True) or []
    if not isinstance(pairs, list) or not all(
        isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs
    ):
        problem = f"history is {excerpt(pairs)}, and not a list of [prompt, reply] pairs"
        raise fields.unsupported("history", problem)
    return tuple((fields.text(a, "history"), fields.text(b, "history")) for a, b in pairs)


def _variables(fields: Fields) -> dict[str, Any]:
    given = fields.structure(fields.take("chat_template_kwargs"), "chat_template_kwargs") or {}
    if not isinstance(given, Mapping):
        raise fields.refusal(f"chat_template_kwargs is {excerpt(given)}. Make it an object")
    given = dict(given)
    fields.unused |= {"tools": given.pop("tools")} if "tools" in given else {}
    columns = {
        "tools": read_tools(fields),
        "documents": fields.structure(fields.take("documents"), "documents") or None,
        "enable_thinking": truth(fields.take("enable_thinking")),
    }
    return {**given, **{key: value for key, value in columns.items() if value is not None}}


def _part(key: str, value: Any, role: str, fields: Fields) -> list[Turn]:
    if _holds_messages(key, value):
        return read_turns(value, key, fields)
    return [_turn(role, text)] if (text := fields.text(value, key)).strip() else []


def _conversation(shape: tuple[str, ...], values: list[Any], fields: Fields) -> Record | None:
    turns = _part(shape[-1], values[-1], "assistant", fields)
    prompt = _part(shape[0], values[0], "user", fields) if len(shape) > 1 else []
    if not turns or (len(shape) > 1 and not prompt):
        return None
    if shape[-1] == "chosen":
        prompt, turns = _split_preference(prompt, turns, fields)
    turns = [replace(turn, learned=False) for turn in prompt] + turns
    has_system = turns[0].message["role"] == "system"
    turns[has_system:has_system] = _exchanges(_history(fields))
    if (system := _system(fields)) and not has_system:
        turns.insert(0, _turn("system", system))
    elif system.strip() not in turns[0].message["content"]:
        problem = "the system column differs from the conversation's own system message"
        raise fields.unsupported("system", problem)
    return Conversation(fields.where, turns, _variables(fields))


def _split_preference(
    prompt: list[Turn], chosen: list[Turn], fields: Fields
) -> tuple[list[Turn], list[Turn]]:
    """Return the turns that both replies follow, and those that were preferred."""
    if chosen[0].message["role"] == "assistant":
        if prompt and prompt[-1].message["role"] == "assistant":
            raise fields.refusal(
                "the conversation already ends with a reply, and chosen is another. Remove one"
            )
        return prompt, chosen
    # Chosen is the whole conversation, so any prompt column only repeats its start.
    rejected = _part("rejected", fields.unused.get("rejected"), "assistant", fields)
    pairs = enumerate(zip(chosen[:-1], rejected, strict=False))
    shared = next((at for at, (a, b) in pairs if a.message != b.message), len(chosen) - 1)
    return chosen[:shared], chosen[shared:]
