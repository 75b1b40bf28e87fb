"""Describe the ``overbrim`` command's subcommands and flags, and compare two descriptions."""

from unittest import mock

import typer

from overbrim.cli import main  # The console script's entry point.
from tests.release.signatures import default_text


def _parameters(path, command):
    found = {path: {}}
    positional = [p for p in command.params if p.param_type_name == "argument"]
    for parameter in command.params:
        promise = {"required": True} if parameter.required else {}
        if not parameter.required:
            promise["default"] = default_text(parameter.default)
        if parameter in positional:
            # Users never type an argument's name.
            names, values = [f"<{positional.index(parameter) + 1}>"], parameter.nargs
        else:
            names, values = parameter.opts, 0 if parameter.is_flag else parameter.nargs
            found |= {f"{path} {name}": {"values": 0} for name in parameter.secondary_opts}
        found |= {f"{path} {name}": promise | {"values": values} for name in names}
    for name, subcommand in getattr(command, "commands", {}).items():
        found |= _parameters(f"{path} {name}", subcommand)
    return found


def describe():
    """Map each command, flag and argument to its default and its number of values."""
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        main([])
    return _parameters("overbrim", typer.main.get_command(call.call_args.args[0]))


def broken_flags(old, new):
    for name, promise in old.items():
        if name not in new:
            yield f"{name} is gone"
            continue
        for key in promise.keys() - {"required"}:
            if new[name].get(key) != promise[key]:
                yield f"{name} changed its {key} from {promise[key]} to {new[name].get(key)}"
    for name in new.keys() - old.keys():
        if new[name].get("required") and name.rpartition(" ")[0] in old:
            yield f"{name} is new, and required"
