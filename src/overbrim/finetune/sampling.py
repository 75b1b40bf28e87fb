"""``--sample``: what the model says to a prompt."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from rich.console import Console

from overbrim.errors import InvalidInput
from overbrim.finetune.data.records import Pair
from overbrim.finetune.data.rendering import render_plainly
from overbrim.finetune.data.template import ChatTemplate, TemplateError
from overbrim.finetune.data.tokenizing import Tokenizing
from overbrim.finetune.preview import printable

_NEW_TOKENS = 64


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
            console.print(printable(f"Sample {when}, for {prompt!r}: {reply}"))
