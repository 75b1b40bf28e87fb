"""What a config of DeepSpeed or FSDP comes to, and the refusal of what cannot be translated."""

from __future__ import annotations

import difflib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from overbrim.errors import InvalidInput, Unsupported
from overbrim.platform import run_flags

LEFT_TO_PLANNER = "sharding and offload are left to the planner"


@dataclass
class Translation:
    """The settings that both back ends may have. ``honoured`` lists the rest, in words."""

    backend: str
    precision: str | None = None  # "bf16", "fp16", or "no", as Accelerate spells it
    settings: dict[str, Any] = field(default_factory=dict)  # fields of ``Config``
    honoured: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)  # sections that only ask for reports

    def precision_for(self, asked: str) -> str:
        """Return the precision to run in, given the one that the program ``asked`` for."""
        if self.precision not in (None, asked) and asked != "no":
            raise InvalidInput(
                f"The program asks for {asked}, but the {self.backend} config for "
                f"{self.precision}. Make them agree."
            )
        return self.precision or asked

    def say(self, loop: Iterable[str] = ()) -> None:
        """Print what was done, in one line. ``loop`` describes the batch and the clipping."""
        settings = [f"{name} {_brief(value)}" for name, value in self.settings.items()]
        precision = [self.precision] if self.precision in ("bf16", "fp16") else []
        parts = [", ".join([*loop, *self.honoured, *precision, *settings]), LEFT_TO_PLANNER]
        if self.unread:
            parts.append(f"no report is made for {', '.join(self.unread)}")
        done = "; ".join(filter(None, parts))
        run_flags.say_once(f"translated the {self.backend} config: {done}")


def read_config(backend: str, source: Any) -> Mapping[str, Any]:
    """Return a config that is given as a mapping, as JSON text or as the path of a file."""
    if isinstance(source, Mapping):
        return source
    try:
        is_text = os.fspath(source).lstrip().startswith("{")
        config = json.loads(source if is_text else Path(source).expanduser().read_bytes())
    except (OSError, TypeError, ValueError) as error:
        raise InvalidInput(
            f"Cannot read the {backend} config {source}: {error}. Give a dict, or the path of a "
            "JSON file."
        ) from None
    if not isinstance(config, dict):
        raise InvalidInput(f"The {backend} config {source} is no JSON object. Put it in braces.")
    return config


def _brief(value: object) -> str:
    return f"{len(value)} parameters" if isinstance(value, tuple) else str(value)


def refuse_key(backend: str, key: str, value: object, reason: str) -> NoReturn:
    raise Unsupported(f"Overbrim cannot honour {key}={value!r} in the {backend} config: {reason}.")


def refuse_unknown(backend: str, key: str, known: Iterable[str]) -> NoReturn:
    close = difflib.get_close_matches(key, list(known), n=1)
    fix = f"Did you mean {close[0]}?" if close else "Check its spelling, or remove it."
    raise InvalidInput(f"Overbrim does not know {key} in the {backend} config. {fix}")


def refuse_backend(what: str) -> NoReturn:
    """Raise the error for a way of sharding or splitting a model that has no translation."""
    raise Unsupported(
        f"Overbrim does not support {what}: it does the sharding and offloading itself. Under "
        "`overbrim run`, it translates a DeepSpeed or FSDP config that is given to the Trainer or "
        "to Accelerate. In a loop of your own, call overbrim.prepare instead. See "
        "docs/migration.md."
    )
