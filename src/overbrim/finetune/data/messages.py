"""Brings the many spellings of a chat's messages into the one that chat templates take."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from overbrim.finetune.data.fields import Fields, is_filled
from overbrim.finetune.data.reading import column_key, excerpt

Message = dict[str, Any]

ROLES = {"system", "developer", "user", "assistant", "tool"}
MEDIA_KEYS = {"image", "images", "image_url", "audio", "audios", "video", "videos"}
# The keys that chat templates read.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_CALLING_ROLES = {"function_call", "tool_call"}
_OTHER_NAMES = {"human": "user", "prompter": "user"}
_OTHER_NAMES |= dict.fromkeys(("gpt", "model", "ai", "bot", "chatgpt"), "assistant")
_OTHER_NAMES |= dict.fromkeys(_CALLING_ROLES, "assistant")
_OTHER_NAMES |= dict.fromkeys(("observation", "function", "ipython"), "tool")
_OTHER_NAMES |= dict.fromkeys(("function_response", "tool_response"), "tool")
# Masks within a message, and one whose 1 means "learn" in some data and "skip" in other.
_REFUSED_KEYS = {"train_detail", "training_detail", "mask", *MEDIA_KEYS}
_EXPECTED_KEYS = {"tool_calls", "tool_call_id", "name", *REASONING_KEYS}
# Keys that only other tools write. The last two hold lists of parts.
_OTHER_REASONING_KEYS = ("thought", "reasoning_text", "reasoning_details", "thinking_blocks")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_THINKING_PARTS = ("thinking", "think", "thought")
_ENCRYPTED_PARTS = ("redacted_thinking", "reasoning.encrypted")
_OPENAI_PARTS = ("reasoning_text", "summary_text", "reasoning.text", "reasoning.summary")
_REASONING_PARTS = ("reasoning", *_THINKING_PARTS, *_OPENAI_PARTS, *_ENCRYPTED_PARTS)
# Where a part keeps its reasoning. A summary counts only if the reasoning itself is not there.
_REASONING_IN_PART = (*REASONING_KEYS, "think", "thought", "text", "value", "content", "summary")


@dataclass(frozen=True)
class Turn:
    message: Message
    learned: bool


def read_turns(value: Any, name: str, fields: Fields) -> list[Turn]:
    value = fields.parsed(value, name) or []
    value = [value] if isinstance(value, Mapping) else value
    if not isinstance(value, list) or not all(isinstance(each, Mapping) for each in value):
        raise fields.refusal(
            f"{name} is {excerpt(value)}. Make it a list of objects with a role and a content"
        )
    turns = [_turn(each, f"message {number}", fields) for number, each in enumerate(value, 1)]
    _name_results([turn.message for turn in turns])
    return turns


def _name_results(messages: list[Message]) -> None:
    """Templates need to know whose result a message is. Without an id, results come in order."""
    calls: Iterator[dict[str, Any]] = iter(())
    for message in messages:
        if message["role"] != "tool":
            calls = iter(message.get("tool_calls", ()))
        elif (call := next(calls, None)) and "tool_call_id" not in message:
            message.setdefault("name", call["function"]["name"])


def read_tools(fields: Fields) -> list[Any] | None:
    tools = fields.structure(fields.take("tools", "functions"), "tools")
    tools = [fields.structure(tool, "a tool") for tool in _as_list(tools)]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise fields.refusal(f"tools is {excerpt(tools)}. Make it a list of JSON schemas")
    return tools or None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] * bool(value)


def _turn(raw: Mapping[str, Any], name: str, fields: Fields) -> Turn:
    rest = {key: value for key, value in fields.keyed(raw).items() if value is not None}
    role = rest.pop("role" if "role" in rest else "from", None)
    content = rest.pop("content" if "content" in rest else "value", None)
    given_calls = [rest.pop(key) for key in ("tool_calls", "function_call") if key in rest]
    if not isinstance(role, str) or (content is None and not given_calls):
        raise fields.refusal(f"{name} is {excerpt(dict(raw))}. Give it a role and a content")
    role = unicodedata.normalize("NFKC", column_key(role))
    if role in _CALLING_ROLES:
        given_calls, content = [*given_calls, content], None
    role = _OTHER_NAMES.get(role, role)
    calls = [
        _call(call, name, fields)
        for given in given_calls
        for call in _as_list(fields.parsed(given, f"the tool call of {name}"))
    ]
    marks = {fields.pop_marks(rest, name), fields.pop_label(rest, name)} - {None}
    if role != "assistant" and (calls or marks == {True}):
        problem = "calls a tool" if calls else "is marked to be learned"
        raise fields.refusal(
            f"{name} {problem}, but its role is {excerpt(role)}, and only the assistant's turns "
            "are learned. Correct the role or the mark"
        )
    keyed_reasoning = any(rest.get(key) for key in REASONING_KEYS)
    text = _read_content(content, rest, name, fields)
    if role != "assistant" and reasoning_of(rest) and not keyed_reasoning:
        raise fields.refusal(f"{name} has reasoning, but its role is {excerpt(role)}. Remove it")
    for key in sorted(rest.keys() - _EXPECTED_KEYS):
        if key in _REFUSED_KEYS and is_filled(rest[key]):
            raise fields.unsupported(key, f"{name} has {excerpt(key)}, which cannot be honoured")
        fields.note(f"a message's {excerpt(key)} is left to the chat template")
    message = {"role": role, "content": text, **rest}
    if calls:
        message["tool_calls"] = calls
    elif not message["content"].strip():
        fields.note("a message is empty")
    return Turn(message, role == "assistant" and False not in marks)


def tool_call(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _call(raw: Any, name: str, fields: Fields) -> dict[str, Any]:
    """Return a call in OpenAI's layout, but with its arguments as an object."""
    nested = isinstance(raw, Mapping) and raw.get("function")
    function = fields.parsed(nested, f"the tool call of {name}") if nested else raw
    if not isinstance(function, Mapping) or not fields.text(function.get("name"), "a name").strip():
        raise fields.refusal(f"{name} has the call {excerpt(raw)}. Give it a name and arguments")
    spellings = (function.get(key) for key in ("arguments", "parameters", "args", "input"))
    arguments = next(filter(is_filled, spellings), None)
    for _ in range(2):  # Some exporters encode the string a second time.
        arguments = fields.parsed(arguments, f"the arguments of {name}")
    if not isinstance(arguments, Mapping | None):
        raise fields.refusal(f"{name} has the arguments {excerpt(arguments)}. Make them an object")
    call = tool_call(function["name"], arguments or {})
    return fields.structure(call | ({"id": raw["id"]} if raw.get("id") else {}), name)


