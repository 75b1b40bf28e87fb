"""A checkpoint is a folder: Lightning's own small file, and the state that this file names.

If a hook has edited the weights in it, it is the file that a stock strategy would write.
"""

from __future__ import annotations

import functools
import operator
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from overbrim import lazy
from overbrim.checkpoints import save
from overbrim.checkpoints.arguments import as_folder
from overbrim.checkpoints.collective_errors import failing_together
from overbrim.checkpoints.reader import Reader
from overbrim.checkpoints.serialization import StoredTensor, decode
from overbrim.checkpoints.staging import sync
from overbrim.engine import engine_of
from overbrim.errors import CheckpointError, RankFailure
from overbrim.integrations import fsdp_files, stock_files, stock_optimizers
from overbrim.lazy.storage import lazy_storage_of
from overbrim.optim.support import params_of
from overbrim.platform.torch_private import internals

STATE_KEY, STOCK_SCALER = "overbrim_state", "MixedPrecision"
_FILE, _STATE = "lightning.pt", "overbrim-state-"
_FSDP_FILE = "meta.pt"


def write(strategy: Any, checkpoint: dict[str, Any], path: Any) -> None:
    """Collective. The small file goes last, so a killed save leaves the old checkpoint whole."""
    folder, model = as_folder(path, "save_checkpoint"), strategy.lightning_module
    engine = engine_of(model, "save_checkpoint")
    optimizers = strategy.optimizers if checkpoint.get("optimizer_states") else []
    token = secrets.token_hex(8)
    # A file or a link that is in the way stays there until its successor is complete.
    in_the_way = folder.is_file() or folder.is_symlink()
    home = folder.with_name(f".{folder.name}-{token}") if in_the_way else folder
    home, name = strategy.broadcast((home, _STATE + token))
    save(home / name, model, optimizers)

    with failing_together(engine, "save_checkpoint", f"save to {folder}"):
        if strategy.is_global_zero:
            with _replacing(home / _FILE) as new:
                strategy.checkpoint_io.save_checkpoint(checkpoint | {STATE_KEY: name}, new)
            for old in home.glob(f"{_STATE}*"):
                if old.name != name:
                    shutil.rmtree(old)
            if home != folder:
                folder.unlink()
                home.rename(folder)


def write_stock(strategy: Any, checkpoint: dict[str, Any], path: Any) -> None:
    """Collective. Rank 0 holds the tensors that are left in it, and each rank optimizer state."""
    file, model = as_folder(path, "save_checkpoint"), strategy.lightning_module
    engine, checkpoint = engine_of(model, "save_checkpoint"), dict(checkpoint)
    if checkpoint.get("optimizer_states"):
        checkpoint["optimizer_states"] = [each.state_dict() for each in strategy.optimizers]
        if (scale := stock_files.scaler_state(model)) is not None:
            checkpoint[STOCK_SCALER] = scale
    with failing_together(engine, "save_checkpoint", f"save to {file}"):
        if strategy.is_global_zero:
            with _replacing(file) as new:
                strategy.checkpoint_io.save_checkpoint(checkpoint, new)
                if (file / _FILE).is_file() and not file.is_symlink():
                    shutil.rmtree(file)


def write_alone(strategy: Any, checkpoint: dict[str, Any], path: Any) -> None:
    """Save the weights while the other ranks wait, and still serve their shards."""
    file, reason = as_folder(path, "save_checkpoint"), "Only this rank failed"
    if file.exists():  # Training can resume from that one, and could not from this.
        warnings.warn(f"{reason}, so {file} is left as it was.", stacklevel=2)
        return
    try:
        with _replacing(file) as new:
            weights = {k: v for k, v in checkpoint.items() if k != "optimizer_states"}
            strategy.checkpoint_io.save_checkpoint(weights, new)
    except RankFailure as error:  # It must not hide the exception that is on its way.
        warnings.warn(f"{file} cannot be saved. {error}", stacklevel=2)
    else:
        warnings.warn(f"{reason}, so {file} has the weights and no optimizer state.", stacklevel=2)


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    new = path.with_name(f".{path.name}-{secrets.token_hex(4)}.partial")
    yield new
    sync(new)
    new.replace(path)
    sync(path.parent)


def read(strategy: Any, path: Any, **options: Any) -> dict[str, Any]:
    """Return Lightning's part of a folder, or all of a stock checkpoint."""
    if not Path(path).is_dir():
        return strategy.checkpoint_io.load_checkpoint(path, **options)
    folder = as_folder(path, "ckpt_path")
    if not (folder / _FILE).is_file():
        if (folder / _FSDP_FILE).is_file():
            small = strategy.checkpoint_io.load_checkpoint(folder / _FSDP_FILE, **options)
            return small | _read_fsdp(folder)
        stock_files.refuse_unreadable(folder)
        raise CheckpointError(
            f"{folder} has no {_FILE}. Give a checkpoint that OverbrimStrategy has finished "
            "writing, or a stock one."
        )
    checkpoint = strategy.checkpoint_io.load_checkpoint(folder / _FILE, **options)
    return checkpoint | {STATE_KEY: folder / Path(checkpoint[STATE_KEY]).name}


