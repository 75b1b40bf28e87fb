"""The output folder's README, in the layout of a model card on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

import overbrim
from overbrim.finetune.settings import SETTINGS

_MARK = "<!-- Written by overbrim finetune. Remove this line to keep your changes. -->"


def write_model_card(folder: Path, base: str, is_adapter: bool, facts: Mapping[str, str]) -> None:
    """A card that the user has made their own is left alone."""
    import yaml

    path = folder / "README.md"
    if path.exists() and _MARK.encode() not in path.read_bytes():
        return
    front = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["overbrim"],
    }
    if not os.path.exists(os.path.expanduser(base)):  # The Hub takes only its own names.
        front["base_model"] = base
    rows = {"Base model": base, **facts}
    lines = [
        f"---\n{yaml.safe_dump(front)}---\n{_MARK}\n",
        f"# {_escaped(folder.resolve().name)}\n",
        f"{'A LoRA adapter' if is_adapter else 'A causal language model'}, trained with Overbrim "
        f"{overbrim.__version__}. `{SETTINGS}` has every setting.\n",
        *(f"- {name}: {_escaped(value)}" for name, value in rows.items()),
    ]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8", errors="backslashreplace")


def _escaped(text: str) -> str:
    """Names of files stay text in Markdown."""
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*_\[\]]", r"\\\g<0>", text)
