"""Prints tokens as text: a record with its learned parts marked, or a reply to ``--sample``."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.text import Text

from overbrim.errors import InvalidInput
from overbrim.finetune.data.records import Pair
from overbrim.finetune.data.rendering import render_plainly
from overbrim.finetune.data.template import ChatTemplate, TemplateError
from overbrim.finetune.data.tokenizing import TOKEN, UNLEARNED, Tokenizing

_OPEN, _CLOSE = "[[", "]]"
# A longer run shows its two ends.
_RUN_CHARACTERS, _MOST_RUNS = 600, 24
_SHOWN_TOKENS, _DECODED_TOKENS = 1 << 14, 1 << 16
# Tokens decoded before a run, so that one that starts with a space keeps it.
_CONTEXT_TOKENS = 8
_CONTROL = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f]")
_NEW_TOKENS = 64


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
        text = _printable(_shortened("".join(piece for piece, _ in pieces)))
        shown.append(f"{_OPEN}{text}{_CLOSE}" if learned else text, "green" if learned else "dim")
    console.print(shown)


def _printable(text: str) -> str:
    """Data must not drive the terminal."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def _shortened(text: str) -> str:
    if len(text) <= _RUN_CHARACTERS:
        return text
    half = _RUN_CHARACTERS // 2
    return f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"


class Sampler:
    """Prompts are written as the data's are. Greedy decoding leaves the generators as they are."""

    def __init__(
        self, prompts: Sequence[str], tokenizing: Tokenizing, kinds: set[str], positions: int
    ) -> None:
        self._tokenizer, self._positions = tokenizing.tokenizer, positions
        self._prompts = [(each, self._tokens(each, tokenizing, kinds)) for each in prompts]

    def _tokens(self, prompt: str, tokenizing: Tokenizing, kinds: set[str]) -> list[int]:
        text, leading = prompt, tokenizing.leading
        if "prompts" in kinds:
            text = render_plainly(Pair("--sample", prompt, ""), "").text
        elif kinds != {"text"}:
            try:
                text, leading = ChatTemplate(self._tokenizer, "").ask(prompt), []
            except TemplateError as error:
                raise InvalidInput(f"The chat template fails on --sample: {error}") from error
        tokens = leading + self._tokenizer(text, add_special_tokens=False)["input_ids"]
        if not 0 < len(tokens) < self._positions:
            raise InvalidInput(
                f"A --sample has {len(tokens):,} tokens. Give from 1 to {self._positions - 1:,}."
            )
        return tokens

    def print(self, model: Any, device: torch.device, console: Console, when: str) -> None:
        model.eval()
        for prompt, tokens in self._prompts:
            ids = torch.tensor([tokens], device=device)
            found = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=min(_NEW_TOKENS, self._positions - len(tokens)),
                do_sample=False,
                num_beams=1,
                pad_token_id=0,  # One row is never padded, but Transformers warns without it.
                synced_gpus=False,
            )
            reply = self._tokenizer.decode(found[0, len(tokens) :])
            console.print(_printable(f"Sample {when}, for {prompt!r}: {reply}"))