def _read_content(content: Any, keys: dict[str, Any], name: str, fields: Fields) -> str:
    """Return the message's text, and leave its reasoning in ``keys`` as templates take it."""
    for key in keys.keys() & REASONING_KEYS:
        keys[key] = _reasoning_text(keys[key], f"the {key} of {name}", fields)
    if not fields.reading.legacy:
        _move_other_keys(keys, name, fields)
    is_parts = isinstance(content, list)
    text = _read_parts(content, keys, name, fields) if is_parts else fields.text(content, name)
    if not fields.reading.legacy and (reasoning_of(keys) or "</think>" in text):
        # A template that finds an empty key looks no further for the reasoning.
        for key in [key for key in REASONING_KEYS if not keys.get(key, "").strip()]:
            keys.pop(key, None)
    return text


def _move_other_keys(keys: dict[str, Any], name: str, fields: Fields) -> None:
    for key in () if "reasoning" in fields.reading.ignore_columns else _OTHER_REASONING_KEYS:
        value = keys.get(key)
        # Beside a key that templates read, a list only repeats that text with its signatures.
        if isinstance(value, str) or (isinstance(value, list) and not reasoning_of(keys)):
            text = _reasoning_text(keys.pop(key), f"the {key} of {name}", fields)
            _add_reasoning(keys, "reasoning", text, name, fields, source=key)


def _read_parts(content: list[Any], keys: dict[str, Any], name: str, fields: Fields) -> str:
    texts: list[str] = []
    thoughts: dict[str, list[str]] = {}
    for raw in content:
        part = fields.keyed(raw) if isinstance(raw, Mapping) else {"text": raw}
        if fields.pop_marks(part, f"a part of {name}") is False:
            raise fields.refusal(f"a part of {name} is marked not to be learned. Mark the message")
        kind = part.get("type")
        # Gemini flags a text part.
        if kind in _REASONING_PARTS or (part.get("thought") is True and not fields.reading.legacy):
            key = "thinking" if kind in _THINKING_PARTS else "reasoning"
            if key in fields.reading.ignore_columns:
                fields.note(f"{key!r} is ignored, as --ignore-columns asks")
            elif thought := _reasoning_text(part, f"a part of {name}", fields):
                if "".join(texts).strip():
                    raise fields.unsupported(key, f"{name} reasons after its text has begun")
                thoughts.setdefault(key, []).append(thought)
            continue
        found = [part[key] for key in ("text", "value", "content") if part.get(key) is not None]
        if kind not in _TEXT_PARTS or not found:
            raise fields.refusal(f"{name} has a part that is not text ({excerpt(raw)}). Remove it")
        texts.append(fields.text(found[0], name))
    for key, parts in thoughts.items():
        _add_reasoning(keys, key, "\n\n".join(parts), name, fields, source=key)
    return "".join(texts)


def reasoning_of(message: Mapping[str, Any]) -> list[str]:
    """Return the message's reasoning. Servers repeat it under several keys; it counts once."""
    texts = (message.get(key, "").strip() for key in REASONING_KEYS)
    return list(dict.fromkeys(filter(None, texts)))


def _add_reasoning(
    keys: dict[str, Any], key: str, text: str, name: str, fields: Fields, *, source: str
) -> None:
    if not (present := reasoning_of(keys)):
        keys |= {key: text} if text else {}
    elif text.strip() and "".join(text.split()) != "".join(present[0].split()):
        raise fields.unsupported(source, f"{name} has its reasoning twice, and the texts differ")


def _reasoning_text(value: Any, name: str, fields: Fields) -> str:
    """Return the text of a string, of a part, or of a list of parts."""
    if isinstance(value, list):
        texts = [_reasoning_text(each, name, fields) for each in value]
        # Mistral cuts one thought into text parts. Other lists hold paragraphs.
        is_cut = all(isinstance(each, Mapping) and each.get("type") == "text" for each in value)
        return ("" if is_cut else "\n\n").join(filter(None, texts))
    if not isinstance(value, Mapping):
        return fields.text(value, name)
    if (kind := value.get("type")) in _ENCRYPTED_PARTS:
        if kind in fields.reading.ignore_columns:
            fields.note(f"{kind!r} is ignored, as --ignore-columns asks")
            return ""
        raise fields.unsupported(kind, f"{name} is encrypted reasoning, which cannot be learned")
    found = [value[key] for key in _REASONING_IN_PART if type(value.get(key, False)) is not bool]
    if not found or kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
        raise fields.refusal(f"{name} is reasoning with no text ({excerpt(value)}). Remove it")
    return _reasoning_text(next(filter(is_filled, found), ""), name, fields)
