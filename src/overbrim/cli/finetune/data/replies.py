"""Writes out a prompt or a conversation as the model will see it, and marks the replies."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from overbrim.cli.finetune.data.reading import Notes, excerpt
from overbrim.cli.finetune.data.records import Conversation, Pair
from overbrim.errors import InvalidInput


@dataclass(frozen=True)
class Written:
    text: str
    # From which character to which.
    replies: list[tuple[int, int]]


def write_plainly(pair: Pair) -> Written:
    prompt = f"{pair.system}\n\n{pair.prompt}" if pair.system else pair.prompt
    if not (prompt[-1].isspace() or pair.completion[0].isspace()):
        prompt += "\n"
    text = prompt + pair.completion
    return Written(text, [(len(prompt), len(text))])


def as_conversation(pair: Pair) -> Conversation:
    turns = {"system": pair.system, "user": pair.prompt, "assistant": pair.completion}
    return Conversation(pair.where, [{"role": k, "content": v} for k, v in turns.items() if v])


def write_with_template(record: Conversation, tokenizer: Any, notes: Notes) -> list[Written]:
    """A reply is what the template adds to the prompt that would ask for it."""
    turns = []
    for index, message in enumerate(record.messages):
        said = message["content"].strip() or message.get("tool_calls")
        if message["role"] == "assistant" and said and index >= max(1, record.first_trained):
            asked = _render(record, index, tokenizer, prompting=True)
            answered = _render(record, index + 1, tokenizer, prompting=False)
            start = _shared_characters(asked, answered)
            turns.append((index, Written(answered, [(start, len(answered))])))
    if not turns:
        notes.add(record.where, "skipped a conversation in which the assistant never replies")
        return []
    last, whole = turns[-1]
    if last < len(record.messages) - 1:
        notes.add(record.where, "left out the messages after the last reply")
    written = [each for _, each in turns]
    for message in record.messages[: last + 1]:
        if not any(message["content"].strip() in each.text for each in reversed(written)):
            role = excerpt(message["role"])
            notes.add(record.where, f"the chat template drops or rewrites a message of {role}")
    if all(whole.text.startswith(each.text) for each in written):
        return [Written(whole.text, [each.replies[0] for each in written])]
    notes.add(record.where, "the chat template rewrites earlier turns, so each reply stands alone")
    return written


def _shared_characters(asked: str, answered: str) -> int:
    """Some templates open a thought in the prompt, and leave it out of the finished turn."""
    if answered.startswith(asked):
        return len(asked)
    pairs = enumerate(zip(asked, answered, strict=False))
    return next((index for index, (ours, theirs) in pairs if ours != theirs), len(answered))


def _render(record: Conversation, count: int, tokenizer: Any, *, prompting: bool) -> str:
    try:
        return tokenizer.apply_chat_template(
            record.messages[:count],
            tools=record.tools,
            tokenize=False,
            add_generation_prompt=prompting,
        )
    except Exception as error:  # A template may raise anything.
        raise InvalidInput(
            f"{record.where}: the chat template fails on this conversation ({error}). Correct the "
            "record, or give another --chat-template."
        ) from error
