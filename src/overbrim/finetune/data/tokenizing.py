"""Turns records into tokens, marking those that start a record and those not learned."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from overbrim.errors import InvalidInput
from overbrim.finetune.data.reading import Reading
from overbrim.finetune.data.records import Document, Pair, Record
from overbrim.finetune.data.rendering import ChatRenderer, render_plainly

STARTS, UNLEARNED = 1 << 30, 1 << 29
TOKEN = UNLEARNED - 1
# A tokenizer needs about a hundred times the memory of its input.
PIECE_CHARACTERS = 1 << 20


@dataclass(frozen=True)
class Part:
    """A record's tokens, or some of a long document's."""

    tokens: np.ndarray
    divisible: bool


@dataclass(frozen=True)
class _Pending:
    where: str
    text: str
    opens: bool
    closes: bool
    # None for a document, all of which is learned.
    replies: list[tuple[int, int]] | None = None
    templated: bool = False


class Tokenizing:
    """``template_name`` names the tokenizer's chat template, or is None to use none."""

    def __init__(
        self,
        tokenizer: Any,
        reading: Reading,
        *,
        template_name: str | None,
        most_tokens: int,
        too_long: str,
    ) -> None:
        self.tokenizer, self.notes = tokenizer, reading.notes
        self._chats = ChatRenderer(tokenizer, template_name, reading) if template_name else None
        self._most_tokens, self._too_long = most_tokens, too_long
        # What the model expects at the start of every sequence, if anything.
        first = tokenizer("a")["input_ids"][:1]
        self.leading: list[int] = first if first == [tokenizer.bos_token_id] else []
        self._trailing = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self._start_text, self._end_text = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self.kinds: set[str] = set()

    def stop_tokens(self) -> list[int]:
        """Return the tokens that end the records and replies read so far."""
        ends = sorted(self._chats.stop_tokens) if self._chats else []
        return list(dict.fromkeys(self._trailing + self.tokenizer.convert_tokens_to_ids(ends)))

    def parts(self, records: Iterable[Record]) -> Iterator[Part]:
        # Many at a time, since the tokenizer spreads a batch over the cores.
        batch: list[_Pending] = []
        characters = 0
        for pending in (each for record in records for each in self._write(record)):
            batch.append(pending)
            characters += len(pending.text)
            if characters >= PIECE_CHARACTERS or len(batch) >= 1024:
                yield from self._encode(batch)
                batch, characters = [], 0
        if batch:
            yield from self._encode(batch)

    def _write(self, record: Record) -> Iterator[_Pending]:
        if isinstance(record, Document):
            self.kinds.add("text")
            for index, (piece, last) in enumerate(_pieces(record.blocks)):
                piece = self._trim_start(piece) if index == 0 else piece
                yield _Pending(record.where, unicodedata.normalize("NFC", piece), index == 0, last)
        elif self._chats is not None:
            is_pair = isinstance(record, Pair)
            self.kinds.add("prompts in the chat template" if is_pair else "conversations")
            for each in self._chats.render(record):
                yield _Pending(record.where, each.text, True, True, each.learned, True)
        elif isinstance(record, Pair):
            self.kinds.add("prompts")
            completion, end = record.completion, self._end_text
            if end and completion.rstrip().endswith(end):
                completion = completion.rstrip()
            record = replace(record, prompt=self._trim_start(record.prompt), completion=completion)
            rendered = render_plainly(record, end)
            yield _Pending(record.where, rendered.text, True, True, rendered.learned)
        else:
            raise InvalidInput(
                f"{record.where}: a conversation needs a chat template, and there is none. Use the "
                "model's instruction-tuned version, or give --chat-template FILE."
            )

    def _trim_start(self, text: str) -> str:
        start = self._start_text
        return text.lstrip() if start and text.lstrip().startswith(start) else text

    def _encode(self, batch: list[_Pending]) -> Iterator[Part]:
        with_offsets = self.tokenizer.is_fast and any(each.replies for each in batch)
        found = self._call([each.text for each in batch], return_offsets_mapping=with_offsets)
        for index, pending in enumerate(batch):
            tokens = np.array(found["input_ids"][index], np.int32)
            if pending.replies is not None:
                offsets = found["offset_mapping"][index] if with_offsets else None
                tokens[~self._in_replies(pending, len(tokens), offsets)] |= UNLEARNED
            # A template writes its own special tokens.
            before = self.leading if pending.opens and not pending.templated else []
            after = self._trailing if pending.closes and not pending.templated else []
            # So may the text, if a template or its author has been at it.
            before = [] if (tokens[:1] & TOKEN).tolist() == before else before
            after = [] if (tokens[-1:] & TOKEN).tolist() == after else after
            tokens = np.concatenate([np.array(before, np.int32), tokens, np.array(after, np.int32)])
            if pending.opens:
                tokens[:1] |= STARTS | UNLEARNED
            if pending.replies is None:
                yield Part(tokens, divisible=True)
            elif (fitted := self._fit(pending.where, tokens)) is not None:
                yield Part(fitted, divisible=False)

    def _call(self, texts: list[str], **options: bool) -> Any:
        return self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False, **options
        )

    def _in_replies(self, pending: _Pending, count: int, offsets: Any) -> np.ndarray:
        inside = np.zeros(count, bool)
        starts, ends = np.array(offsets or [], np.int64).reshape(-1, 2).T
        for start, end in pending.replies or ():
            if offsets is None:
                first, last = self._call([pending.text[:start], pending.text[:end]])["input_ids"]
                inside[len(first) : len(last)] = True
            else:
                inside |= (ends > start) & (starts < end) & (start < end)
        return inside

    def _fit(self, where: str, tokens: np.ndarray) -> np.ndarray | None:
        most = self._most_tokens
        if len(tokens) > most and self._too_long == "refuse":
            raise InvalidInput(
                f"{where}: the record has {len(tokens):,} tokens, and a sequence holds {most:,}. "
                "Raise --seq-len, or give --too-long cut or --too-long skip."
            )
        if len(tokens) > most and self._too_long == "skip":
            self.notes.add(where, f"skipped a record of more than {most:,} tokens")
            return None
        if (tokens[:most] & UNLEARNED).all():
            self.notes.add(where, f"skipped a record with no reply in its first {most:,} tokens")
            return None
        if len(tokens) > most:
            self.notes.add(where, f"cut a record to {most:,} tokens")
        return tokens[:most]


def _pieces(blocks: Iterable[str]) -> Iterator[tuple[str, bool]]:
    """Cut at places that depend on the text alone, not on how many bytes its encoding takes."""
    text = ""
    for block in blocks:
        text += block
        while len(text) > 2 * PIECE_CHARACTERS:
            # Tokens rarely span the start of a line break or of a space.
            cuts = (text.rfind(gap, 1, PIECE_CHARACTERS) for gap in ("\n\n", "\n", " "))
            end = next((cut for cut in cuts if cut > 0), PIECE_CHARACTERS)
            yield text[:end], False
            text = text[end:]
    # Editors differ in what they leave after the last line.
    yield text.rstrip(), True
