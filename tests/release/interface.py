"""Describe the public names of the Overbrim that is on the path.

Run as a program under ``overbrim compat``, this file describes ``colossalai`` instead.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import subprocess
import sys
import tempfile
import typing
from pathlib import Path

import torch
from torch import nn

import overbrim
from tests.release import ROOT
from tests.release.signatures import arguments_of

MODULES = [
    "overbrim",
    "overbrim.hooks",
    "overbrim.rng",
    "overbrim.integrations.accelerate",
    "overbrim.integrations.diffusers",
    "overbrim.integrations.lightning",
    "overbrim.integrations.transformers",
]
# The modules that docs/colossalai.md names, since served ones cannot be listed from outside.
COLOSSALAI_MODULES = """
    . accelerator booster booster.plugin booster.plugin.dp_plugin_base cluster context.parallel_mode
    context.random device.device_mesh engine.ophooks gemini.chunk gemini.gemini_mgr
    gemini.paramhooks interface lazy lazy.lazy_init logging nn nn.lr_scheduler nn.optimizer
    nn.parallel quantization registry tensor tensor.d_tensor.layout tensor.d_tensor.layout_converter
    tensor.d_tensor.sharding_spec testing utils utils.common utils.cuda
    utils.memory_tracer.memstats_collector utils.memory_utils.utils utils.model.colo_init_context
    zero zero.init_ctx zero.shard_utils zero.sharded_model zero.sharded_optim zero.sharded_param
"""
# Torch's own methods, which a wrapper may override or not.
TORCH_METHODS = {"add_param_group", "children", "named_children", "named_modules"}
# Users get these from Overbrim, and never call their constructors.
RETURNED = {"Handle", "ModuleCall"}
# The frameworks own these classes' methods.
SUBCLASSES = {"Accelerator", "EMAModel", "OverbrimStrategy", "Trainer", "TrainerMixin"}
PROTOCOLS = {"__call__", "__enter__", "__exit__"}


def _package(cls):
    return cls.__module__.partition(".")[0]


def _ours(cls):
    return _package(cls) in ("overbrim", "colossalai")


def _members(cls):
    names = {name for base in cls.__mro__ if _ours(base) for name in vars(base)}
    if dataclasses.is_dataclass(cls):
        names |= {field.name for field in dataclasses.fields(cls)}
    names = {name for name in names if not name.startswith("_") or name in PROTOCOLS}
    return sorted(names - TORCH_METHODS)


def _member(owner, name):
    value = getattr(owner, name, None)
    if not inspect.isroutine(value) or name in ("__enter__", "__exit__"):
        return {}
    arguments = arguments_of(value)
    if arguments[:1] == ["self"]:
        del arguments[: 1 + (arguments[1:2] == ["/"])]
    return {"arguments": arguments}


def _class(cls):
    """How our own classes inherit from each other is private, except for the errors."""
    bases = [
        base.__name__ if _ours(base) else f"{_package(base)}.{base.__name__}"
        for base in cls.__mro__[1:-1]
        if base is overbrim.OverbrimError or not _ours(base)
    ]
    found = {"bases": bases} if bases else {}
    own_constructor = any(_ours(base) and "__init__" in vars(base) for base in cls.__mro__)
    if own_constructor and cls.__name__ not in RETURNED and not issubclass(cls, enum.Enum):
        found |= _member(cls, "__init__")
    return found


def _exports(modules):
    values = {
        f"{path}.{name}": getattr(module, name)
        for path, module in modules.items()
        for name in module.__all__
    }
    found = {}
    for path, value in values.items():
        if inspect.isclass(value):
            found[path] = _class(value)
            members = [] if value.__name__ in SUBCLASSES else _members(value)
        elif callable(value):
            found[path], members = {"arguments": arguments_of(value)}, []
        else:
            found[path], members = {}, _members(type(value))
        found |= {f"{path}.{name}": _member(value, name) for name in members}
    return found


def _results(folder):
    """What the functions return. The classes have no public names, so the calls stand for them."""
    model = nn.Linear(4, 4)
    optimizer = torch.optim.AdamW(model.parameters())
    forecast = overbrim.plan(model, optimizer)
    model, optimizer = overbrim.prepare(model, optimizer)
    stats = overbrim.stats(model)
    pending = overbrim.save(folder / "checkpoint", model, optimizer, wait=False)
    pending.result()
    with overbrim.report(model, folder / "report.html") as report:
        pass
    results = {
        "plan()": (forecast, _members(type(forecast))),
        "prepare()[0]": (model, ["no_sync"]),
        "prepare()[1]": (optimizer, ["backward"]),
        "report()": (report, ["log"]),
        "save()": (pending, _members(type(pending))),
        "stats()": (stats, _members(type(stats))),
    }
    return {
        f"overbrim.{call}.{name}": _member(result, name)
        for call, (result, names) in results.items()
        for name in names
        if hasattr(result, name)
    }


def describe():
    """Map each public name to its ``arguments`` and ``bases``, where it has them."""
    # overbrim.rng is an attribute, which no import statement reaches.
    modules = {
        path: overbrim.rng if path == "overbrim.rng" else importlib.import_module(path)
        for path in MODULES
    }
    with tempfile.TemporaryDirectory() as folder:
        return _exports(modules) | _results(Path(folder))


def config_choices():
    """The words that each field of ``Config`` takes."""
    found = {}
    for name, hint in typing.get_type_hints(overbrim.Config).items():
        for each in (hint, *typing.get_args(hint)):
            if typing.get_origin(each) is typing.Literal:
                found[name] = typing.get_args(each)
    return found


def describe_colossalai():
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "names.json")
        command = [sys.executable, "-m", "overbrim", "compat", sys.executable, "-m", __name__]
        subprocess.run([*command, output], cwd=ROOT, check=True, timeout=300)
        return json.loads(output.read_text())


def _served_modules():
    paths = (f"colossalai.{path}".rstrip(".") for path in COLOSSALAI_MODULES.split())
    return {path: importlib.import_module(path) for path in paths}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_exports(_served_modules())))
