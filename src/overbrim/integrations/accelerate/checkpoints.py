"""``save_state`` and ``load_state``. The stock methods run, but hold no whole model or optimizer.

A folder has the stock files. Only the state of a large optimizer is elsewhere: in a folder of
``overbrim.save``, with the masters, which its ``optimizer.bin`` names.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import accelerate
from torch import Tensor, nn

from overbrim.checkpoints import save
from overbrim.checkpoints.exporting import write_tensors
from overbrim.checkpoints.rival_files import MODEL_FILES, set_aside
from overbrim.engine import PreparedOptimizer, engine_of, live_models
from overbrim.errors import CheckpointError, Unsupported
from overbrim.integrations import fsdp_files, stock_files, stock_optimizers
from overbrim.integrations.accelerate.models import root_of
from overbrim.integrations.frameworks import load_state
from overbrim.integrations.pretrained_files import open_weights
from overbrim.integrations.stock_files import numbered
from overbrim.optim.support import params_of

_KEY, _SCHEDULER = "overbrim_state", "scheduler.bin"
# With less of a model in training, ``save`` would mostly write frozen weights once more.
_SHARDED_SHARE = 0.25


class _StandIn:
    """Takes an optimizer's place in the Accelerator's list, for the stock code to save."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper, self.folder_name = wrapper, ""

    def state_dict(self) -> dict[str, Any]:
        return {_KEY: self.folder_name} if self.folder_name else self.wrapper.state_dict()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapper, name)


