"""Check at each step that the loss was scaled in a way that gives the right result.

The program's own ``GradScaler`` needs little else. The engine's loss scale stays out of a plain
``backward()``, and ``ShardedGrad`` serves the scaler's check for overflow.
"""

from __future__ import annotations

import sys
from collections.abc import Collection

from torch.amp.grad_scaler import GradScaler

from overbrim.engine.engine import Engine
from overbrim.errors import Unsupported
from overbrim.platform.torch_private import autograd


def check_scaling(engine: Engine, param_ids: Collection[int]) -> None:
    """Raise if nothing scaled an fp16 loss, or a scaler could skip this step on only some ranks."""
    store = engine.grad_store
    if store.lacks_our_scale and not store.met_grad_scaler and _calling_scaler() is None:
        raise Unsupported(
            "With precision='fp16' the loss must be scaled, or small gradients vanish. Use a "
            "torch.amp.GradScaler, or call optimizer.backward(loss) in place of loss.backward()."
        )
    if engine.world_size == 1 or not engine.barrier.has_local_parameters:
        return
    if (scaler := _calling_scaler()) is None or not scaler.is_enabled():
        return
    # The scaler checks an optimizer's gradients in one call for each device and dtype. The ranks
    # agree on the result only in a call that has a sharded gradient.
    slots = (slot for slot in engine.trainable_slots() if id(slot.param) in param_ids)
    agreed = {(engine.where, slot.dtype) for slot in slots}
    for local in engine.local_params():
        param = local.param
        is_stepped = id(param) in param_ids and param.requires_grad and param.numel()
        if is_stepped and (param.device, param.dtype) not in agreed:
            raise Unsupported(
                f"{local.name} is rank-local, so a GradScaler could skip its step on some ranks "
                "only. Give it to an optimizer that has sharded parameters of its dtype, or drop "
                "the scaler and call optimizer.backward(loss)."
            )


def _calling_scaler() -> GradScaler | None:
    """Return the scaler whose ``step`` is running. A disabled one leaves no other sign."""
    for frame in autograd.call_stack(sys._getframe(1)):
        if frame.f_code is GradScaler.step.__code__:
            return frame.f_locals["self"]
    return None
