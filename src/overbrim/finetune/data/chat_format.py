"""Finds the form in which a chat template shows all of a conversation, or says what it drops.

Templates disagree on how arguments, contents and reasoning are passed, and most drop what they do
not expect without an error. So each form is tried on a copy of the conversation whose texts are
unique words. A form is right if every word appears, and if just the replies' words are learned.
The answer depends on the conversation's structure alone, and is cached by that.
"""

from __future__ import annotations

import functools
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from overbrim.finetune.data.calls import (
    CALL_TAG,
    with_calls_in_content,
    with_short_ids,
    with_text_arguments,
)
from overbrim.finetune.data.messages import REASONING_KEYS, ROLES, Message, tool_call
from overbrim.finetune.data.reading import excerpt
from overbrim.finetune.data.template import Chat, ChatTemplate, Rendered, TemplateError

_WORD = re.compile(r"Zq\d+x")
_THOUGHT = re.compile(r"\s*<think>\s*(?!</think>)\S.*</think>", re.DOTALL)
_TOOLS_WORD = "Zq0x"
_ARGUMENT = "Zqargument"
_ID_PREFIX = "Zqid"
# Content or arguments printed as Python prints them, or JSON that was encoded again. A tool's
# schema does not count: SmolLM3's template prints it as Python does on purpose.
_MISPRINTED = re.compile(rf"\{{'type': 'text'|\{{'{_ARGUMENT}': 'Zq|{_ARGUMENT}\\\"")
_CACHED_STRUCTURES = 256


class Unrenderable(Exception):
    """No form shows the conversation. The text goes on from the template's name."""


@dataclass(frozen=True)
class Form:
    method: str  # Of ``ChatTemplate``, which finds the replies.
    arguments_as_text: bool
    content_as_parts: bool
    null_beside_calls: bool
    wraps_tools: bool
    reasoning_key: str | None  # None keeps the record's own.
    calls_in_content: bool
    short_ids: bool = False

    def render(self, template: ChatTemplate, chat: Chat) -> Iterator[Rendered]:
        messages = [self._message(each) for each in chat.messages]
        variables = dict(chat.variables)
        if self.wraps_tools:
            variables["tools"] = [
                tool if "function" in tool else {"type": "function", "function": tool}
                for tool in variables["tools"]
            ]
        return getattr(template, self.method)(Chat(messages, chat.learned, variables))

    def _message(self, message: Message) -> Message:
        message = with_short_ids(message) if self.short_ids else dict(message)
        if self.calls_in_content:
            message = with_calls_in_content(message)
        calls, content = message.get("tool_calls"), message["content"]
        if calls and self.arguments_as_text:
            message["tool_calls"] = [with_text_arguments(call) for call in calls]
        if calls and self.null_beside_calls and not content:
            message["content"] = None
        elif self.content_as_parts:
            message["content"] = [{"type": "text", "text": content}]
        if self.reasoning_key and (key := _reasoning_key(message)):
            message[self.reasoning_key] = message.pop(key)
        return message


def _has_calls(chat: Chat) -> bool:
    return any("tool_calls" in each for each in chat.messages)


def _tools_layout(chat: Chat) -> str | None:
    """OpenAI wraps each function's schema in an object, and ShareGPT does not."""
    tools = chat.variables.get("tools")
    return None if not tools else "wrapped" if all("function" in t for t in tools) else "bare"


def _reasoning_key(message: Message) -> str | None:
    return next((key for key in REASONING_KEYS if message.get(key)), None)


@dataclass(frozen=True)
class _Slot:
    """A text of the conversation, which a unique word replaces in the copy."""

    what: str
    learned: bool
    required: bool


@dataclass(frozen=True)
class Fit:
    form: Form
    # The last token of each learned turn, and whether that turn calls a tool.
    endings: frozenset[tuple[str, bool]]
    hides_tools: bool


