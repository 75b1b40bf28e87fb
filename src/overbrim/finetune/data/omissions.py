"""Finds the text of a reply that a chat template left out.

Templates cut a reply at their own reasoning tags, each by its own rule. So the check is on what
was rendered, and needs no list of tags or rules.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable

from overbrim.finetune.data.content import reasoning_of
from overbrim.finetune.data.reading import excerpt
from overbrim.finetune.data.template import Chat, Rendered

# A template may respell tags, or move them to the prompt. Gemma's opening tag ends in a word.
_TAG = re.compile(r"<\|channel>thought|<[^<>\s]{1,40}>|\[/?[A-Z_]{1,40}\]")
_WORD_OR_SIGN = re.compile(r"\w+|\S")


def learned_text(rendered: Rendered) -> str:
    return "".join(rendered.text[start:end] for start, end in rendered.learned)


def find_omission(chat: Chat, learned: str) -> str | None:
    """Say which learned message has text that is not in ``learned``. None if all of it is."""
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
