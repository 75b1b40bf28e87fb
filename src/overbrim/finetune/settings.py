"""Checks the values of options, reads them from ``--config``, and records them with a run."""

import os
import tomllib
import unicodedata
from collections.abc import Iterator, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from overbrim.config import Config
from overbrim.errors import InvalidInput
from overbrim.finetune.data.decoding import text_blocks
from overbrim.finetune.data.reading import Reading
from overbrim.platform.extras import require

SETTINGS = "finetune.yaml"
# They say where one run writes. Given again, they would overwrite it or be refused.
_NOT_RECORDED = {"config", "output", "resume", "report"}
PATHS = ("model", "data", "eval_data", "chat_template", "disk_dir")
_NULL = "tag:yaml.org,2002:null"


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


def first_paragraph(error: Exception) -> str:
    return str(error).strip().split("\n\n")[0] or type(error).__name__


def fields_of(kind: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that are named like fields of the dataclass ``kind``."""
    return {each.name: options[each.name] for each in fields(kind) if each.name in options}


def config_from(options: Mapping[str, Any]) -> Config:
    given = fields_of(Config, options)
    if given["compile"] is None:
        given["compile"] = "auto"
    return Config(**given)


def as_on_disk(path: str, where: str) -> str:
    """Return the spelling of the path that exists: macOS decomposes accents, and Linux does not."""
    try:
        os.fsencode(path)
    except UnicodeEncodeError:
        raise InvalidInput(
            f"{where}: the locale's encoding cannot spell {path!a}. Set LC_ALL=C.UTF-8."
        ) from None
    spellings = path, unicodedata.normalize("NFC", path), unicodedata.normalize("NFD", path)
    return next((each for each in spellings if os.path.exists(os.path.expanduser(each))), path)


def read_entries(path: Path) -> Iterator[tuple[str, str, Any]]:
    """Yield the place, the key and the value of each option in a YAML or TOML file."""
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


def write_settings(folder: Path, options: Mapping[str, Any]) -> None:
    import yaml

    recorded: dict[str, Any] = {
        name: list(value) if isinstance(value, tuple) else value
        for name, value in options.items()
        if name not in {*_NOT_RECORDED, "trust_remote_code"} and value not in (None, (), [])
    }
    for name in recorded.keys() & PATHS:
        if os.path.exists(path := os.path.expanduser(recorded[name])):
            recorded[name] = os.path.abspath(path)
    heading = f"# To run this again: overbrim finetune --config {SETTINGS}\n"
    text = yaml.safe_dump(recorded, sort_keys=False, allow_unicode=True)
    (folder / SETTINGS).write_text(heading + text, encoding="utf-8")
