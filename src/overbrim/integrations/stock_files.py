"""Find, read and write state in the stock frameworks' files, without holding a whole model."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overbrim import lazy
from overbrim.checkpoints import collective_errors
from overbrim.chunks.chunk import Slot
from overbrim.chunks.storage_format import master_dtype
from overbrim.engine import deferred_master, engine_behind, engine_of
from overbrim.errors import CheckpointError
from overbrim.platform.torch_private import internals

SCALER = "scaler.pt"
FROM_WEIGHTS = (
    "To start from the weights alone, load them into the model, as from_pretrained does, and "
    "train without resuming."
)
# DeepSpeed's folder under the Trainer. Elsewhere the program names it, so its files tell.
_DEEPSPEED, _DEEPSPEED_FILES = re.compile(r"global_step\d+(_universal)?"), "*_model_states.pt"
# FSDP without torch.distributed.checkpoint, XLA's FSDP, and SageMaker's model parallelism.
_PER_RANK = re.compile(
    r"(optimizer|pytorch_model_fsdp)(_\d+)?_rank\d+\.bin|rank\d+-of-\d+-optimizer\.pt"
    r"|optimizer\.pt_[\d_]+"
)


def read(path: Path) -> Any:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def deferred_state_dict(model: nn.Module, *, exact: bool = False) -> dict[str, Any]:
    """Return a state dict whose lazy tensors read the masters when they are used, on any rank.

    They have the parameters' dtypes. With ``exact``, trained ones keep their masters'.
    """
    engine, state = engine_behind(model), model.state_dict(keep_vars=True)

    def defer(value: Tensor) -> Tensor:
        assert engine is not None
        if (owner := engine.owner_of(value)) is None:
            return value.detach()
        dtype = master_dtype(owner.dtype) if exact and value.requires_grad else owner.dtype
        if isinstance(owner, Slot):
            return deferred_master(engine, owner, dtype)
        return owner.master().to("cpu", dtype, copy=True)

    # Tied names share one tensor.
    tensors = {id(value): value for value in state.values() if isinstance(value, Tensor)}
    made = {key: defer(value) for key, value in tensors.items()}
    state.update({key: made.get(id(value), value) for key, value in state.items()})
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
    own = {"scale": scale.pop("value"), internals.SCALER_GOOD_STEPS: scale.pop("good_steps")}
    return torch.amp.GradScaler("cpu").state_dict() | own | scale  # It skips keys that are not its.


def is_scaler_state(value: object) -> bool:
    """A disabled ``GradScaler`` saves an empty dict, which does not count."""
    return isinstance(value, Mapping) and {"scale", internals.SCALER_GOOD_STEPS} <= value.keys()


def load_scaler_state(model: nn.Module, saved: Mapping[str, Any]) -> None:
    if saved:
        counters = saved[internals.SCALER_GOOD_STEPS], saved.get("tolerated", 0)
        engine_of(model, "").set_loss_scale(saved["scale"], *counters)


def write_loss_scale(folder: Path, model: nn.Module) -> None:
    if (state := scaler_state(model)) is not None:
        torch.save(state, folder / SCALER)


def read_scaler_state(folder: Path) -> dict[str, Any]:
    return read(folder / SCALER) if (folder / SCALER).is_file() else {}


def numbered(name: str, index: int) -> str:
    """Return Accelerate's name for the file of the model or optimizer at ``index``."""
    stem, dot, suffix = name.partition(".")
    return f"{stem}_{index}{dot}{suffix}" if index else name


def optimizer_paths(folder: Path, index: int = 0) -> list[Path]:
    """Return where Accelerate puts an optimizer's state: whole, and sharded by FSDP."""
    return [folder / numbered("optimizer.bin", index), folder / f"optimizer_{index}"]


def fsdp_weight_paths(folder: Path, index: int = 0) -> list[Path]:
    """Return where Accelerate puts a model's weights under FSDP: whole, and sharded."""
    whole = numbered("pytorch_model_fsdp.bin", index)
    return [folder / whole, folder / f"pytorch_model_fsdp_{index}"]


def unreadable_paths(folder: Path) -> list[Path]:
    """Return the shards that only the backend that wrote them can put together."""
    return [
        path
        for path in sorted(folder.iterdir())
        if _PER_RANK.fullmatch(path.name)
        or _DEEPSPEED.fullmatch(path.name)
        or any(path.glob(_DEEPSPEED_FILES))
    ]


def newest(paths: Iterable[Path]) -> Path | None:
    """One run may have written over another's folder. Of equally new paths, return the first."""
    return max(filter(Path.exists, paths), key=lambda path: path.stat().st_mtime, default=None)


def refuse_unreadable(folder: Path, readable: Path | None = None) -> None:
    """Raise if the folder has such shards, unless ``readable`` state was written after them."""
    path = newest([*filter(None, [readable]), *unreadable_paths(folder)])
    if path is None or path == readable:
        return
    if path.is_dir():
        raise CheckpointError(
            f"{folder} has DeepSpeed's shards in {path.name}, which Overbrim cannot read. "
            f"{FROM_WEIGHTS} If it has no file of weights, its zero_to_fp32.py makes one."
        )
    raise CheckpointError(
        f"{path} is one rank's part of the state, which Overbrim cannot put together. Resume with "
        f"the backend that wrote it, and save with FSDP's FULL_STATE_DICT. {FROM_WEIGHTS}"
    )


def failing_together(source: object, models: Iterable[nn.Module]) -> AbstractContextManager[None]:
    """Raise one rank's error on all ranks. Collective; the block itself must run no collective."""
    engine = next(filter(None, map(engine_behind, models)), None)
    return collective_errors.failing_together(engine, "loading a checkpoint", f"load {source}")
