"""Guard against the stock ``Accelerator.save_state``, which saves only models it prepared."""

from __future__ import annotations

import inspect
import weakref

from torch import nn
from torch.optim import Optimizer

from overbrim.errors import Unsupported


def refuse_saving_without(model: nn.Module, optimizer: Optimizer) -> None:
    """Make ``save_state`` raise if it would save this optimizer without the model's weights.

    A pre-hook of ``optimizer.state_dict`` looks for Accelerate's checkpoint code on the call stack.
    """
    reference = weakref.ref(model)

    def check(_: Optimizer) -> None:
        """Raise if Accelerate is saving, and has prepared no part of the model."""
        frame = inspect.currentframe()
        while frame and frame.f_globals.get("__name__") != "accelerate.checkpointing":
            frame = frame.f_back
        if frame is None or (live := reference()) is None:
            return
        if not any(getattr(each, "_is_accelerate_prepared", False) for each in live.modules()):
            raise Unsupported(
                "This Accelerator does not know the model, so save_state would leave its weights "
                "out. Use the Accelerator of overbrim.integrations.accelerate, or overbrim.save."
            )

    optimizer.register_state_dict_pre_hook(check)
