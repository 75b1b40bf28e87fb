"""Models that a program loads and calls, but never gives to an Accelerator or a Trainer.

A large one shares the budget until something claims it: see Note [provisional models].
"""

from __future__ import annotations

import dataclasses
import gc
import weakref

import torch
from torch import nn

from overbrim import lazy
from overbrim.blocks.search import find_blocks
from overbrim.config import Config
from overbrim.engine import Listeners, prepare_provisionally, release_holders
from overbrim.errors import InvalidInput, Unsupported
from overbrim.integrations import first_call
from overbrim.platform import run_flags

# A model is large from this size on, or from this share of a stated ``device_memory``.
LARGE_BYTES, _LARGE_SHARE = 512 << 20, 1 / 16

# The Config of each live Accelerator that has one, by an object that it owns, oldest first.
configs = weakref.WeakKeyDictionary[object, Config]()


def load_whole(model: nn.Module, reason: str = "") -> None:
    """Nothing took the model to prepare it, so give it the weights that the stock loader would."""
    release_holders(model.parameters())
    first_call.cancel(model)
    if any(map(lazy.is_lazy, model.parameters())):
        lazy.materialize(model)
        run_flags.say(
            f"{type(model).__name__} is used without having been given to an Accelerator or a "
            f"Trainer, so it is loaded whole. {reason}".rstrip()
        )


def place(model: nn.Module) -> None:
    """Give a lazy model its weights, at its first call: within the budget, if it is large."""
    if not any(map(lazy.is_lazy, model.parameters())):
        return
    config = _config_for(model)
    if not (_is_large(model, config) and _is_on_the_device(model)):
        load_whole(model)
    elif torch.is_grad_enabled() and any(param.requires_grad for param in model.parameters()):
        load_whole(model, "If it is not trained, call requires_grad_(False) to save memory.")
    elif _is_viewed(model):
        load_whole(model, "The program holds a view of its weights, which must follow them.")
    else:
        try:
            plan = prepare_provisionally(model, config, Listeners(_await_call, load_whole))
        except (InvalidInput, Unsupported) as refusal:
            load_whole(model, f"It cannot share the budget: {refusal}")
        else:
            # A model that the program moves or casts in every step is prepared as often.
            run_flags.say_once(
                f"{plan} (given to no Accelerator or Trainer, so each rank has its own)"
            )


def _is_viewed(model: nn.Module) -> bool:
    if any(map(lazy.is_aliased, model.parameters())):
        gc.collect()  # The loader's own tensors, or a released engine's, may wait in a cycle.
    return any(map(lazy.is_aliased, model.parameters()))


def _await_call(model: nn.Module) -> None:
    first_call.on_first_call(model, place)


def _config_for(model: nn.Module) -> Config:
    """Return the program's budgets and placement, with no setting that could change a result."""
    given = next(reversed(list(configs.values())), None) or run_flags.with_flags(None) or Config()
    dtype = max(model.parameters(), key=torch.Tensor.numel).dtype
    return dataclasses.replace(
        given,
        precision="bf16" if dtype == torch.bfloat16 else "fp16" if dtype == torch.half else "fp32",
        activations=given.activations if find_blocks(model) else "auto",
        quantize=None,
        compile=False,
        fp8=False,
        ignore=(),
        mesh=None,
    )


def _is_large(model: nn.Module, config: Config) -> bool:
    nbytes, budget = sum(p.nbytes for p in model.parameters()), config._bytes("device_memory")
    return nbytes >= LARGE_BYTES or (budget is not None and nbytes >= _LARGE_SHARE * budget)


def _is_on_the_device(model: nn.Module) -> bool:
    """False if the program left any of it on the CPU beside a GPU, or put it on another GPU."""
    on_gpu = torch.cuda.is_available()
    where = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    return all(param.device == where for param in model.parameters())
