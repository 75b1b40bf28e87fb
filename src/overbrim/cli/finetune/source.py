"""What MODEL names: a model on the Hub, a folder, or a config alone."""

from __future__ import annotations

import itertools
import os
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import constants as hub_settings
from huggingface_hub.utils import enable_progress_bars
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import overbrim
from overbrim.cli.arguments import check_model_name, first_paragraph, unreadable_config
from overbrim.cli.finetune.data.decoding import text_blocks
from overbrim.cli.finetune.data.reading import Reading
from overbrim.errors import InvalidInput

# Wider than what can be loaded: weights in another format are an error, not a fresh start.
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|index\.json)$")
_TOKENIZER = re.compile(r"^(tokenizer|vocab)|\.(model|tiktoken)$")
_DEFAULT_SEQ_LEN, _LONGEST_UNASKED = 128, 2048


class Source:
    """Reads the small files at once, so that mistakes show before any weight is allocated."""

    def __init__(self, name: str, *, trust_remote_code: bool) -> None:
        _hide_loading_bars()
        self._trust: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        self._name = os.path.expanduser(name)
        path = Path(self._name)
        folder = path.parent if path.is_file() else path
        files = _list(folder) if name and path.exists() else None
        check_model_name(name)
        if path.is_file() and path.suffix != ".json":
            raise InvalidInput(
                f"{name} is not a model's folder or its config.json. The model comes first and "
                "the data second: overbrim finetune MODEL DATA."
            )
        self.from_scratch = files is not None and (
            path.is_file() or not any(map(_WEIGHTS.search, files))
        )
        self._config = self._read_config()
        has_tokenizer = files is None or any(map(_TOKENIZER.search, files))
        own = self._read_tokenizer(str(folder)) if has_tokenizer else None
        self.reads_bytes = own is None
        self.tokenizer = byte_tokenizer() if own is None else own

    def _read_config(self) -> Any:
        try:
            config = transformers.AutoConfig.from_pretrained(self._name, **self._trust)
        except Exception as error:  # The Hub's, JSON's and the config's own checks share no base.
            self._refuse_untrusted(error)
            raise unreadable_config(self._name, error) from error
        own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
        if not own_code and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise InvalidInput(
                f"{self._name} is a {config.model_type} model, and finetune trains causal language "
                "models only. Train others from Python, with overbrim.prepare."
            )
        return config

    def _refuse_untrusted(self, error: Exception) -> None:
        if "trust_remote_code" in str(error) and not self._trust["trust_remote_code"]:
            raise InvalidInput(
                f"{self._name} needs code of its own, which was not run. Read that code, and if "
                "you trust it, add --trust-remote-code."
            ) from error

    def _read_tokenizer(self, where: str) -> Any:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(where, **self._trust)
        except Exception as error:  # As for the config.
            self._refuse_untrusted(error)
            raise InvalidInput(
                f"Cannot read the tokenizer of {self._name}. Cause: {first_paragraph(error)}"
            ) from error
        # Where it finds no vocabulary, transformers makes a tokenizer of special tokens alone.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None

    def sequence_lengths(self, wanted: int | None) -> tuple[int, int]:
        """Return the usual length, and the most that a long reply may raise it to."""
        limit = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        if not isinstance(limit, int) or limit < 2:
            limit = wanted or _LONGEST_UNASKED
        if wanted is not None and wanted > limit:
            raise InvalidInput(
                f"--seq-len {wanted} is more than the {limit} positions of {self._name}. Lower it."
            )
        return wanted or min(_DEFAULT_SEQ_LEN, limit), wanted or min(_LONGEST_UNASKED, limit)

    def choose_template(self, wanted: str | None) -> bool:
        """Return whether a chat template is in use. A new one is saved with the tokenizer."""
        if wanted is None or wanted == "none":
            return wanted is None and bool(self.tokenizer.chat_template)
        template = "".join(text_blocks(Path(wanted).expanduser(), Reading()))
        if "messages" not in template:
            raise InvalidInput(
                f"--chat-template {wanted} never mentions messages. Give a Jinja file, such as a "
                "model's chat_template.jinja."
            )
        self.tokenizer.chat_template = template
        return True

    def check_vocabulary(self, largest_token: int) -> None:
        size = self._config.get_text_config().vocab_size
        if largest_token >= size:
            kind = "byte-level tokenizer, which needs 256," if self.reads_bytes else "tokenizer"
            raise InvalidInput(
                f"{self._name} has a vocab_size of {size}, but the {kind} gives the token "
                f"{largest_token}. Raise vocab_size, or put the model's own tokenizer beside it."
            )

    def build(self, device: torch.device) -> Any:
        """Return the model, lazy: ``prepare`` gives it its values."""
        causal = transformers.AutoModelForCausalLM
        if not self.from_scratch:
            return overbrim.from_pretrained(self._name, model_class=causal, **self._trust)
        with overbrim.lazy_init(), device:
            return causal.from_config(self._config, dtype=torch.float32, **self._trust)


def byte_tokenizer() -> Any:
    """Return a tokenizer whose tokens are the text's UTF-8 bytes, and that transformers loads."""
    # GPT-2's spelling of bytes, which survives where a model's type forces a tokenizer class:
    # a printable byte is its own character, and the others take the characters from 256 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = map(chr, itertools.count(256))
    spellings = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    tokenizer = Tokenizer(models.BPE({text: byte for byte, text in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def _hide_loading_bars() -> None:
    """They would show lazy weights as loaded. The bars of downloads stay."""
    if hub_settings.HF_HUB_DISABLE_PROGRESS_BARS is None:
        transformers.utils.logging.disable_progress_bar()
        enable_progress_bars()


def _list(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError as error:
        raise InvalidInput(f"Cannot read the folder {folder}: {error.strerror}.") from error
