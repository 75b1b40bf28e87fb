"""ColossalAI's three Adams. They are torch's, so that the engine gives them its own kernels.

Users' pickles of these classes name this module, so it must not move.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from overbrim.compat.options import refuse_unless_neutral, take, warn_ignored

_NEUTRAL = {"bias_correction": True, "nvme_offload_fraction": 0.0, "nvme_offload_dir": None}
_WHERE_THEY_GO = "A loss scale and clipping (max_norm) are options of the plugin."


class CPUAdam(torch.optim.Adam):
    """AdamW, or Adam with ``adamw_mode=False``. It runs wherever the parameters are.

    ``bias_correction=False`` and the NVMe options raise ``Unsupported``. The other arguments are
    ``torch.optim.Adam``'s. Unknown keywords are ignored, with a warning that names them.

        optimizer = CPUAdam(model.parameters(), lr=1e-3, weight_decay=0.01)
    """

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        adamw_mode: bool = True,
        **options: Any,
    ) -> None:
        options["bias_correction"] = bias_correction
        refuse_unless_neutral(type(self).__name__, take(options, *_NEUTRAL), _NEUTRAL)
        warn_ignored(type(self).__name__, options, _WHERE_THEY_GO)
        super().__init__(
            model_params, lr, betas, eps, weight_decay, decoupled_weight_decay=adamw_mode
        )
        self.adamw_mode = adamw_mode


class HybridAdam(CPUAdam):
    """The same as ``CPUAdam``."""


class FusedAdam(torch.optim.Adam):
    """Like ``CPUAdam``, with ``amsgrad``. ``set_grad_none`` is the default of ``zero_grad``."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adamw_mode: bool = True,
        weight_decay: float = 0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        **options: Any,
    ) -> None:
        options["bias_correction"] = bias_correction
        refuse_unless_neutral(type(self).__name__, take(options, *_NEUTRAL), _NEUTRAL)
        warn_ignored(type(self).__name__, options, _WHERE_THEY_GO)
        super().__init__(
            params, lr, betas, eps, weight_decay, amsgrad, decoupled_weight_decay=adamw_mode
        )
        self.adamw_mode, self.set_grad_none = adamw_mode, set_grad_none

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)


def merged_group(own: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a saved parameter group, with this optimizer's settings where it has none.

    ColossalAI's Adams keep ``adamw_mode`` outside their groups. torch would fill that gap with
    coupled weight decay.
    """
    corrects = {"bias_correction": saved.get("bias_correction", True)}
    refuse_unless_neutral("The saved optimizer", corrects, _NEUTRAL)
    return {**own, **saved}


def with_tensor_step(state: Mapping[str, Any]) -> dict[str, Any]:
    """ColossalAI's Adams count steps in an int, and torch's in a tensor."""
    step = state.get("step")
    return {**state, "step": torch.tensor(float(step))} if type(step) is int else dict(state)
