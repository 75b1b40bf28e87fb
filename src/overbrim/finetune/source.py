"""What MODEL names: a model on the Hub, a folder, or a config alone."""

from __future__ import annotations

import copy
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
from overbrim.errors import InvalidInput, OverbrimError
from overbrim.finetune import architectures
from overbrim.finetune.checks import (
    check_model_name,
    first_paragraph,
    read_config,
    refuse_untrusted,
    unbuildable_config,
)
from overbrim.finetune.data.decoding import text_blocks
from overbrim.finetune.data.reading import Reading
from overbrim.integrations.pretrained_files import fetch_file, file_names, lazy_state_dict
from overbrim.integrations.pretrained_quantized import as_dense, take_quantization
from overbrim.ops.attention import varlen

# Wider than what can be loaded: weights in another format are an error, not a fresh start.
_WEIGHTS = re.compile(r"\.(safetensors|bin|pt|pth|ckpt|gguf|h5|msgpack|onnx|index\.json)$")
_TOKENIZER = re.compile(r"^(tokenizer|vocab)|\.(model|tiktoken)$")
# Files that servers and processors read, and that saving a model and its tokenizer leaves out.
_COMPANIONS = (
    *("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"),
    *("tokenizer.model", "tekken.json", "vocab.json", "merges.txt"),
    *("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE"),
)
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
        self._folder = self._name if files is None else str(folder)
        self.text_only = False
        alternative = "Train it from Python, with overbrim.prepare."
        self._config = read_config(self._name, trust_remote_code, alternative)
        has_tokenizer = files is None or any(map(_TOKENIZER.search, files))
        own = self._read_tokenizer(str(folder)) if has_tokenizer else None
        self.reads_bytes = own is None
        self.tokenizer = byte_tokenizer() if own is None else own

    def _read_tokenizer(self, where: str) -> Any:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(where, **self._trust)
        except Exception as error:  # As for the config.
            refuse_untrusted(self._name, error, self._trust["trust_remote_code"])
            raise InvalidInput(
                f"Cannot read the tokenizer of {self._name}. Cause: {first_paragraph(error)}"
            ) from error
        # Where it finds no vocabulary, transformers makes a tokenizer of special tokens alone.
        return tokenizer if len(tokenizer) > len(tokenizer.all_special_ids) + 1 else None

    def positions(self, otherwise: int) -> int:
        limit = getattr(self._config.get_text_config(), "max_position_embeddings", None)
        return limit if isinstance(limit, int) and limit >= 2 else otherwise

    def sequence_lengths(self, wanted: int | None) -> tuple[int, int]:
        """Return the usual length, and the most that a long reply may raise it to."""
        limit = self.positions(wanted or _LONGEST_UNASKED)
        if wanted is not None and wanted > limit:
            raise InvalidInput(
                f"--seq-len {wanted} is more than the {limit} positions of {self._name}. Lower it."
            )
        return wanted or min(_DEFAULT_SEQ_LEN, limit), wanted or min(_LONGEST_UNASKED, limit)

    def choose_template(self, wanted: str | None) -> str | None:
        """Name the chat template in use, if any. A new one is saved with the tokenizer."""
        if wanted is None or wanted == "none":
            own = wanted is None and self.tokenizer.chat_template
            return f"the chat template of {self._name}" if own else None
        template = "".join(text_blocks(Path(wanted).expanduser(), Reading()))
        if "messages" not in template:
            raise InvalidInput(
                f"--chat-template {wanted} never mentions messages. Give a Jinja file, such as a "
                "model's chat_template.jinja."
            )
        self.tokenizer.chat_template = template
        return f"the chat template {wanted}"

    def check_vocabulary(self, largest_token: int) -> None:
        size = self._config.get_text_config().vocab_size
        if largest_token >= size:
            kind = "byte-level tokenizer, which needs 256," if self.reads_bytes else "tokenizer"
            raise InvalidInput(
                f"{self._name} has a vocab_size of {size}, but the {kind} gives the token "
                f"{largest_token}. Raise vocab_size, or put the model's own tokenizer beside it."
            )

    def build(self, device: torch.device, *, text_only: bool) -> Any:
        """Return the model, lazy: ``prepare`` gives it its values.

        A multimodal model keeps its class, and all but its language model is frozen. With
        ``text_only`` it is whatever ``AutoModelForCausalLM`` makes of it.
        """
        self.text_only = text_only
        auto = self._auto_class()
        if self.from_scratch:
            try:
                with overbrim.lazy_init(), device:
                    model = auto.from_config(self._config, dtype=torch.float32, **self._trust)
            except OverbrimError:
                raise
            except Exception as error:  # A constructor may raise anything at a wrong setting.
                raise unbuildable_config(self._name, error) from error
        else:
            model = overbrim.from_pretrained(self._name, model_class=auto, **self._trust)
        varlen.use_where_possible(model)
        if not text_only:
            architectures.restrict_to_text(model)
        return model

    def _auto_class(self) -> Any:
        if self.text_only:
            return transformers.AutoModelForCausalLM
        return architectures.auto_class(self._config)

    def load_written(self, folder: Path) -> Any:
        """Return, lazy, the model that the stock loader makes of this source's output."""
        return overbrim.from_pretrained(
            folder, model_class=self._auto_class(), dtype=torch.float32, **self._trust
        )

    def remarks(self, model: Any) -> list[str]:
        """Return what a user should know of the model that was built."""
        found = ["The model comes with no tokenizer, so each byte of text is a token."] * (
            self.reads_bytes
        )
        if frozen := sum(p.numel() for p in model.parameters() if not p.requires_grad):
            found.append(f"{frozen:,} parameters that text does not train are kept as they are.")
        if type(model.config) is not type(self._config):
            found.append(
                f"The output is a text-only {type(model).__name__}: any vision or audio weights "
                "of the source are left out."
            )
        return found

    def unloaded_tensors(self, model: Any) -> dict[str, torch.Tensor]:
        """Return, lazy, the weights that this class skips and a server may need.

        Heads for multi-token prediction are the usual case.
        """
        if self.from_scratch or type(model.config) is not type(self._config):
            return {}
        patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None) or ()
        if not patterns:
            return {}
        tensors = lazy_state_dict(self._name, file_names(None, None), self._fetch)
        declared = take_quantization(self._name, copy.deepcopy(self._config))
        tensors = as_dense(self._name, tensors, declared)  # The output declares no quantization.
        return {k: v for k, v in tensors.items() if any(re.search(p, k) for p in patterns)}

    def companion_files(self) -> list[Path]:
        names = list(_COMPANIONS)
        if not self.tokenizer.chat_template:  # Older processors keep theirs apart.
            names.append("chat_template.json")
        if self._trust["trust_remote_code"] and (config := self._fetch("config.json")):
            names += [path.name for path in Path(config).parent.glob("*.py")]
        return [Path(path) for name in names if (path := self._fetch(name))]

    def _fetch(self, name: str) -> str | None:
        return fetch_file(self._folder, name, {"_raise_exceptions_for_connection_errors": False})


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
