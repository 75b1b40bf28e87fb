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
    "overbrim.integrations.lightning",
    "overbrim.integrations.transformers",
]
# Served modules cannot be listed from outside. Their parent packages are described too.
COLOSSALAI_MODULES = """
    booster.plugin context.parallel_mode context.random device.device_mesh
    engine.ophooks._base_ophook gemini.chunk gemini.gemini_mgr gemini.paramhooks initialize
    lazy.lazy_init nn.optimizer nn.parallel.data_parallel registry tensor.d_tensor.layout
    tensor.d_tensor.layout_converter tensor.d_tensor.sharding_spec tensor.process_group
    testing.utils utils.activation_checkpoint utils.common utils.cuda
    utils.memory_tracer.memstats_collector utils.memory_utils.utils utils.model.colo_init_context
    zero.gemini.chunk zero.init_ctx zero.shard_utils zero.sharded_model zero.sharded_optim
    zero.sharded_param.sharded_param zero.sharded_param.sharded_tensor zero.zero_optimizer
"""
# Members that have no underscore, but that only Overbrim's own code uses.
INTERNAL = {
    "ChunkManager": "settings serve release_all evict_idle",
    "DeviceMesh": "peers ranks coordinates",
    "GeminiDDP": "attach scaled_backward end_reading",
    "GeminiManager": "keeps_idle planner",
    "GeminiPlugin": "wrap",
    "Layout": "slices local_part",
    "ShardedParamV2": "defer is_deferred",
    "ZeroDDP": "attach scaled_backward end_reading",
    "ZeroHook": "ignores_activations",
    "ZeroInitContext": "convert",
}
# Torch's own methods, which a wrapper may override or not.
TORCH_METHODS = {"add_param_group", "children", "named_children", "named_modules"}
# Users get these from Overbrim, and never call their constructors.
RETURNED = {"Handle", "ModuleCall"}
# The frameworks own these classes' methods.
SUBCLASSES = {"OverbrimStrategy", "Trainer", "TrainerMixin"}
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
    return sorted(names - TORCH_METHODS - set(INTERNAL.get(cls.__name__, "").split()))


def _member(owner, name):
    value = getattr(owner, name, None)
    if not inspect.isroutine(value) or name in ("__enter__", "__exit__"):
        return {}
    arguments = arguments_of(value)
    if arguments[:1] == ["self"]:
        del arguments[: 1 + (arguments[1:2] == ["/"])]
    return {"arguments": arguments}


def _class(cls, exported):
    bases = [
        base.__name__ if _ours(base) else f"{_package(base)}.{base.__name__}"
        for base in cls.__mro__[1:-1]
        if base in exported or not (_ours(base) or _package(base) in ("abc", "typing"))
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
    classes = [value for value in values.values() if inspect.isclass(value)]
    found = {path: {} for path in modules}
    for path, value in values.items():
        if inspect.isclass(value):
            found[path] = _class(value, classes)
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
    hints = typing.get_type_hints(overbrim.Config).items()
    return {
        name: typing.get_args(hint)
        for name, hint in hints
        if typing.get_origin(hint) is typing.Literal
    }


def describe_colossalai():
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "names.json")
        command = [sys.executable, "-m", "overbrim", "compat", sys.executable, "-m", __name__]
        subprocess.run([*command, output], cwd=ROOT, check=True, timeout=300)
        return json.loads(output.read_text())


def _served_modules():
    leaves = [f"colossalai.{path}".split(".") for path in COLOSSALAI_MODULES.split()]
    paths = {".".join(parts[: end + 1]) for parts in leaves for end in range(len(parts))}
    return {path: importlib.import_module(path) for path in sorted(paths)}


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(_exports(_served_modules())))
