"""Brings the many spellings of a chat's messages into the one that chat templates take."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from overbrim.finetune.data.content import REASONING_KEYS, read_content, reasoning_of
from overbrim.finetune.data.fields import Fields, is_filled
from overbrim.finetune.data.reading import column_key, excerpt

Message = dict[str, Any]

ROLES = {"system", "developer", "user", "assistant", "tool"}
MEDIA_KEYS = {"image", "images", "image_url", "audio", "audios", "video", "videos"}

_CALLING_ROLES = {"function_call", "tool_call"}
_OTHER_NAMES = {"human": "user", "prompter": "user"}
_OTHER_NAMES |= dict.fromkeys(("gpt", "model", "ai", "bot", "chatgpt"), "assistant")
_OTHER_NAMES |= dict.fromkeys(_CALLING_ROLES, "assistant")
_OTHER_NAMES |= dict.fromkeys(("observation", "function", "ipython"), "tool")
_OTHER_NAMES |= dict.fromkeys(("function_response", "tool_response"), "tool")
# Masks within a message, and one whose 1 means "learn" in some data and "skip" in other.
_REFUSED_KEYS = {"train_detail", "training_detail", "mask", *MEDIA_KEYS}
_EXPECTED_KEYS = {"tool_calls", "tool_call_id", "name", *REASONING_KEYS}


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
    text = read_content(content, rest, name, fields)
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
    call = {
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments or {}},
    }
    return fields.structure(call | ({"id": raw["id"]} if raw.get("id") else {}), name)
