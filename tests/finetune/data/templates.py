"""The chat templates that TRL ships, each with a tokenizer that knows its special tokens."""

import functools
import importlib.util
import re
from pathlib import Path

from overbrim.finetune.data.reading import Reading
from overbrim.finetune.data.records import interpret
from overbrim.finetune.data.tokenizing import Tokenizing
from overbrim.finetune.preview import decoded_runs
from overbrim.finetune.source import byte_tokenizer

_TRL = importlib.util.find_spec("trl")
_FILES = Path(_TRL.origin).parent.glob("chat_templates/*.jinja") if _TRL else ()
TEMPLATES = {path.stem: path.read_text(encoding="utf-8") for path in sorted(_FILES)}
_SPECIAL = re.compile("<[|\uff5c][^<>\\s]+>|<\\w+\\|>|<\\w+_of_\\w+>|</assistant>|</s>")


@functools.cache
def tokenizer_for(template):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<B>", "eos_token": "<E>"})
    tokenizer.add_bos_token = True
    tokenizer.chat_template = TEMPLATES.get(template, template)
    tokenizer.add_tokens(sorted(set(_SPECIAL.findall(tokenizer.chat_template or ""))), True)
    return tokenizer


class Reader:
    """Turns rows into tokens as finetune does. ``template`` is a name in TRL, a source or None."""

    def __init__(self, template, **options):
        self.tokenizer, self.reading = tokenizer_for(template), Reading(**options)
        self.tokenizing = Tokenizing(
            self.tokenizer,
            self.reading,
            template_name=template and "the template under test",
            most_tokens=9999,
            too_long="refuse",
        )

    def tokens(self, row):
        return [part.tokens for part in self.tokenizing.parts(interpret("here", row, self.reading))]

    def __call__(self, row):
        """Return all that is seen, and all that is learned."""
        runs = [run for each in self.tokens(row) for run in decoded_runs(self.tokenizer, each)]
        return "".join(text for text, _ in runs), "".join(text for text, on in runs if on)

    @property
    def notes(self):
        return self.reading.notes.summary()

    @property
    def stops(self):
        return self.tokenizer.convert_ids_to_tokens(self.tokenizing.stop_tokens())


def chat(*texts, **columns):
    """The user and the assistant take turns. A dict adds keys to its message."""
    messages = [
        {"role": ("user", "assistant")[at % 2]}
        | (each if type(each) is dict else {"content": each})
        for at, each in enumerate(texts)
    ]
    return {"messages": messages, **columns}
