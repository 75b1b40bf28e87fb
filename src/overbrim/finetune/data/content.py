"""Reads a message's text and its reasoning, from keys or from a list of parts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from overbrim.finetune.data.fields import Fields, is_filled
from overbrim.finetune.data.reading import excerpt

# The keys that chat templates read.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Keys that only other tools write. The last two hold lists of parts.
_OTHER_REASONING_KEYS = ("thought", "reasoning_text", "reasoning_details", "thinking_blocks")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_THINKING_PARTS = ("thinking", "think", "thought")
_ENCRYPTED_PARTS = ("redacted_thinking", "reasoning.encrypted")
_OPENAI_PARTS = ("reasoning_text", "summary_text", "reasoning.text", "reasoning.summary")
_REASONING_PARTS = ("reasoning", *_THINKING_PARTS, *_OPENAI_PARTS, *_ENCRYPTED_PARTS)
# Where a part keeps its reasoning. A summary counts only if the reasoning itself is not there.
_REASONING_IN_PART = (*REASONING_KEYS, "think", "thought", "text", "value", "content", "summary")


def read_content(content: Any, keys: dict[str, Any], name: str, fields: Fields) -> str:
    """Return the message's text, and leave its reasoning in ``keys`` as templates take it."""
    for key in keys.keys() & REASONING_KEYS:
        keys[key] = _reasoning_text(keys[key], f"the {key} of {name}", fields)
    if not fields.reading.legacy:
        _move_other_keys(keys, name, fields)
    is_parts = isinstance(content, list)
    text = _read_parts(content, keys, name, fields) if is_parts else fields.text(content, name)
    if not fields.reading.legacy and (reasoning_of(keys) or "</think>" in text):
        # A template that finds an empty key looks no further for the reasoning.
        for key in [key for key in REASONING_KEYS if not keys.get(key, "").strip()]:
            keys.pop(key, None)
    return text


def _move_other_keys(keys: dict[str, Any], name: str, fields: Fields) -> None:
    for key in () if "reasoning" in fields.reading.ignore_columns else _OTHER_REASONING_KEYS:
        value = keys.get(key)
        # Beside a key that templates read, a list only repeats that text with its signatures.
        if isinstance(value, str) or (isinstance(value, list) and not reasoning_of(keys)):
            text = _reasoning_text(keys.pop(key), f"the {key} of {name}", fields)
            _add_reasoning(keys, "reasoning", text, name, fields, source=key)


def _read_parts(content: list[Any], keys: dict[str, Any], name: str, fields: Fields) -> str:
    texts: list[str] = []
    thoughts: dict[str, list[str]] = {}
    for raw in content:
        part = fields.keyed(raw) if isinstance(raw, Mapping) else {"text": raw}
        if fields.pop_marks(part, f"a part of {name}") is False:
            raise fields.refusal(f"a part of {name} is marked not to be learned. Mark the message")
        kind = part.get("type")
        # Gemini flags a text part.
        if kind in _REASONING_PARTS or (part.get("thought") is True and not fields.reading.legacy):
            key = "thinking" if kind in _THINKING_PARTS else "reasoning"
            if key in fields.reading.ignore_columns:
                fields.note(f"{key!r} is ignored, as --ignore-columns asks")
            elif thought := _reasoning_text(part, f"a part of {name}", fields):
                if "".join(texts).strip():
                    raise fields.unsupported(key, f"{name} reasons after its text has begun")
                thoughts.setdefault(key, []).append(thought)
            continue
        found = [part[key] for key in ("text", "value", "content") if part.get(key) is not None]
        if kind not in _TEXT_PARTS or not found:
            raise fields.refusal(f"{name} has a part that is not text ({excerpt(raw)}). Remove it")
        texts.append(fields.text(found[0], name))
    for key, parts in thoughts.items():
        _add_reasoning(keys, key, "\n\n".join(parts), name, fields, source=key)
    return "".join(texts)


def reasoning_of(message: Mapping[str, Any]) -> list[str]:
    """Return the message's reasoning. Servers repeat it under several keys; it counts once."""
    texts = (message.get(key, "").strip() for key in REASONING_KEYS)
    return list(dict.fromkeys(filter(None, texts)))


def _add_reasoning(
    keys: dict[str, Any], key: str, text: str, name: str, fields: Fields, *, source: str
) -> None:
    if not (present := reasoning_of(keys)):
        keys |= {key: text} if text else {}
    elif text.strip() and "".join(text.split()) != "".join(present[0].split()):
        raise fields.unsupported(source, f"{name} has its reasoning twice, and the texts differ")


def _reasoning_text(value: Any, name: str, fields: Fields) -> str:
    """Return the text of a string, of a part, or of a list of parts."""
    if isinstance(value, list):
        texts = [_reasoning_text(each, name, fields) for each in value]
        # Mistral cuts one thought into text parts. Other lists hold paragraphs.
        is_cut = all(isinstance(each, Mapping) and each.get("type") == "text" for each in value)
        return ("" if is_cut else "\n\n").join(filter(None, texts))
    if not isinstance(value, Mapping):
        return fields.text(value, name)
    if (kind := value.get("type")) in _ENCRYPTED_PARTS:
        if kind in fields.reading.ignore_columns:
            fields.note(f"{kind!r} is ignored, as --ignore-columns asks")
            return ""
        raise fields.unsupported(kind, f"{name} is encrypted reasoning, which cannot be learned")
    found = [value[key] for key in _REASONING_IN_PART if type(value.get(key, False)) is not bool]
    if not found or kind not in (*_TEXT_PARTS, *_REASONING_PARTS):
        raise fields.refusal(f"{name} is reasoning with no text ({excerpt(value)}). Remove it")
    return _reasoning_text(next(filter(is_filled, found), ""), name, fields)
