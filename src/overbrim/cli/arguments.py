"""The arguments that ``finetune``, ``data`` and ``plan`` have in common."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from overbrim.errors import InvalidInput

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")


def option(metavar: str, text: str, **limits: Any) -> Any:
    return Option(metavar=metavar, help=text, **limits)


def count_option(text: str) -> Any:
    return option("N", text, min=1)


def check_choice(flag: str, value: str | None, *choices: str) -> None:
    if value is not None and value not in choices:
        raise InvalidInput(f"{flag} {value} is unknown. Choose one of: {', '.join(choices)}.")


def split_names(flag: str, text: str | None) -> tuple[str, ...] | None:
    if text is None:
        return None
    names = tuple(name.strip() for name in text.split(","))
    if not all(names) or len(set(names)) < len(names):
        raise InvalidInput(f"{flag} {text!r} must be different names, with commas between them.")
    return names


def is_causal(config: Any) -> bool:
    """Does the model predict each token from those before it?

    ``AutoModelForCausalLM`` alone is no proof: it also builds encoders, which see the token to
    predict, and the decoders of translation models, whose loss does not shift the labels.
    """
    import transformers

    text = config.get_text_config()
    if config.is_encoder_decoder or hasattr(text, "decoder_layers"):
        return False
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        return False
    if config.model_type in ("xlnet", "xlm", "cpmant") or not getattr(text, "is_causal", True):
        return False
    masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if (masked or config.model_type == "bert-generation") and not getattr(
        text, "is_decoder", False
    ):
        return False
    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    return own_code or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING


def check_model_name(name: str) -> None:
    """Refuse a MODEL that is neither a file, a model's folder nor a name on the Hub."""
    path = Path(os.path.expanduser(name))
    if not (name and os.path.exists(path)) and not _HUB_NAME.fullmatch(name):
        raise InvalidInput(
            f"The model {name!r} does not exist. Give a folder, a config.json, or a name on the "
            "Hugging Face Hub."
        )
    if path.is_dir() and not os.path.exists(path / "config.json"):
        raise InvalidInput(f"The folder {name} has no config.json, so it is not a model.")


def unreadable_config(name: str, error: Exception) -> InvalidInput:
    return InvalidInput(
        f"Cannot read the config of the model {name!r}. Check the path, or the name and the "
        f"connection to the Hub. Cause: {first_paragraph(error)}"
    )


def unbuildable_config(name: str, error: Exception) -> InvalidInput:
    return InvalidInput(
        f"Cannot build a model from the config of {name}. Check its sizes and names. "
        f"Cause: {first_paragraph(error)}"
    )


def first_paragraph(error: Exception) -> str:
    return str(error).strip().split("\n\n")[0] or type(error).__name__


Compile = Annotated[bool | None, Option(help="Compile the blocks. Default: where it pays.")]
Fp8 = Annotated[bool, Option(help="Lossy: the blocks' large products run in fp8.")]
