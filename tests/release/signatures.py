"""Signatures as lists of text, and whether one takes every call that another took."""

import inspect
from inspect import Parameter


def default_text(value):
    """Free of module paths and addresses, which promise nothing."""
    if isinstance(value, float) and value.is_integer():
        return repr(int(value))
    if inspect.isclass(value) or inspect.isroutine(value):
        return value.__name__
    return "<object>" if " at 0x" in repr(value) else repr(value)


def arguments_of(function):
    """As Python writes them, without annotations: ``["model", "/", "*", "wait=True"]``."""
    arguments, last = [], None
    for name, parameter in inspect.signature(function).parameters.items():
        kind = parameter.kind
        if last is Parameter.POSITIONAL_ONLY and kind is not last:
            arguments.append("/")
        if kind is Parameter.KEYWORD_ONLY and last not in (kind, Parameter.VAR_POSITIONAL):
            arguments.append("*")
        if parameter.default is not Parameter.empty:
            name += f"={default_text(parameter.default)}"
        stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
        arguments.append(stars.get(kind, "") + name)
        last = kind
    return arguments + ["/"] * (last is Parameter.POSITIONAL_ONLY)


def _parse(arguments):
    """Map each name, or each position that has none, to its position and its default."""
    found, starred = {}, False
    unnamed = arguments.index("/") if "/" in arguments else 0
    for position, text in enumerate(text for text in arguments if text != "/"):
        name, _, default = text.partition("=")
        if name.startswith("**"):
            found["**kwargs"] = None, "()"
        elif name.startswith("*"):
            starred = True
            if name != "*":
                found["*args"] = position, "()"
        else:
            key = position if position < unnamed else name
            found[key] = None if starred else position, default or None
    return found


def broken_arguments(old, new):
    """Say why a call that fits ``old`` could fail, or mean something else, with ``new``."""
    old, new = _parse(old), _parse(new)
    by_position = {position: key for key, (position, _) in new.items()}
    for key, (position, default) in old.items():
        now = by_position.get(key) if isinstance(key, int) else key
        if now not in new:
            yield f"lost the argument {key}"
            continue
        new_position, new_default = new.pop(now)
        if position not in (None, new_position):
            yield f"moved the argument {key}"
        if default not in (None, new_default):
            yield f"changed the default of {key} from {default} to {new_default or 'none at all'}"
    yield from (f"requires {key}" for key, (_, default) in new.items() if default is None)


def broken_names(old, new):
    """Compare two results of ``interface.describe``."""
    for name, promise in old.items():
        if name not in new:
            yield f"{name} is gone"
        elif "arguments" in promise and "arguments" not in new[name]:
            yield f"{name} cannot be called"
        else:
            faults = broken_arguments(promise.get("arguments", []), new[name].get("arguments", []))
            if "arguments" in promise:
                yield from (f"{name} {fault}" for fault in faults)
            for base in set(promise.get("bases", [])) - set(new[name].get("bases", [])):
                yield f"{name} is no longer a {base}"
