"""Checks of option values and of MODEL, and the errors for a model that cannot be read."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from overbrim.errors import InvalidInput
from overbrim.finetune import architectures

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)")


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


def read_config(name: str, trusted: bool, alternative: str) -> Any:
    """Return the config of a causal language model. Any other is refused, with ``alternative``."""
    import transformers  # Slow, and the other commands may not need it.

    try:
        config = transformers.AutoConfig.from_pretrained(
            os.path.expanduser(name), trust_remote_code=trusted
        )
    except Exception as error:  # The Hub's, JSON's and the config's own checks share no base.
        refuse_untrusted(name, error, trusted)
        raise InvalidInput(
            f"Cannot read the config of the model {name!r}. Check the path, or the name and the "
            f"connection to the Hub. Cause: {first_paragraph(error)}"
        ) from error
    if obstacle := architectures.obstacle(config):
        raise InvalidInput(f"{name} {obstacle}. {alternative}")
    return config


def refuse_untrusted(name: str, error: Exception, trusted: bool) -> None:
    if "trust_remote_code" in str(error) and not trusted:
        raise InvalidInput(
            f"{name} needs code of its own, which was not run. Read that code, and if you trust "
            "it, add --trust-remote-code."
        ) from error


def unbuildable_config(name: str, error: Exception) -> InvalidInput:
    return InvalidInput(
        f"Cannot build a model from the config of {name}. Check its sizes and names. "
        f"Cause: {first_paragraph(error)}"
    )


def first_paragraph(error: Exception) -> str:
    return str(error).strip().split("\n\n")[0] or type(error).__name__
