"""Shows a record's tokens as text, with the learned ones marked."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from overbrim.finetune.data.tokenizing import TOKEN, UNLEARNED

_OPEN, _CLOSE = "[[", "]]"
# A longer run shows its two ends.
_RUN_CHARACTERS, _MOST_RUNS = 600, 24
_SHOWN_TOKENS, _DECODED_TOKENS = 1 << 14, 1 << 16
# Tokens decoded before a run, so that one that starts with a space keeps it.
_CONTEXT_TOKENS = 8
_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")


def decoded_runs(tokenizer: Any, tokens: np.ndarray) -> Iterator[tuple[str, bool]]:
    """Yield the record's text in order, and for each piece whether it is learned."""

    def decode(start: int, end: int) -> str:
        ids = (tokens[start:end] & TOKEN).tolist()
        return tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    learned = tokens & UNLEARNED == 0
    changes = (np.flatnonzero(learned[1:] != learned[:-1]) + 1).tolist()
    cuts = sorted({*changes, *range(0, len(tokens), _DECODED_TOKENS), len(tokens)})
    for start, end in itertools.pairwise(cuts):
        context = max(0, start - _CONTEXT_TOKENS)
        # A character that a cut divides goes to the piece that completes it.
        before, text = decode(context, start), decode(context, end)
        if not text.startswith(before):
            before = before.rstrip("\ufffd")
        if not decode(context, end + _CONTEXT_TOKENS).startswith(text):
            text = text.rstrip("\ufffd")
        yield text[len(before) :], bool(learned[start])


def print_record(console: Console, title: str, tokenizer: Any, tokens: np.ndarray) -> None:
    size = f"{len(tokens):,} tokens"
    if len(tokens) > _SHOWN_TOKENS:  # One text may be all of the data.
        tokens, size = tokens[:_SHOWN_TOKENS], f"the first {_SHOWN_TOKENS:,} of {size}"
    learned_count = np.count_nonzero(tokens & UNLEARNED == 0)
    console.print(
        f"{title}: {size}, of which the {learned_count:,} in {_OPEN} {_CLOSE} are learned"
    )
    shown = Text()
    runs = itertools.groupby(decoded_runs(tokenizer, tokens), key=lambda run: run[1])
    for number, (learned, pieces) in enumerate(runs):
        if number == _MOST_RUNS:
            shown.append(" [... more turns]", "dim")
            break
        text = printable(_shortened("".join(piece for piece, _ in pieces)))
        shown.append(f"{_OPEN}{text}{_CLOSE}" if learned else text, "green" if learned else "dim")
    console.print(shown)


def printable(text: str) -> str:
    """Data must not drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _shortened(text: str) -> str:
    if len(text) <= _RUN_CHARACTERS:
        return text
    half = _RUN_CHARACTERS // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
