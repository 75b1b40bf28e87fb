"""Gives tool calls the ids and the spellings that chat templates need."""

from __future__ import annotations

import hashlib
import json
import re
import string
from collections.abc import Sequence
from typing import Any

from overbrim.finetune.data.fields import is_filled
from overbrim.finetune.data.messages import Message

Call = dict[str, Any]

CALL_TAG = "<tool_call>"
# The only ids that Mistral's templates accept.
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_ID_CHARACTERS = string.ascii_letters + string.digits


def with_ids(messages: Sequence[Message]) -> list[Message]:
    """Return a copy in which every call has an id, and every result has its call's id.

    Some templates fail without ids, and Gemma 4's put the last call's name on every result.
    """
    linked = [dict(message) for message in messages]
    for at, message in enumerate(linked):
        if "tool_calls" not in message:
            continue
        end = at + 1
        while end < len(linked) and linked[end]["role"] == "tool":
            end += 1
        message["tool_calls"] = [dict(call) for call in message["tool_calls"]]
        # Ids are learned, so they vary with the conversation. They are the same in every run.
        context = f"{at} {messages[at - 1]['content'] if at else ''}"
        _link(message["tool_calls"], linked[at + 1 : end], context)
    return linked


def _link(calls: list[Call], results: list[Message], context: str) -> None:
    """Pair each result with a call: by id, then by the function's name, then in order."""
    for owner, key in [*((c, "id") for c in calls), *((r, "tool_call_id") for r in results)]:
        if is_filled(given := owner.pop(key, None)):
            owner[key] = str(given)
    call_ids = {call["id"] for call in calls if "id" in call}
    result_ids = {result["tool_call_id"] for result in results if "tool_call_id" in result}
    unanswered = [at for at, call in enumerate(calls) if call.get("id") not in result_ids]
    pairs = []
    for result in results:
        if unanswered and result.get("tool_call_id") not in call_ids:
            named = (at for at in unanswered if calls[at]["function"]["name"] == result.get("name"))
            unanswered.remove(chosen := next(named, unanswered[0]))
            pairs.append((calls[chosen], result))
            if "tool_call_id" in result:
                calls[chosen].setdefault("id", result["tool_call_id"])
    for at, call in enumerate(calls):
        call.setdefault("id", _hashed_id(f"{context} {at} {_json(call['function'])}"))
    for call, result in pairs:
        result.setdefault("tool_call_id", call["id"])


def with_short_ids(message: Message) -> Message:
    """Replace each id that is not nine letters or digits. Equal ids stay equal."""

    def short(given: object) -> str:
        return str(given) if _SHORT_ID.fullmatch(str(given)) else _hashed_id(str(given))

    message = dict(message)
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [c | {"id": short(c["id"])} if "id" in c else c for c in calls]
    if "tool_call_id" in message:
        message["tool_call_id"] = short(message["tool_call_id"])
    return message


def _hashed_id(text: str) -> str:
    digest = hashlib.sha256(text.encode(errors="backslashreplace")).digest()
    return "".join(_ID_CHARACTERS[byte % len(_ID_CHARACTERS)] for byte in digest[:9])


def with_text_arguments(call: Call) -> Call:
    text = _json(call["function"]["arguments"])
    return call | {"function": call["function"] | {"arguments": text}}


def with_calls_in_content(message: Message) -> Message:
    """Append each call to the content, as JSON between ``<tool_call>`` tags."""
    message = dict(message)
    if calls := message.pop("tool_calls", None):
        tagged = [f"{CALL_TAG}\n{_json(call['function'])}\n</tool_call>" for call in calls]
        message["content"] = "\n".join(filter(str.strip, [message["content"], *tagged]))
    return message


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