class FormFinder:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._cached = functools.lru_cache(_CACHED_STRUCTURES)(self._search)

    def find(self, chat: Chat, *, use_marks: bool = True) -> Fit:
        """Raises ``Unrenderable``, or the ``TemplateError`` of the most usual form."""
        structure = tuple(
            (
                each["role"],
                bool(each["content"].strip()),
                _reasoning_key(each),
                each["role"] == "assistant" and bool(_THOUGHT.match(each["content"])),
                len(each.get("tool_calls", ())),
            )
            for each in chat.messages
        )
        shown = {"tools": _tools_layout(chat), "documents": bool(chat.variables.get("documents"))}
        variables = json.dumps(dict(chat.variables) | shown, sort_keys=True, default=str)
        return self._cached(structure, tuple(chat.learned), variables, use_marks)

    def _search(
        self, structure: Sequence[Any], learned: Sequence[int], variables: str, use_marks: bool
    ) -> Fit:
        chat, slots = _placeholder_chat(structure, learned, json.loads(variables))
        source = self._template.source(chat.variables)
        for role in sorted({each["role"] for each in chat.messages} - ROLES):
            if not re.search(f"[\"']{re.escape(role)}[\"']", source):
                raise Unrenderable(
                    f"does not know the role {excerpt(role)}. Rename it to system, user, "
                    "assistant or tool"
                )
        errors, problems = [], []
        for form in self._forms(chat, use_marks):
            try:
                found = self._try(form, chat, slots)
            except TemplateError as error:
                errors.append(error)
                continue
            if isinstance(found, Fit):
                short_ids = _has_calls(chat) and not self._takes_long_ids(form, chat)
                return replace(found, form=replace(form, short_ids=short_ids))
            problems.append(found)
        if not problems:
            raise errors[0]
        raise Unrenderable(f"{min(problems, key=len)[0]}. Change the record")

    def _forms(self, chat: Chat, use_marks: bool) -> Iterator[Form]:
        """Yield the forms that differ for this conversation, the most usual first."""
        methods = ["by_marks"] * (use_marks and self._template.marks_replies(chat.variables))
        methods += ["by_difference"]
        methods += ["by_prompt"] * (chat.messages[0]["role"] == "system")
        calls = (False, True)[: 1 + _has_calls(chat)]
        # Such a template asks the model for tagged calls, but cannot write one itself.
        source = self._template.source(chat.variables)
        in_content = _has_calls(chat) and CALL_TAG in source and "tool_calls" not in source
        keys = (None, *REASONING_KEYS) if any(map(_reasoning_key, chat.messages)) else (None,)
        wrapping = (False, True)[: 1 + (_tools_layout(chat) == "bare")]
        for method, parts, null, text, wraps, key in itertools.product(
            methods, (False, True), calls, calls, wrapping, keys
        ):
            yield Form(method, text, parts, null, wraps, key, in_content)

    def _takes_long_ids(self, form: Form, chat: Chat) -> bool:
        """Render the placeholder chat again, with ids like OpenAI's in place of its short ones."""
        messages = json.loads(json.dumps(chat.messages).replace(_ID_PREFIX, f"call_{_ID_PREFIX}"))
        try:
            list(form.render(self._template, replace(chat, messages=messages)))
        except TemplateError:
            return False
        return True

    def _try(self, form: Form, chat: Chat, slots: dict[str, _Slot]) -> Fit | list[str]:
        """Return the fit, or what is wrong with this form."""
        seen, learned, endings, problems = set(), set(), set(), []
        for rendered in form.render(self._template, chat):
            seen.update(_WORD.findall(rendered.text))
            if _MISPRINTED.search(rendered.text):
                problems.append("cannot write a message's content or a call's arguments")
            if form.null_beside_calls and "None" in rendered.text:
                problems.append("cannot write a call without a content")
            for start, end in _joined(rendered.learned):
                words = _WORD.findall(reply := rendered.text[start:end].rstrip())
                learned.update(words)
                last = [each[0] for each in self._template.added_token.finditer(reply)][-1:]
                if words and last and reply.endswith(last[0]):
                    endings.add((last[0], _ARGUMENT in reply))
        for word, slot in slots.items():
            if slot.required and word not in seen:
                problems.append(f"drops {slot.what}")
            elif word in seen and slot.learned != (word in learned):
                problems.append(f"writes {slot.what} so that the replies cannot be told from it")
        hides_tools = bool(chat.variables.get("tools")) and _TOOLS_WORD not in seen
        # Some templates write calls but leave the list of tools to the system message.
        if hides_tools and "tool_calls" not in self._template.source(chat.variables):
            problems.append("drops the tools (--ignore-columns tools trains without them)")
        return problems or Fit(form, frozenset(endings), hides_tools)


def _joined(spans: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, end in spans:
        joined.append((joined.pop()[0] if joined and joined[-1][1] == start else start, end))
    return joined


def _placeholder_chat(
    structure: Sequence[Any], learned: Sequence[int], variables: dict[str, Any]
) -> tuple[Chat, dict[str, _Slot]]:
    slots: dict[str, _Slot] = {}

    def word(what: str, is_learned: bool, required: bool = True) -> str:
        slots[found := f"Zq{len(slots) + 1}x"] = _Slot(what, is_learned, required)
        return found

    messages, call_ids = [], itertools.count()
    unanswered: list[str] = []
    for at, (role, has_content, reasoning_key, has_thought, calls) in enumerate(structure):
        name, is_learned = f"message {at + 1} ({role})", at in learned
        message: Message = {"role": role, "content": word(name, is_learned) if has_content else ""}
        # Templates rightly drop the reasoning of turns that are past.
        if has_thought:
            thought = word(f"the <think> block of {name}", is_learned, required=is_learned)
            message["content"] = f"<think>\n{thought}\n</think>\n\n{message['content']}"
        if reasoning_key:
            what = f"the {reasoning_key} of {name} (see --ignore-columns)"
            message[reasoning_key] = word(what, is_learned, required=is_learned)
        if calls:
            # Mistral's templates insist on nine characters.
            unanswered = [f"{_ID_PREFIX}{next(call_ids):05}" for _ in range(calls)]
            what = f"the tool call of {name}"
            message["tool_calls"] = [
                {"id": each} | tool_call("f", {_ARGUMENT: word(what, is_learned)})
                for each in unanswered
            ]
        if role == "tool":
            message |= {"tool_call_id": unanswered.pop(0) if unanswered else "0" * 9, "name": "f"}
        messages.append(message)
    if layout := variables.pop("tools"):
        argument = {_ARGUMENT: {"type": "string", "description": "A."}}
        schema = {"type": "object", "properties": argument, "required": []}
        function = {"name": _TOOLS_WORD, "description": "A.", "parameters": schema}
        variables["tools"] = [
            function if layout == "bare" else {"type": "function", "function": function}
        ]
    if variables.pop("documents"):
        text = word("the documents (--ignore-columns documents trains without them)", False)
        variables["documents"] = [{"title": "A", "text": text}]
    return Chat(messages, learned, variables), slots
