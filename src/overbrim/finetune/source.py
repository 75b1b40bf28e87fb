"""What MODEL names: a model on the Hub, a folder, or a config alone."""

from __future__ import annotations

import functools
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
from overbrim.finetune import architectures, stored_codecs
from overbrim.finetune.data.decoding import text_blocks
from overbrim.finetune.data.reading import Reading
from overbrim.finetune.lora import Lora
from overbrim.finetune.settings import first_paragraph
from overbrim.integrations.pretrained_declared import take_quantization
from overbrim.integrations.pretrained_files import fetch_file, file_names, lazy_state_dict
from overbrim.integrations.pretrained_quantized import as_dense
from overbrim.ops.attention import varlen
from overbrim.platform.extras import require

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")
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
        self._trusted = trust_remote_code
        self._name = os.path.expanduser(name)
        path = Path(self._name)
        folder = path.parent if path.is_file() else path
        files = _list(folder) if name and path.exists() else None
        _check_model_name(name)
        if path.is_file() and path.suffix != ".json":
            raise InvalidInput(
                f"{name} is not a model's folder or its config.json. The model comes first and "
                "the data second: overbrim finetune MODEL DATA."
            )
        self.from_scratch = files is not None and (
            path.is_file() or not any(map(_WEIGHTS.search, files))
        )
        self._folder = self._name if files is None else str(folder)
        alternative = "Train it from Python, with overbrim.prepare."
        self._config = _read_config(self._name, trust_remote_code, alternative)
        self._quantization = take_quantization(self._name, self._config, self._fetch)
        self._dequantized = False
        self._auto_class = architectures.auto_class(self._config)
        has_tokenizer = files is None or any(map(_TOKENIZER.search, files))
        own = self._read_tokenizer(str(folder)) if has_tokenizer else None
        self.reads_bytes = own is None
        self.tokenizer = byte_tokenizer() if own is None else own

    def _read_tokenizer(self, where: str) -> Any:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                where, trust_remote_code=self._trusted
            )
        except Exception as error:  # As for the config.
            _refuse_untrusted(self._name, error, self._trusted)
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

    def build(self, device: torch.device, *, text_only: bool, in_full: bool = False) -> Any:
        """Return the model, lazy: ``prepare`` gives it its values.

        A multimodal model keeps its class, and all but its language model is frozen. With
        ``text_only`` it is whatever ``AutoModelForCausalLM`` makes of it. With ``in_full`` a
        quantized checkpoint is dequantized, so that all of it can train.
        """
        if text_only:
            self._auto_class = transformers.AutoModelForCausalLM
        if self.from_scratch:
            with overbrim.lazy_init(), device:
                model = _from_config(self._name, self._auto_class, self._config, self._trusted)
        else:
            self._dequantized = in_full and self._quantization is not None
            dense = {"dequantize": True} if self._dequantized else None
            model = self._load(self._name, quantization_config=dense)
        varlen.use_for_packing(model)
        if not text_only:
            architectures.restrict_to_text(model)
        return model

    def _load(self, where: str | Path, **options: Any) -> Any:
        return overbrim.from_pretrained(
            where, model_class=self._auto_class, trust_remote_code=self._trusted, **options
        )

    def load_written(self, folder: Path) -> Any:
        """Return, lazy, the model that the stock loader makes of this source's output."""
        return self._load(folder, dtype=torch.float32)

    def remarks(self, model: Any) -> list[str]:
        """Return what a user should know of the model that was built."""
        found = []
        if self.reads_bytes:
            found.append("The model comes with no tokenizer, so each byte of text is a token.")
        if self._dequantized:
            found.append(
                "The checkpoint is quantized, so a dense copy is tuned and written. --lora would "
                "keep it quantized."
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
        patterns = getattr(model, "_keys_to_ignore_on_load_unexpected", None)
        if not patterns or self.from_scratch or type(model.config) is not type(self._config):
            return {}
        tensors = lazy_state_dict(self._name, file_names(None, None), self._fetch)
        tensors = as_dense(self._name, tensors, self._quantization)  # The output declares none.
        return {k: v for k, v in tensors.items() if any(re.search(p, k) for p in patterns)}

    def companion_files(self) -> list[Path]:
        names = list(_COMPANIONS)
        if not self.tokenizer.chat_template:  # Older processors keep theirs apart.
            names.append("chat_template.json")
        if self._trusted and (config := self._fetch("config.json")):
            names += [path.name for path in Path(config).parent.glob("*.py")]
        return [Path(path) for name in names if (path := self._fetch(name))]

    def _fetch(self, name: str) -> str | None:
        return _fetch_if_there(self._folder, name)


def _fetch_if_there(folder: str, name: str) -> str | None:
    return fetch_file(folder, name, {"_raise_exceptions_for_connection_errors": False})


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


def _check_model_name(name: str) -> None:
    """Refuse a MODEL that is neither a file, a model's folder nor a name on the Hub."""
    path = Path(os.path.expanduser(name))
    if not (name and os.path.exists(path)) and not _HUB_NAME.fullmatch(name):
        raise InvalidInput(
            f"The model {name!r} does not exist. Give a folder, a config.json, or a name on the "
            "Hugging Face Hub."
        )
    if path.is_dir() and not os.path.exists(path / "config.json"):
        raise InvalidInput(f"The folder {name} has no config.json, so it is not a model.")


def _read_config(name: str, trusted: bool, alternative: str) -> Any:
    """Return the config of a causal language model. Any other is refused, with ``alternative``."""
    try:
        config = transformers.AutoConfig.from_pretrained(
            os.path.expanduser(name), trust_remote_code=trusted
        )
    except Exception as error:  # The Hub's, JSON's and the config's own checks share no base.
        _refuse_untrusted(name, error, trusted)
        raise InvalidInput(
            f"Cannot read the config of the model {name!r}. Check the path, or the name and the "
            f"connection to the Hub. Cause: {first_paragraph(error)}"
        ) from error
    if obstacle := architectures.obstacle(config):
        raise InvalidInput(f"{name} {obstacle}. {alternative}")
    return config


def _refuse_untrusted(name: str, error: Exception, trusted: bool) -> None:
    if "trust_remote_code" in str(error) and not trusted:
        raise InvalidInput(
            f"{name} needs code of its own, which was not run. Read that code, and if you trust "
            "it, add --trust-remote-code."
        ) from error


def _from_config(name: str, auto: Any, config: Any, trusted: bool) -> Any:
    try:
        return auto.from_config(config, dtype=torch.float32, trust_remote_code=trusted)
    except OverbrimError:
        raise
    except Exception as error:  # A constructor may raise anything at sizes that do not agree.
        raise InvalidInput(
            f"Cannot build a model from the config of {name}. Check its sizes and names. "
            f"Cause: {first_paragraph(error)}"
        ) from error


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


def meta_model(name: str, trusted: bool, lora: Lora | None) -> Any:
    """Return the model on the meta device. Under adapters, it is quantized as its files are."""
    _check_model_name(name)
    described = _read_config(name, trusted, "Plan it from Python, with overbrim.plan.")
    path = Path(os.path.expanduser(name))
    folder = str(path.parent if path.is_file() else path) if path.exists() else name
    declared = take_quantization(name, described, functools.partial(_fetch_if_there, folder))
    described.get_text_config().use_cache = False
    auto = architectures.auto_class(described)
    with torch.device("meta"):
        model = _from_config(name, auto, described, trusted)
    architectures.restrict_to_text(model)
    if lora is None:
        return model
    require("peft", "--lora", "finetune")
    codecs = {}
    if declared and path.is_dir() and any(map(_WEIGHTS.search, _list(path))):
        stored = overbrim.from_pretrained(path, model_class=auto, trust_remote_code=trusted)
        codecs = stored_codecs.as_loaded(model, stored)
    elif declared:
        codecs = stored_codecs.as_declared(model, declared)
    model = lora.apply(model, lora.choose_targets(model), torch.device("meta"))
    stored_codecs.mark_quantized(model, codecs)
    return model
