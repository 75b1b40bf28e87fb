"""State in the form that the stock frameworks write, without holding a whole model."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.chunks.chunk import Slot
from overbrim.chunks.storage_format import master_dtype
from overbrim.engine import deferred_master, engine_behind, engine_of
from overbrim.errors import CheckpointError
from overbrim.platform.torch_private import internals

SCALER = "scaler.pt"


def read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def deferred_state_dict(model: nn.Module, *, exact: bool = False) -> dict[str, Any]:
    """Return a state dict whose lazy tensors read the masters when they are used, on any rank.

    They have the parameters' dtypes. With ``exact``, trained ones keep their masters'.
    """
    engine, state, made = engine_behind(model), model.state_dict(keep_vars=True), {}
    assert engine is not None
    for key, value in state.items():
        if not isinstance(value, Tensor):
            continue
        if id(value) in made:  # Tied names share one tensor.
            pass
        elif (owner := engine.owner_of(value)) is None:
            made[id(value)] = value.detach()
        else:
            dtype = owner.dtype
            dtype = master_dtype(dtype) if exact and value.requires_grad else dtype
            if isinstance(owner, Slot):
                made[id(value)] = deferred_master(engine, owner, dtype)
            else:
                made[id(value)] = owner.master().to("cpu", dtype, copy=True)
        state[key] = made[id(value)]
    return state


def check_weights(
    model: nn.Module, saved: Mapping[str, Tensor], source: object, *, strict: bool
) -> None:
    """Refuse tensors that do not suit the model. They may leave out tied names."""
    own = model.state_dict(keep_vars=True)
    covered = {id(own[key]) for key in saved if key in own}
    problems = [
        f"{key} of shape {list(value.shape)}, but the model's is {list(own[key].shape)}"
        for key, value in saved.items()
        if isinstance(own.get(key), nn.Parameter) and value.shape != own[key].shape
    ]
    if strict:
        problems += [f"no {key}" for key, value in own.items() if id(value) not in covered]
        problems += [f"{key}, which the model lacks" for key in saved if key not in own]
    for problem in problems:
        raise CheckpointError(
            f"{source} has {problem}. Build the model as it was when it was saved."
        )


def load_weights(model: nn.Module, saved: Mapping[str, Tensor]) -> None:
    """Load tensors that ``check_weights`` has passed, and that may be lazy. Collective."""
    own = model.state_dict(keep_vars=True)
    # Parameters are computed one module at a time. The rest goes to the modules' own code.
    small = {
        key: lazy.compute(value)
        for key, value in saved.items()
        if lazy.is_lazy(value) and key in own and not isinstance(own[key], nn.Parameter)
    }
    model.load_state_dict({**saved, **small}, strict=False)


def scaler_state(model: nn.Module) -> dict[str, Any] | None:
    """Return the loss scale as a ``GradScaler`` would save it, or None unless there is one."""
    if (scale := engine_of(model, "").loss_scale_state()) is None:
        return None
    own = {"scale": scale["value"], internals.SCALER_GOOD_STEPS: scale["good_steps"]}
    return torch.amp.GradScaler("cpu").state_dict() | own


def is_scaler_state(value: object) -> bool:
    """A disabled ``GradScaler`` saves an empty dict, which does not count."""
    return isinstance(value, Mapping) and {"scale", internals.SCALER_GOOD_STEPS} <= value.keys()


def load_scaler_state(model: nn.Module, saved: Mapping[str, Any]) -> None:
    if saved:
        engine_of(model, "").set_loss_scale(saved["scale"], saved[internals.SCALER_GOOD_STEPS])


def write_loss_scale(folder: Path, model: nn.Module) -> None:
    if (state := scaler_state(model)) is not None:
        torch.save(state, folder / SCALER)


def read_scaler_state(folder: Path) -> dict[str, Any]:
    return read(folder / SCALER) if (folder / SCALER).is_file() else {}
