"""Options in a file: ``--config`` reads one, and a run leaves one in its output folder."""

import difflib
import os
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from overbrim.cli.arguments import first_paragraph, option
from overbrim.cli.extras import require
from overbrim.errors import InvalidInput
from overbrim.finetune.data.decoding import text_blocks
from overbrim.finetune.data.reading import Reading, excerpt
from overbrim.finetune.lora import NEED_LORA

SETTINGS = "finetune.yaml"
# They say where one run writes. Given again, they would overwrite it or be refused.
_NOT_RECORDED = {"config", "output", "resume", "report"}
_PATHS = ("model", "data", "eval_data", "chat_template", "disk_dir")
_NAME_LISTS = {"columns", "ignore_columns", "lora_targets"}
_NULL = "tag:yaml.org,2002:null"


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
    for where, key, value in _entries(path.expanduser()):
        name = key.strip().lstrip("-").replace("-", "_").lower()
        if name not in known:
            close = difflib.get_close_matches(name, list(map(str, known)), 1)
            hint = f"Did you mean {close[0]}?" if close else "See overbrim finetune --help."
            raise InvalidInput(f"{where}: {excerpt(key)} is not an option. {hint}")
        if name in values:
            raise InvalidInput(f"{where}: {name} is set twice. Remove one.")
        if name in _PATHS and isinstance(value, str):
            value = _as_on_disk(value, where)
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


def _as_on_disk(path: str, where: str) -> str:
    """Return the spelling of the path that exists: macOS decomposes accents, and Linux does not."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        raise InvalidInput(
            f"{where}: the locale's encoding cannot spell {path!a}. Set LC_ALL=C.UTF-8."
        ) from None
    spellings = path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)
    return next((each for each in spellings if os.path.exists(os.path.expanduser(each))), path)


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


def _entries(path: Path) -> Iterator[tuple[str, str, Any]]:
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):
        raise InvalidInput(f"--config {path} must name a .yaml, .yml or .toml file.")
    text = "".join(text_blocks(path, Reading()))
    if not text.strip():
        raise InvalidInput(f"--config {path} is empty. Put options in it, or leave it out.")
    if path.suffix.lower() != ".toml":
        yield from _yaml_entries(path, text)
        return
    try:
        yield from ((str(path), key, value) for key, value in tomllib.loads(text).items())
    except tomllib.TOMLDecodeError as error:
        raise InvalidInput(f"{path} is not TOML: {error}. Correct it.{_pasted(text)}") from None


def _pasted(text: str) -> str:
    """Name what copying from a web page leaves behind, which a parser's error does not show."""
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("```"):
            return f" Line {number} is a Markdown code fence: remove it."
        if "\xa0" in line:
            return f" Line {number} has a no-break space: type a plain one."
    return ""


def _yaml_entries(path: Path, text: str) -> Iterator[tuple[str, str, Any]]:
    """Values stay text, since YAML would make 010 eight and a split named no False."""
    require("yaml", "--config", "finetune")
    import yaml

    def plain(node: Any, inner: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _NULL and not inner else node.value
        is_list = isinstance(node, yaml.SequenceNode) and not inner
        return [plain(each, True) for each in node.value] if is_list else {}

    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = first_paragraph(error)
        raise InvalidInput(f"{path} is not YAML.{_pasted(text)} Correct it: {cause}") from None
    if root is not None and not isinstance(root, yaml.MappingNode):
        raise InvalidInput(
            f"{path} must hold one option a line, such as `lr: 1e-4`.{_pasted(text)}"
        )
    for key, value in root.value if root else ():
        yield f"{path}, line {key.start_mark.line + 1}", str(plain(key)), plain(value)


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


def write_settings(folder: Path, options: Mapping[str, Any]) -> None:
    import yaml

    recorded: dict[str, Any] = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in options.items()
        if name not in {*_NOT_RECORDED, "trust_remote_code"} and value not in (None, (), [])
    }
    for name in recorded.keys() & _PATHS:
        if os.path.exists(path := os.path.expanduser(recorded[name])):
            recorded[name] = os.path.abspath(path)
    heading = f"# To run this again: overbrim finetune --config {SETTINGS}\n"
    text = yaml.safe_dump(recorded, sort_keys=False, allow_unicode=True)
    (folder / SETTINGS).write_text(heading + text, encoding="utf-8")
