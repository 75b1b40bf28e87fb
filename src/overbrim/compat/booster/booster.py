"""``Booster``: a plugin's model and optimizer, and their files."""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim.compat.booster import lora
from overbrim.compat.booster.boosted import no_sync, refuse_unboosted
from overbrim.compat.booster.checkpoint_io import CheckpointIO
from overbrim.compat.booster.files import Files
from overbrim.compat.booster.plugin import DTYPES, Autocast, Plugin
from overbrim.compat.devices import get_current_device, resolve
from overbrim.compat.options import refuse
from overbrim.compat.wrappers import ModelWrapper, OptimizerWrapper
from overbrim.errors import InvalidInput, Unsupported


class Booster(Files):
    """Trains as ``plugin`` says, or with none, in this process alone.

    Every rank calls ``boost`` and each ``save_*`` and ``load_*``. Rank 0 writes. A file that cannot
    be written or read, or that is another model's, raises ``CheckpointError``.

    Args:
        device: "cuda", or "cpu" on a machine without a GPU.
        mixed_precision: "fp16" or "bf16", where the plugin has no precision of its own. The weights
            then work in it, with fp32 masters, and the model and criterion run under autocast.
        plugin: One of ``colossalai.booster.plugin``.

    Raises:
        InvalidInput: ``plugin`` is something else.
        Unsupported: The device or the precision is none of those, or contradicts the plugin's.

    Example::

        booster = Booster(plugin=GeminiPlugin())
        model, optimizer, *_ = booster.boost(model, optimizer)
        booster.backward(loss, optimizer)
    """

    def __init__(
        self, device: Any = None, mixed_precision: Any = None, plugin: Plugin | None = None
    ) -> None:
        if not isinstance(plugin, Plugin | None):
            raise InvalidInput(f"plugin is an object such as GeminiPlugin(), not {plugin!r}.")
        if device is not None and resolve(device).type != get_current_device().type:
            raise Unsupported(
                f"Booster cannot honour device={device!r}: it trains on the GPU if there is one. "
                "Leave it out, and hide GPUs with CUDA_VISIBLE_DEVICES."
            )
        if mixed_precision not in (None, "fp16", "bf16"):
            raise Unsupported(f"mixed_precision is 'fp16' or 'bf16', not {mixed_precision!r}.")
        self.plugin, self._plugin = plugin, plugin or Plugin()
        if self._plugin.control_precision():
            if mixed_precision not in (None, self._plugin.precision):
                raise Unsupported(
                    f"mixed_precision={mixed_precision!r} contradicts the plugin's precision, "
                    f"{self._plugin.precision!r}. Set it in the plugin alone."
                )
            mixed_precision = None
        self.mixed_precision = mixed_precision

    @property
    def checkpoint_io(self) -> CheckpointIO:
        """The same saves and loads, with ``synchronize``. It cannot be replaced."""
        return self._plugin.get_checkpoint_io()

    def boost(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        criterion: Any = None,
        dataloader: Any = None,
        lr_scheduler: Any = None,
    ) -> tuple[Any, ...]:
        """Return the five arguments, with the model and the optimizer wrapped.

        It raises what ``overbrim.prepare`` does.
        """
        if not isinstance(model, nn.Module):
            raise InvalidInput(f"boost takes a torch.nn.Module, not a {type(model).__name__}.")
        if isinstance(optimizer, OptimizerWrapper) and not isinstance(model, ModelWrapper):
            raise InvalidInput("This optimizer is boosted already. Make a new one for this model.")
        if isinstance(optimizer, Optimizer) and not isinstance(model, ModelWrapper):
            lora.add_to_optimizer(model, optimizer)
        wrapped = self._plugin.wrap(model, optimizer, self.mixed_precision)
        if criterion is not None and self.mixed_precision:
            criterion = Autocast(criterion, DTYPES[self.mixed_precision])
        return *wrapped, criterion, dataloader, lr_scheduler

    def backward(self, loss: Tensor, optimizer: OptimizerWrapper) -> None:
        """Run backward under the loss scale of ``optimizer``, which ``boost`` returned."""
        if not isinstance(optimizer, OptimizerWrapper):
            refuse_unboosted(optimizer)
        optimizer.backward(loss)

    def execute_pipeline(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Raise ``Unsupported``."""
        refuse("execute_pipeline")

    enable_lora = staticmethod(lora.enable_lora)
    no_sync = staticmethod(no_sync)
