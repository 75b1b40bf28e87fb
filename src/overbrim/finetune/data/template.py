"""Renders messages with a chat template, and finds the replies in the text."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any

from overbrim.finetune.data.messages import REASONING_KEYS, Message, tool_call

Span = tuple[int, int]  # From which character to which.

_GENERATION_BLOCK = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_QUESTION, _ANSWER, _END = "Zq0question", "Zq1answer", "Zq2end"


class TemplateError(Exception):
    """The template raised an error of its own."""


@dataclass(frozen=True)
class Rendered:
    text: str
    learned: list[Span]


@dataclass(frozen=True)
class Chat:
    """Messages in the form that the template takes. The last one is learned."""

    messages: Sequence[Message]
    learned: Sequence[int]
    variables: Mapping[str, Any]


class ChatTemplate:
    """The tokenizer's chat template. ``name`` says in messages where it came from.

    ``legacy`` is that of ``ChatRenderer``.
    """

    def __init__(self, tokenizer: Any, name: str, *, legacy: bool = False) -> None:
        self.name, self._tokenizer, self._legacy = name, tokenizer, legacy
        self._special_tokens = dict(tokenizer.special_tokens_map)
        added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self.added_token = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._cached_end = cache(self._missing_end)

    def source(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._tokenizer.get_chat_template(tools=variables.get("tools"))
        except ValueError as error:
            raise TemplateError(str(error)) from error

    def marks_replies(self, variables: Mapping[str, Any]) -> bool:
        return bool(_GENERATION_BLOCK.search(self.source(variables)))

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        *,
        prompting: bool = False,
        marked: bool = False,
    ) -> Rendered:
        """With ``marked``, the result has the spans of the template's generation blocks."""
        # What apply_chat_template calls, which gives those spans only as a mask of tokens.
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, spans = render_jinja_template(
                [list(messages)],
                chat_template=self.source(variables),
                add_generation_prompt=prompting,
                return_assistant_tokens_mask=marked,
                **(self._special_tokens | dict(variables)),
            )
        except Exception as error:  # A template may raise anything.
            raise TemplateError(str(error)) from error
        return Rendered(texts[0], [tuple(span) for span in spans[0]] if marked else [])

    def ask(self, question: str) -> str:
        """Return the text that asks for a reply to one message."""
        return self._opening([question], prompting=True)

    def _opening(self, texts: Sequence[str], *, prompting: bool) -> str:
        """Render a question and perhaps its answer. Some templates take only lists of parts."""
        turns = list(zip(("user", "assistant"), texts, strict=False))
        with contextlib.suppress(TemplateError):
            messages: list[Message] = [{"role": role, "content": text} for role, text in turns]
            if texts[-1].strip() in (found := self.render(messages, {}, prompting=prompting).text):
                return found
        messages = [{"role": r, "content": [{"type": "text", "text": t}]} for r, t in turns]
        return self.render(messages, {}, prompting=prompting).text

    @cached_property
    def endings(self) -> tuple[str, str] | None:
        """What follows a question to ask for a reply, and what follows the reply."""
        try:
            asked = self.ask(_QUESTION)
            answered = self._opening([_QUESTION, _ANSWER], prompting=False)
        except TemplateError:
            return None
        if _QUESTION not in asked or _ANSWER not in answered:
            return None
        return asked.rpartition(_QUESTION)[2], answered.rpartition(_ANSWER)[2]

    @cached_property
    def separator(self) -> str:
        """The white space that the template writes after ``eos_token``, which is not learned.

        As in TRL, white space after a token that the template spells out belongs to the reply.
        """
        turns = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
        with contextlib.suppress(TemplateError):
            found = re.search(rf"{_END}(\s+)\Z", self.render(turns, {"eos_token": _END}).text)
            if found and not self._legacy:
                return found[1]
        return ""

    def by_marks(self, chat: Chat) -> Iterator[Rendered]:
        """Learn what the template's own generation blocks mark, as TRL does."""
        whole = self.render(chat.messages, chat.variables, marked=True)
        replies = [at for at, each in enumerate(chat.messages) if each["role"] == "assistant"]
        if replies == list(chat.learned):
            yield whole
            return
        # A turn's blocks are those that the prompt for it lacks and the next prompt has.
        render = partial(self.render, variables=chat.variables, prompting=True, marked=True)
        firsts = [len(render(chat.messages[:at]).learned) if at else 0 for at in replies]
        blocks = dict(zip(replies, itertools.pairwise([*firsts, None]), strict=True))
        yield Rendered(
            whole.text, [s for at in chat.learned for s in whole.learned[slice(*blocks[at])]]
        )

    def by_difference(self, chat: Chat) -> Iterator[Rendered]:
        """Yield one text if earlier turns stay as they were, and else one for each reply."""
        whole, spans = self._reply(chat, chat.learned[-1]), []
        for at in chat.learned[:-1]:
            if not whole.text.startswith((reply := self._reply(chat, at)).text):
                yield from (self._reply(chat, each) for each in chat.learned)
                return
            spans += reply.learned
        yield Rendered(whole.text, spans + whole.learned)

    def by_prompt(self, chat: Chat) -> Iterator[Rendered]:
        """Yield each reply after the very prompt that asks for it.

        Mistral's templates write the system message only while the user's turn is the last, so
        no finished conversation shows it.
        """
        without_system = replace(chat, messages=chat.messages[1:])
        for at in chat.learned:
            asked = self.render(chat.messages[:at], chat.variables, prompting=True).text
            finished = self._reply(without_system, at - 1)
            ((start, end),) = finished.learned
            learned = len(asked), len(asked) + end - start
            yield Rendered(asked + finished.text[start:], [learned])

    def _reply(self, chat: Chat, at: int) -> Rendered:
        """A reply is what the template adds to the prompt that would ask for it."""
        asked = self.render(chat.messages[:at], chat.variables, prompting=True).text
        text = self.render(chat.messages[: at + 1], chat.variables).text
        if not self._legacy and self._rewrites_prompt(asked, text):
            text = self._continued(asked, chat, at) or text
        if self.endings is not None:
            asking, closing = self.endings
            if not closing.strip():
                text += self._cached_end("tool_calls" in chat.messages[at])
            elif asking == closing and (end := self.added_token.search(closing)):
                # The template asks for another reply even when it is told not to.
                text = text.removesuffix(closing[end.end() :])
        stop = len(text.removesuffix(self.separator))
        return Rendered(text, [(min(_reply_start(asked, text), stop), stop)])

    def _rewrites_prompt(self, asked: str, answered: str) -> bool:
        """Return whether the two differ in more than the words that ask for a reply."""
        asking = self.endings[0] if self.endings else ""
        return not answered.startswith(asked[: len(asked) - len(asking)])

    def _continued(self, asked: str, chat: Chat, at: int) -> str | None:
        """Return ``asked`` and then the reply, as written after earlier replies with no reasoning.

        LFM2's templates keep the reasoning of the latest reply only, so adding a reply rewrites the
        one before it. The first difference would then put the user's turn among the learned text.
        """
        plain = [_without_reasoning(each) for each in chat.messages[:at]]
        prompt = self.render(plain, chat.variables, prompting=True).text
        text = self.render([*plain, chat.messages[at]], chat.variables).text
        if self._rewrites_prompt(prompt, text):
            return None
        start = _reply_start(prompt, text)
        return asked.removesuffix(prompt[start:]) + text[start:]

    def _missing_end(self, after_call: bool) -> str:
        """Where nothing closes a turn, a model stops by writing the next role's token."""
        reply: Message = {"role": "assistant", "content": "" if after_call else _ANSWER}
        if after_call:
            reply["tool_calls"] = [tool_call("f", {"a": _ANSWER})]
        following = {"role": "tool" if after_call else "user", "content": _QUESTION}
        messages = [{"role": "user", "content": _QUESTION}, reply, following]
        with contextlib.suppress(TemplateError):
            # Compared from the answer on, since a later turn may rewrite the reasoning before it.
            short, long = (self.render(messages[:n], {}).text.partition(_ANSWER)[2] for n in (2, 3))
            if found := re.match(rf"\s*(?:{self.added_token.pattern})", long.removeprefix(short)):
                return found[0]
        return self._tokenizer.eos_token or ""


def _without_reasoning(message: Message) -> Message:
    """Give an assistant's message a stand-in text, since its own may hold a reasoning block."""
    if message["role"] != "assistant":
        return message
    content = message["content"]
    plain = [{"type": "text", "text": _ANSWER}] if type(content) is list else content and _ANSWER
    return {key: message[key] for key in message if key not in REASONING_KEYS} | {"content": plain}


def _reply_start(asked: str, answered: str) -> int:
    """Some templates open a thought in the prompt, and leave it out of the finished turn."""
    if answered.startswith(asked):
        return len(asked)
    pairs = enumerate(zip(asked, answered, strict=False))
    shared = next((index for index, (ours, theirs) in pairs if ours != theirs), len(answered))
    # Two different tags begin alike.
    opening = re.search(r"<\W{0,2}\Z", answered[max(0, shared - 3) : shared])
    return shared - len(opening[0]) if opening else shared
