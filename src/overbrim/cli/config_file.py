"""``--config``: a file's values become the defaults of the options."""

from __future__ import annotations

import difflib
from pathlib import Path
from typing import Annotated, Any

import typer

from overbrim.cli.options import option
from overbrim.errors import InvalidInput
from overbrim.finetune import settings
from overbrim.finetune.data.reading import excerpt
from overbrim.finetune.lora import NEED_LORA

_NAME_LISTS = {"columns", "ignore_columns", "lora_targets"}


def _load(context: typer.Context, path: Path | None) -> Path | None:
    """Make the file's values the defaults, so that flags take precedence."""
    if path is None:
        return None
    root: Any = context.find_root().command
    own = {each.name: each for each in context.command.params}
    # So that `data` takes the file of a run.
    known = {each.name: each for each in root.commands["finetune"].params} | own
    del known["config"]
    values: dict[str, Any] = {}
    for where, key, value in settings.read_entries(path.expanduser()):
        name = key.strip().lstrip("-").replace("-", "_").lower()
        if name not in known:
            close = difflib.get_close_matches(name, list(map(str, known)), 1)
            hint = f"Did you mean {close[0]}?" if close else "See overbrim finetune --help."
            raise InvalidInput(f"{where}: {excerpt(key)} is not an option. {hint}")
        if name in values:
            raise InvalidInput(f"{where}: {name} is set twice. Remove one.")
        if name in settings.PATHS and isinstance(value, str):
            value = settings.as_on_disk(value, where)
        values[name] = _checked(context, known[name], value, where)
    if values.get("trust_remote_code"):
        raise InvalidInput(
            f"{path}: a file cannot allow a model's code to run. Remove trust_remote_code, and "
            "give --trust-remote-code."
        )
    context.default_map = {k: v for k, v in values.items() if k in own and v is not None}
    return path


ConfigFile = Annotated[
    Path | None,
    option("FILE", "Options in YAML or TOML; flags win.", callback=_load, is_eager=True),
]


def _checked(context: typer.Context, parameter: Any, value: Any, where: str) -> Any:
    """Check the value as if it were typed, so that neither 1.5 nor true passes for a count."""
    if value in (None, []):
        return None
    items = value if isinstance(value, list) else [value]
    several = parameter.multiple or parameter.name in _NAME_LISTS
    if any(isinstance(item, list | dict) for item in items) or (items is value and not several):
        raise InvalidInput(f"{where}: {parameter.name} takes a single value. Remove the nesting.")
    texts = [str(item) for item in items]
    try:
        return parameter.process_value(context, texts if parameter.multiple else ",".join(texts))
    except typer.BadParameter as error:
        raise InvalidInput(f"{where}: {parameter.name} is wrong: {error.message}") from None


def resolve_conflicts(context: typer.Context) -> dict[str, Any]:
    """Return the options, less those of the file that a flag contradicts."""
    names = (str(each.name) for each in context.command.params)
    options = {name: context.params[name] for name in names if name in context.params}

    def source(name: str) -> str:
        return getattr(context.get_parameter_source(name), "name", "")

    overruled = {"steps": ["epochs"], "epochs": ["steps"]}
    if not options["lora"]:
        overruled["lora"] = list(NEED_LORA)
    for flag, others in overruled.items():
        if source(flag) == "COMMANDLINE":
            options |= {name: None for name in others if source(name) == "DEFAULT_MAP"}
    return options