def _read_fsdp(folder: Path) -> dict[str, Any]:
    """Return the lazy state in a folder of ``FSDPStrategy`` or ``ModelParallelStrategy``."""
    saved = fsdp_files.read_sharded(folder)
    weights = saved["model" if "model" in saved else "state_dict"]
    count = sum(key.startswith("optimizer_") for key in saved)
    states = [{"state": {}} | saved[f"optimizer_{index}"] for index in range(count)]
    found = {"state_dict": {fsdp_files.plain_name(key): value for key, value in weights.items()}}
    return found | ({"optimizer_states": states} if states else {})


def load_stock_state(strategy: Any, checkpoint: Mapping[str, Any]) -> None:
    """Load the optimizers and the loss scale from a stock checkpoint. Collective."""
    model, optimizers = strategy.lightning_module, strategy.optimizers
    source, saved = model.trainer.ckpt_path, checkpoint["optimizer_states"]
    with stock_files.failing_together(source, [model]):
        if saved and len(saved) != len(optimizers):  # A hook may have emptied it on purpose.
            raise CheckpointError(
                f"{source} has {len(saved)} optimizers, and configure_optimizers gave "
                f"{len(optimizers)}. Build them as they were. {stock_files.FROM_WEIGHTS}"
            )
        pairs = zip(optimizers, saved, strict=False)
        states = [_fitted(state, optimizer, model, source) for optimizer, state in pairs]
    for optimizer, state in zip(optimizers, states, strict=False):
        optimizer.load_state_dict(state)
    # Its key is the name of the precision plugin's class, which differs between strategies.
    for scale in filter(stock_files.is_scaler_state, checkpoint.values()):
        stock_files.load_scaler_state(model, scale)


def _fitted(saved: Any, optimizer: Any, model: Any, source: object) -> Any:
    keys = [key for group in saved.get("param_groups", ()) for key in group["params"]]
    # In a file of FSDP, a number is a position in the model. torch's own count from 0 in order.
    if all(isinstance(key, int) for key in keys) and len(keys) == len(params_of(optimizer)):
        params = list(model.parameters())
        if keys != list(range(len(keys))):
            saved = stock_optimizers.by_position(saved, optimizer, dict(enumerate(params)), source)
        elif _reads_both_ways(saved, optimizer, params):
            raise CheckpointError(
                f"{source} numbers its parameters in the optimizer's order, or in the model's if "
                "FSDP wrote it. Here the two differ, and the shapes suit both. If FSDP wrote it, "
                "list each group in the model's order. If not, give each saved group its "
                "'param_names' in on_load_checkpoint."
            )
    return stock_optimizers.fitted(saved, optimizer, model, source)


def _reads_both_ways(saved: Any, optimizer: Any, params: list[Any]) -> bool:
    """Return whether FSDP's numbering would fit too, and give some parameter another's state."""
    ours = params_of(optimizer)
    if len(params) < len(ours) or all(map(operator.is_, ours, params)) or not saved["state"]:
        return False
    for theirs, group in zip(saved["param_groups"], optimizer.param_groups, strict=False):
        by_fsdp = {id(params[key]) for key in theirs["params"]}
        if "param_names" in theirs or by_fsdp != set(map(id, group["params"])):
            return False
    return all(a.shape == b.shape for a, b in zip(ours, params, strict=False))


class ShownWeights:
    """A ``state_dict`` of lazy tensors as the checkpoint hooks got it, to find their edits."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self._given = {key: (value, _history(value)) for key, value in state.items()}

    def keys(self) -> set[str]:
        return set(self._given)

    def additions(self, state: Mapping[str, Any] | None) -> dict[str, Any] | None:
        """Return the entries that the hooks added, or None if they changed or removed any."""
        if state is None:
            return None
        for key, (value, history) in self._given.items():
            if key not in state or state[key] is not value or _history(value) != history:
                return None
        return {key: value for key, value in state.items() if key not in self._given}


def _history(value: Any) -> object:
    """Any edit changes this: for a lazy tensor, also one through ``.data``."""
    if lazy.is_lazy(value):
        return lazy_storage_of(value).version
    return internals.version(value) if isinstance(value, Tensor) else None


def saved_weights(folder: Path) -> dict[str, Any]:
    """Return the ``state_dict`` in a folder of ``overbrim.save``, with lazy parameters."""
    reader = Reader(folder)

    def defer(stored: StoredTensor) -> Tensor:
        return lazy.deferred(functools.partial(reader.whole, stored), stored.shape, stored.dtype)

    try:
        reader.index()
        metadata = reader.metadata(0)
        params = {key: decode(value, defer) for key, value in metadata["parameters"].items()}
        return params | {key: decode(each, reader.whole) for key, each in metadata["state"].items()}
    except Exception:
        reader.verify(0, 1)  # ``load`` checks the bytes only later. This names a damaged file.
        raise
