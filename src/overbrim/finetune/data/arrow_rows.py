"""Turns Arrow's rows back into the records that were written to it.

Arrow needs one type a field. ``datasets`` therefore stores a field of mixed types as JSON text,
and pads objects with nulls for the keys that only other rows have. Both are undone here.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from overbrim.finetune.data.jsonfile import Spelled

# The names that lead to a nested field. Lists add no name, and the values of a map add "value".
FieldPath = tuple[str, ...]


def json_fields(schema: Any) -> frozenset[FieldPath]:
    """Return the fields that hold JSON, by their Arrow type or by the metadata of ``datasets``."""
    typed = (path for field in schema for path in _typed_as_json(field.type, (field.name,)))
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return frozenset([*typed, *_described_as_json(described.get("info", {}).get("features"), ())])


def _typed_as_json(kind: Any, path: FieldPath) -> Iterator[FieldPath]:
    import pyarrow

    if getattr(kind, "extension_name", None) == "arrow.json":
        yield path
    elif pyarrow.types.is_struct(kind):
        for field in kind:
            yield from _typed_as_json(field.type, (*path, field.name))
    elif pyarrow.types.is_map(kind):
        yield from _typed_as_json(kind.item_type, (*path, "value"))
    elif hasattr(kind, "value_type"):  # Every kind of list.
        yield from _typed_as_json(kind.value_type, path)


def _described_as_json(feature: Any, path: FieldPath) -> Iterator[FieldPath]:
    """A tool that rewrites a file may keep this description, and store plain strings."""
    if isinstance(feature, list):
        for each in feature:
            yield from _described_as_json(each, path)
    elif not isinstance(feature, dict):
        return
    elif feature.get("_type") == "Json":
        yield path
    elif isinstance(feature.get("_type"), str):
        yield from _described_as_json(feature.get("feature"), path)
    else:
        for name, each in feature.items():
            yield from _described_as_json(each, (*path, name))


def restored(value: Any, encoded: frozenset[FieldPath], path: FieldPath = ()) -> Any:
    """Parse the ``encoded`` fields of a row, and drop the padding. Nulls within JSON are meant."""
    if isinstance(value, str):
        return _parsed(value) if path in encoded else value
    if isinstance(value, list):
        if value and isinstance(value[0], tuple):  # A map comes as pairs.
            return {key: restored(each, encoded, (*path, "value")) for key, each in value}
        return [restored(each, encoded, path) for each in value]
    if not isinstance(value, dict):
        return value
    kept = (pair for pair in value.items() if pair[1] is not None or not path)
    found = {key: restored(each, encoded, (*path, key)) for key, each in kept}
    for role, content in (("role", "content"), ("from", "value")):
        stored = value.get(content)
        if role not in value or not isinstance(stored, str):
            continue
        # Beside a call, "[]" is an empty list of parts.
        if _was_text(stored, found[content]) and not (stored == "[]" and found.get("tool_calls")):
            found[content] = stored
    return found


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_float=Spelled)
    except (ValueError, RecursionError):
        return text  # ``datasets`` checks only a column's first values, and stores the rest as is.


def _was_text(stored: str, parsed: Any) -> bool:
    """Return whether a message's content is a text that merely reads as JSON, such as ``[1, 2]``.

    ``datasets`` stores such a text without quotes.
    """
    if isinstance(parsed, str | None):
        return False
    if isinstance(parsed, list) and parsed and all(map(_is_part, parsed)):
        return False
    # Its own encoder writes no spaces, and escapes what a text would spell out.
    return '": ' in stored or not ("\\u" in stored or "\\/" in stored)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and ("type" in value or value.keys() <= {"text", "thought"})


def restored_as_in_0_2(value: Any, inner: bool = False) -> Any:
    """Drop every nested null, and parse nothing. Only a run that began then reads rows so."""
    if isinstance(value, dict):
        kept = (pair for pair in value.items() if pair[1] is not None or not inner)
        return {key: restored_as_in_0_2(each, True) for key, each in kept}
    return [restored_as_in_0_2(each, True) for each in value] if type(value) is list else value
