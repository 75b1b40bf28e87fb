"""Writes out a prompt or a conversation as the model will see it, and marks what is learned."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from overbrim.errors import InvalidInput
from overbrim.finetune.data.calls import with_ids
from overbrim.finetune.data.chat_format import Fit, FormFinder, Unrenderable
from overbrim.finetune.data.messages import Message, reasoning_of
from overbrim.finetune.data.reading import Reading, excerpt
from overbrim.finetune.data.records import Conversation, Pair
from overbrim.finetune.data.template import Chat, ChatTemplate, Rendered, TemplateError

# A template may respell tags, or move them to the prompt. Gemma's opening tag ends in a word.
_TAG = re.compile(r"<\|channel>thought|<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")
_WORD_OR_SIGN = re.compile(r"\w+|\S")


def render_plainly(pair: Pair, end_token: str) -> Rendered:
    """Join prompts and completions. The tokenizer adds the last end token."""
    for key in sorted(pair.variables):
        raise InvalidInput(
            f"{pair.where}: {key} needs a chat template, and none is in use. Give --chat-template "
            f"FILE, or train without it by --ignore-columns {key}."
        )
    text, learned = f"{pair.system}\n\n" * bool(pair.system), []
    for number, (prompt, completion) in enumerate([*pair.history, (pair.prompt, pair.completion)]):
        text += prompt + "\n" * (not (prompt[-1:].isspace() or completion[:1].isspace()))
        earlier = number < len(pair.history)
        if earlier:
            completion = _without_end(completion, end_token) + end_token
        learned.append((len(text), len(text) + len(completion)))
        text += completion + "\n" * earlier
    return Rendered(text, learned)


def _without_end(text: str, token: str) -> str:
    return text.rstrip().removesuffix(token) if token and text.rstrip().endswith(token) else text


class ChatRenderer:
    """Renders records with a chat template, and collects the tokens that end their replies.

    With ``reading.legacy`` the tokens are those of releases before 0.3: no call ids are supplied,
    the template's separator is learned, a reply of reasoning alone is not, and nothing checks for
    text that the template cuts from a reply.
    """

    def __init__(self, tokenizer: Any, template_name: str, reading: Reading) -> None:
        self._template = ChatTemplate(tokenizer, template_name, legacy=reading.legacy)
        self._notes, self._legacy = reading.notes, reading.legacy
        self._finder = FormFinder(self._template)
        self._start, self._end = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._special = {t.content for t in tokenizer.added_tokens_decoder.values() if t.special}
        self._asking, self._closing = self._template.endings or ("", "")
        self._end_tokens = [self._end, *reversed(self._template.added_token.findall(self._closing))]
        self.stop_tokens: set[str] = set()

    def render(self, record: Pair | Conversation) -> Iterator[Rendered]:
        if isinstance(record, Pair) and self._is_rendered(record):
            self._notes.add(record.where, "the prompt is already in the chat template")
            text = record.prompt + self._without_ends(record.completion) + self._closing
            self.stop_tokens.update(self._end_tokens[1:2])
            end = len(text.removesuffix(self._template.separator))
            yield Rendered(text, [(len(record.prompt), end)])
            return
        if (chat := self._chat(record)) is None:
            return
        try:
            yield from self._render(chat, record.where)
        except (TemplateError, Unrenderable) as error:
            problem = str(error)
            if isinstance(error, TemplateError):
                problem = f"fails on this conversation ({error}). Correct the record"
            raise InvalidInput(
                f"{record.where}: {self._template.name} {problem}, or give another --chat-template."
            ) from error

    def _is_rendered(self, pair: Pair) -> bool:
        asking = self._asking.strip()
        in_template = self._template.added_token.search(asking) and pair.prompt.rstrip().endswith(
            asking
        )
        return bool(in_template) and not (pair.system or pair.history or pair.variables)

    def _without_ends(self, text: str) -> str:
        for token in self._end_tokens:
            text = _without_end(text, token)
        return text

    def _chat(self, record: Pair | Conversation) -> Chat | None:
        turns = record.turns() if isinstance(record, Pair) else record.turns
        # The template writes the start and end tokens itself.
        messages = [
            t.message | {"content": self._without_ends(t.message["content"])} for t in turns
        ]
        if self._start and messages[0]["content"].lstrip().startswith(self._start):
            messages[0]["content"] = messages[0]["content"].lstrip().removeprefix(self._start)
        learned = [
            at
            for at, (turn, message) in enumerate(zip(turns, messages, strict=True))
            if at and turn.learned and self._says_something(message)
        ]
        if not learned:
            self._notes.add(record.where, "skipped a conversation with no reply to learn")
            return None
        if learned[-1] < len(messages) - 1:
            self._notes.add(record.where, "left out the messages after the last learned reply")
        messages = messages if self._legacy else with_ids(messages)
        return Chat(messages[: learned[-1] + 1], learned, record.variables)

    def _says_something(self, message: Message) -> bool:
        reasons = not self._legacy and reasoning_of(message)
        return bool(message["content"].strip() or "tool_calls" in message or reasons)

    def _fit(self, chat: Chat) -> tuple[Fit, Iterable[Rendered]]:
        fit = self._finder.find(chat)
        if fit.form.method == "by_marks" and not self._legacy:
            (whole,) = fit.form.render(self._template, chat)
            if not _find_omission(chat, _learned_text(whole)):
                return fit, [whole]
            # The template may drop only the reasoning of earlier turns. Render each as the last.
            fit = self._finder.find(chat, use_marks=False)
        return fit, fit.form.render(self._template, chat)

    def _render(self, chat: Chat, where: str) -> Iterator[Rendered]:
        fit, texts = self._fit(chat)
        # A call may end with a mere tag, after which another call can follow.
        stops = {end for end, calls in fit.endings if end in self._special or not calls}
        self.stop_tokens |= stops
        if any(end not in stops and end not in self._end_tokens for end, _ in fit.endings):
            self._notes.add(where, "the chat template ends a call with no token that stops it")
        if fit.hides_tools:
            self._notes.add(where, "the chat template writes calls, but never the list of tools")
        if fit.form.calls_in_content:
            self._notes.add(where, "the chat template writes no calls, so they go in the reply")
        if self._end and not fit.endings:
            self._notes.add(where, "no token of the tokenizer ends a turn, so none stops a reply")
        missing, learned = list(chat.messages), []
        for rendered in texts:
            missing = [each for each in missing if each["content"].strip() not in rendered.text]
            learned.append(_learned_text(rendered))
            yield rendered
        checked = fit.form.method == "by_marks"  # ``_fit`` has found no omission in this text.
        if not (self._legacy or checked) and (omission := _find_omission(chat, "".join(learned))):
            raise Unrenderable(f"{omission}. Change the record")
        if len(learned) > 1:
            what = "the chat template rewrites earlier turns, so each reply stands alone"
            self._notes.add(where, what)
        for role in (each["role"] for each in missing):
            self._notes.add(where, f"the chat template rewrites a message of {excerpt(role)}")


def _learned_text(rendered: Rendered) -> str:
    return "".join(rendered.text[start:end] for start, end in rendered.learned)


def _find_omission(chat: Chat, learned: str) -> str | None:
    """Say which learned message has text that is not in ``learned``. None if all of it is.

    Templates cut a reply at their own reasoning tags, each by its own rule. So the check is on what
    was rendered, and needs no list of tags or rules.
    """
    texts = [
        (at, text)
        for at in chat.learned
        for text in (*reasoning_of(chat.messages[at]), chat.messages[at]["content"])
    ]
    # Most templates copy each text whole, which is quick to confirm.
    if _first_missing(texts, learned, lambda text: [text.strip()]) is None:
        return None
    untagged = [(at, _TAG.sub(" ", text)) for at, text in texts]
    missing = _first_missing(untagged, _TAG.sub(" ", learned), _WORD_OR_SIGN.findall)
    if missing is None:
        return None
    pieces = (each.strip() for at, text in texts if at == missing for each in _TAG.split(text))
    shown = next((f", {excerpt(each)}" for each in pieces if each not in learned), "")
    return f"drops reasoning or other text of message {missing + 1} (assistant{shown})"


def _first_missing(
    texts: Iterable[tuple[int, str]], learned: str, split: Callable[[str], Iterable[str]]
) -> int | None:
    """Match in order, so that an answer that repeats its reasoning cannot stand in for it."""
    position = 0
    for at, text in texts:
        for piece in split(text):
            if (position := learned.find(piece, position)) < 0:
                return at
            position += len(piece)
    return None
