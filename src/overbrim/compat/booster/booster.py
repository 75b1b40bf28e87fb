"""``Booster``. Saving and loading are collective; rank 0 writes."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from overbrim.compat.booster import checkpoint_io
from overbrim.compat.booster.plugin import GeminiPlugin
from overbrim.compat.gemini.optimizer import ZeroOptimizer
from overbrim.compat.gemini.zero_ddp import ZeroDDP
from overbrim.compat.options import refuse_unless_neutral
from overbrim.distributed.user_group import UserGroup
from overbrim.errors import CheckpointError, InvalidInput, Unsupported

_Path = str | os.PathLike[str]


class Booster:
    """Train through ``plugin``. All but a ``GeminiPlugin`` raise ``Unsupported``.

    So do ``device`` and ``mixed_precision``, which the plugin chooses. A file that cannot be read
    or written raises ``CheckpointError``.

        booster = Booster(plugin=GeminiPlugin())
        model, optimizer, *_ = booster.boost(model, optimizer)
        booster.backward(loss, optimizer)
    """

    def __init__(
        self, device: Any = None, mixed_precision: Any = None, plugin: GeminiPlugin | None = None
    ) -> None:
        if not isinstance(plugin, GeminiPlugin):
            raise Unsupported("On Overbrim, Booster needs plugin=GeminiPlugin(...).")
        given = {"device": device, "mixed_precision": mixed_precision}
        refuse_unless_neutral("Booster with GeminiPlugin", given, dict.fromkeys(given))
        self.plugin = plugin

    def boost(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        criterion: Any = None,
        dataloader: Any = None,
        lr_scheduler: Any = None,
    ) -> tuple[Any, ...]:
        """Return the five arguments, with the model and the optimizer wrapped. Collective."""
        return *self.plugin.wrap(model, optimizer), criterion, dataloader, lr_scheduler

    def backward(self, loss: Tensor, optimizer: ZeroOptimizer) -> None:
        """Run backward under the loss scale of ``optimizer``, which ``boost`` returned."""
        _check_boosted(optimizer, ZeroOptimizer)
        optimizer.backward(loss)

    def save_model(
        self,
        model: ZeroDDP,
        checkpoint: _Path,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: float = 1024,
        use_safetensors: bool = False,
        use_async: bool = False,
    ) -> None:
        """Write one file, or with ``shard`` a folder of files of about ``size_per_shard`` MiB.

        No tensor is distributed, so ``gather_dtensor`` has nothing to do. ``use_async`` raises.
        """
        _check_boosted(model, ZeroDDP)
        refuse_unless_neutral("save_model", {"use_async": use_async}, {"use_async": False})
        state, path = model.state_dict(), Path(checkpoint)

        def write() -> None:
            if not shard:
                checkpoint_io.write_file(path, state, safe=use_safetensors)
                return
            name = _named("model.safetensors" if use_safetensors else "pytorch_model.bin", prefix)
            checkpoint_io.write_shards(path, name, state, size_per_shard * 2**20)
            config: Any = getattr(model.module, "config", None)
            if hasattr(config, "save_pretrained"):  # With it, `from_pretrained` reads the folder.
                config.save_pretrained(path)

        _on_rank_0(write, path)

    def load_model(self, model: nn.Module, checkpoint: _Path, strict: bool = True) -> None:
        """Load a file, an index, or a folder that holds one of them."""
        state = checkpoint_io.read(Path(checkpoint))
        # Transformers' files keep one name of a tied weight.
        named = list(model.named_parameters(remove_duplicate=False))
        saved = {id(param): state[name] for name, param in named if name in state}
        state |= {name: saved[id(p)] for name, p in named if id(p) in saved and name not in state}
        model.load_state_dict(state, strict=strict)

    def save_optimizer(
        self,
        optimizer: ZeroOptimizer,
        checkpoint: _Path,
        shard: bool = False,
        gather_dtensor: bool = True,
        prefix: str | None = None,
        size_per_shard: float = 1024,
        use_async: bool = False,
    ) -> None:
        """Write the whole state. The arguments are those of ``save_model``."""
        _check_boosted(optimizer, ZeroOptimizer)
        refuse_unless_neutral("save_optimizer", {"use_async": use_async}, {"use_async": False})
        state, path = optimizer.state_dict(only_rank_0=True), Path(checkpoint)

        def write() -> None:
            if not shard:
                checkpoint_io.write_file(path, state)
                return
            by_param, groups = state.pop("state"), _named("pytorch_optim_group.bin", prefix)
            checkpoint_io.write_file(path / groups, state)
            name = _named("pytorch_optim.bin", prefix)
            checkpoint_io.write_shards(
                path, name, by_param, size_per_shard * 2**20, param_groups=groups
            )

        _on_rank_0(write, path)

    def load_optimizer(self, optimizer: Optimizer, checkpoint: _Path) -> None:
        """Load the file or folder that ``save_optimizer`` wrote. Collective."""
        optimizer.load_state_dict(checkpoint_io.read(Path(checkpoint), optimizer=True))

    def save_lr_scheduler(self, lr_scheduler: LRScheduler, checkpoint: _Path) -> None:
        """Write rank 0's scheduler to the file ``checkpoint``. Collective."""
        path = Path(checkpoint)
        _on_rank_0(lambda: checkpoint_io.write_file(path, lr_scheduler.state_dict()), path)

    def load_lr_scheduler(self, lr_scheduler: LRScheduler, checkpoint: _Path) -> None:
        """Load the file that ``save_lr_scheduler`` wrote."""
        lr_scheduler.load_state_dict(checkpoint_io.read(Path(checkpoint)))


def _check_boosted(given: object, kind: type) -> None:
    if not isinstance(given, kind):
        raise InvalidInput(f"Pass what booster.boost returned, not the {type(given).__name__}.")


def _named(name: str, prefix: str | None) -> str:
    stem, suffix = os.path.splitext(name)
    return f"{stem}.{prefix}{suffix}" if prefix else name


def _on_rank_0(write: Callable[[], None], path: Path) -> None:
    """Every rank returns once the files are there, or raises."""
    world, failure = UserGroup(None), None
    try:
        if world.rank == 0:
            write()
    except Exception as error:
        failure = error
    if world.any(failure is not None):
        reason = failure or "see rank 0's error"
        raise CheckpointError(f"Cannot write {path}: {reason}") from failure