class _Operation:
    """One call. Its hook runs after the program's own, and takes the models that those left."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._stand_ins = [_StandIn(wrapper) for wrapper in accelerator._optimizers]
        self._trained: dict[nn.Module, list[_StandIn]] = {}
        roots = {engine_of(root, ""): root for root in live_models()}
        for each in self._stand_ins:
            if isinstance(each.optimizer, PreparedOptimizer):
                self._trained.setdefault(roots[each.optimizer.engine], []).append(each)

    @contextmanager
    def _intercepting(self, register: Any, hook: Any) -> Iterator[None]:
        """Inside the block, the stock method calls ``hook`` and sees the stand-in optimizers."""
        with patch.object(self._accelerator, "_optimizers", self._stand_ins), register(hook):
            yield


class Saving(_Operation):
    def __init__(self, accelerator: Any, safetensors: bool) -> None:
        super().__init__(accelerator)
        self._safetensors = safetensors
        self._rivals: list[Path] = []  # older weights, in the format that is not being written
        if accelerator.project_configuration.save_on_each_node and self._trained:
            raise Unsupported(
                "Overbrim does not support save_on_each_node: all ranks write one checkpoint. "
                "Save to a file system that they share."
            )
        listed = {root_of(accelerator.unwrap_model(model)) for model in accelerator._models}
        self._sharded = [r for r in self._trained if r not in listed or not _mostly_frozen(r)]
        for index, root in enumerate(self._sharded):
            for stand_in in self._trained[root]:
                stand_in.folder_name = numbered("overbrim", index)

    @contextmanager
    def active(self) -> Iterator[None]:
        with self._intercepting(self._accelerator.register_save_state_pre_hook, self._write):
            yield
        for path in self._rivals:
            set_aside(path)

    def deferred_weights(self, model: nn.Module) -> dict[str, Any]:
        # Where no other file has the masters, this one must.
        exact = root_of(model) not in self._sharded
        return stock_files.deferred_state_dict(model, exact=exact)

    def _write(self, models: Any, weights: list[dict[str, Tensor]], output_dir: str) -> None:
        folder, writes = Path(output_dir), self._accelerator.is_main_process
        if writes:
            other = "pytorch_model.bin" if self._safetensors else "model.safetensors"
            self._rivals = [folder / numbered(other, index) for index in range(len(weights))]
        if self._safetensors:
            for index, tensors in enumerate(weights if writes else ()):
                write_tensors(folder / numbered("model.safetensors", index), tensors)
            weights.clear()
        for root in self._sharded:
            stand_ins = self._trained[root]
            save(folder / stand_ins[0].folder_name, root, [each.optimizer for each in stand_ins])
        for root in self._trained if writes else ():
            stock_files.write_loss_scale(folder, root)


def _mostly_frozen(root: nn.Module) -> bool:
    engine = engine_of(root, "")
    trained_numel = sum(slot.numel for slot in engine.trainable_slots())
    return trained_numel < _SHARDED_SHARE * sum(slot.numel for slot in engine.all_slots())


class Loading(_Operation):
    """Checks all models and optimizers, and then loads them. The stock code loads the rest."""

    def __init__(self, accelerator: Any, load_kwargs: dict[str, Any], *, strict: bool) -> None:
        super().__init__(accelerator)
        self._load_kwargs, self._strict = load_kwargs, strict

    def active(self) -> AbstractContextManager[None]:
        return self._intercepting(self._accelerator.register_load_state_pre_hook, self._read)

    def _read(self, models: list[nn.Module], input_dir: str) -> None:
        folder = Path(input_dir)
        with stock_files.failing_together(folder, self._accelerator._models):
            states = {each: self._read_state(folder, i) for i, each in enumerate(self._stand_ins)}
            own = {
                root: folder / Path(states[first][_KEY]).name
                for root, (first, *_) in self._trained.items()
                if _KEY in states[first]
            }
            weights = [
                (model, self._open_weights(folder, index, model))
                for index, model in enumerate(models)
                if root_of(self._accelerator.unwrap_model(model)) not in own
            ]
            self._check_schedulers(folder)
            scale = stock_files.read_scaler_state(folder)
        for root, stand_ins in self._trained.items():
            if root in own:
                load_state(own[root], root, [each.optimizer for each in stand_ins])
            else:
                stock_files.load_scaler_state(root, scale)
        for model, saved in weights:
            stock_files.load_weights(model, saved)
        for stand_in, state in states.items():
            if _KEY not in state:
                stand_in.wrapper.load_state_dict(state)
        self._warn_of_unread(folder)
        # The stock code goes on with these two lists.
        models.clear()
        self._stand_ins.clear()

    def _read_state(self, folder: Path, index: int) -> Any:
        optimizer = self._stand_ins[index].optimizer
        paths = stock_files.optimizer_paths(folder, index)
        stock_files.refuse_unreadable(folder, path := stock_files.newest(paths))
        if path is None:
            raise _missing(paths[0], "optimizers")
        # A prepared optimizer copies its state. Any other would keep the file mapped.
        prepared = isinstance(optimizer, PreparedOptimizer)
        options = {"map_location": "cpu", "mmap": prepared} | self._load_kwargs
        load = functools.partial(accelerate.utils.load, **options)
        saved = stock_optimizers.read(path, optimizer, load)
        if _KEY not in saved:
            return stock_optimizers.fitted(saved, optimizer, self._model_of(optimizer), path)
        if not prepared:
            raise CheckpointError(
                f"{path} is of an optimizer that was prepared with its model, and this one was "
                "not. Prepare the models and optimizers as they were when it was saved."
            )
        return saved

    def _model_of(self, optimizer: Any) -> nn.Module:
        """Under FSDP an optimizer has one model, whose names key its state."""
        held = set(map(id, params_of(optimizer)))
        models = self._accelerator._models
        return next((m for m in models if held & set(map(id, m.parameters()))), nn.Module())

    def _open_weights(self, folder: Path, index: int, model: nn.Module) -> dict[str, Tensor]:
        files = [folder / numbered(name, index) for name in MODEL_FILES]
        plain = next(filter(Path.is_file, files), files[0])
        path = stock_files.newest([plain, *stock_files.fsdp_weight_paths(folder, index)])
        if path is None:
            stock_files.refuse_unreadable(folder)
            raise _missing(plain, "models")
        saved = open_weights(str(path)) if path == plain else fsdp_files.read_weights(path)
        stock_files.check_weights(model, saved, path, strict=self._strict)
        return saved

    def _check_schedulers(self, folder: Path) -> None:
        for index in range(len(self._accelerator._schedulers)):
            if not (path := folder / numbered(_SCHEDULER, index)).is_file():
                raise _missing(path, "schedulers")

    def _warn_of_unread(self, folder: Path) -> None:
        """A program without optimizers only wants the weights."""
        unread = stock_files.optimizer_paths(folder, len(self._stand_ins))
        unread.append(folder / numbered(_SCHEDULER, len(self._accelerator._schedulers)))
        for path in filter(Path.exists, unread if self._stand_ins else ()):
            warnings.warn(
                f"{path} is not loaded: nothing was prepared for it. Give every optimizer and "
                "scheduler to prepare before load_state.",
                stacklevel=2,
            )


def _missing(path: Path, kind: str) -> CheckpointError:
    return CheckpointError(
        f"{path.parent} has no {path.name}. Give a folder that save_state wrote for the same "
        f"{kind}."
    )
