"""``save_state`` and ``load_state``. The stock methods run, but hold no whole model or optimizer.

A folder has the stock files. Only the state of a large optimizer is elsewhere: in a folder of
``overbrim.save``, with the masters, which its ``optimizer.bin`` names.
"""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from overbrim.checkpoints import save
from overbrim.checkpoints.exporting import write_tensors
from overbrim.checkpoints.rival_files import MODEL_FILES, set_aside
from overbrim.engine.init.prepare import engine_of
from overbrim.engine.optimizer import PreparedOptimizer
from overbrim.engine.prepared_models import engines
from overbrim.errors import CheckpointError, Unsupported
from overbrim.integrations import stock_files
from overbrim.integrations.accelerate.models import root_of
from overbrim.integrations.frameworks import load_state
from overbrim.integrations.pretrained_files import open_weights

_KEY = "overbrim_state"
# With less of a model in training, ``save`` would mostly write frozen weights once more.
_SHARDED_SHARE = 0.25


def prepared_roots() -> list[nn.Module]:
    return [root for root, engine in engines.items() if engine() is not None]


def _numbered(name: str, index: int) -> str:
    stem, dot, suffix = name.partition(".")
    return f"{stem}_{index}{dot}{suffix}" if index else name


class _StandIn:
    """Takes an optimizer's place in the Accelerator's list, for the stock code to save and load."""

    def __init__(self, wrapper: Any) -> None:
        self.wrapper, self.folder_name = wrapper, ""

    def state_dict(self) -> dict[str, Any]:
        return {_KEY: self.folder_name} if self.folder_name else self.wrapper.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if _KEY not in state:
            self.wrapper.load_state_dict(state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapper, name)


class _Operation:
    """One call. Its hook runs after the program's own, and takes the models that those left."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator, self._undo = accelerator, ExitStack()
        self._stand_ins = [_StandIn(wrapper) for wrapper in accelerator._optimizers]
        self._trained: dict[nn.Module, list[_StandIn]] = {}
        roots = {engine_of(root, ""): root for root in prepared_roots()}
        for each in self._stand_ins:
            if isinstance(each.optimizer, PreparedOptimizer):
                self._trained.setdefault(roots[each.optimizer.engine], []).append(each)

    def __enter__(self) -> Self:
        accelerator = self._accelerator
        self._undo.callback(setattr, accelerator, "_optimizers", accelerator._optimizers)
        accelerator._optimizers = self._stand_ins
        self._undo.callback(self._register().remove)
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def _register(self) -> Any:
        raise NotImplementedError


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
                stand_in.folder_name = _numbered("overbrim", index)

    def _register(self) -> Any:
        return self._accelerator.register_save_state_pre_hook(self._write)

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        for path in self._rivals if error[0] is None else ():
            set_aside(path)

    def deferred_weights(self, model: nn.Module) -> dict[str, Any]:
        # Where no other file has the masters, this one must.
        exact = root_of(model) not in self._sharded
        return stock_files.deferred_state_dict(model, exact=exact)

    def _write(self, models: Any, weights: list[dict[str, Tensor]], output_dir: str) -> None:
        folder, writes = Path(output_dir), self._accelerator.is_main_process
        if writes:
            other = "pytorch_model.bin" if self._safetensors else "model.safetensors"
            self._rivals = [folder / _numbered(other, index) for index in range(len(weights))]
        if self._safetensors:
            for index, tensors in enumerate(weights if writes else ()):
                write_tensors(folder / _numbered("model.safetensors", index), tensors)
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
    def __init__(self, accelerator: Any, *, strict: bool) -> None:
        super().__init__(accelerator)
        self._strict = strict

    def _register(self) -> Any:
        return self._accelerator.register_load_state_pre_hook(self._read)

    def _read(self, models: list[nn.Module], input_dir: str) -> None:
        folder, restored = Path(input_dir), set()
        for root, stand_ins in self._trained.items():
            path = folder / _numbered("optimizer.bin", self._stand_ins.index(stand_ins[0]))
            if (name := _folder_named_by(path)) is not None:
                load_state(folder / Path(name).name, root, [each.optimizer for each in stand_ins])
                restored.add(root)
            else:
                stock_files.read_loss_scale(folder, root)
        for index, model in enumerate(models):
            if root_of(self._accelerator.unwrap_model(model)) not in restored:
                self._read_weights(folder, index, model)
        models.clear()

    def _read_weights(self, folder: Path, index: int, model: nn.Module) -> None:
        names = (_numbered(name, index) for name in MODEL_FILES)
        if (path := next((folder / n for n in names if (folder / n).is_file()), None)) is None:
            raise CheckpointError(
                f"{folder} has no {_numbered('model.safetensors', index)}. Give a folder that "
                "save_state wrote for the same models."
            )
        stock_files.load_weights(model, open_weights(str(path)), path, strict=self._strict)


def _folder_named_by(path: Path) -> str | None:
    if not path.is_file():
        raise CheckpointError(
            f"{path} is missing. Give a folder that save_state wrote for the same optimizers."
        )
    # A stock file may hold objects that only the program's ``load_kwargs`` admit.
    if torch.serialization.get_unsafe_globals_in_checkpoint(path):
        return None
    return stock_files.read(path).get(_KEY)
