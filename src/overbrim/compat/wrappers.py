"""What the old model and optimizer wrappers have in common, with loss scaling and clipping."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from overbrim.compat.adam import merged_group, with_tensor_step
from overbrim.engine import CastInputs, Engine
from overbrim.errors import InvalidInput, Unsupported
from overbrim.optim.support import params_of
from overbrim.platform.torch_private import internals


@dataclass
class DynamicScale:
    """A loss scale that falls on overflow, and grows after ``growth_interval`` steps without one.

    The engine's ``LossScale`` has fixed rules. Programs set each of these, so the wrappers keep the
    scale here, and give the engine its value before each backward.
    """

    value: float
    min_scale: float = 1
    growth_factor: float = 2
    backoff_factor: float = 0.5
    growth_interval: int = 1000
    hysteresis: int = 1  # overflows since the last growth, before the scale starts to fall
    max_scale: float = 2**32
    good_steps: int = 0
    overflows: int = 0

    def __post_init__(self) -> None:
        self.value = float(self.value)
        if not (self.value > 0 and 0 < self.backoff_factor < 1 < self.growth_factor):
            raise InvalidInput(
                "The loss scale needs initial_scale > 0, 0 < backoff_factor < 1 and "
                "growth_factor > 1."
            )

    def update(self, overflowed: bool) -> None:
        if overflowed:
            self.good_steps, self.overflows = 0, self.overflows + 1
            if self.overflows >= self.hysteresis:
                self.value = min(self.value, max(self.value * self.backoff_factor, self.min_scale))
            return
        self.good_steps += 1
        if self.good_steps >= self.growth_interval:
            self.good_steps = self.overflows = 0
            self.value = max(self.value, min(self.value * self.growth_factor, self.max_scale))

    def state(self) -> dict[str, float]:
        return {"scale": self.value, "good_steps": self.good_steps, "overflows": self.overflows}

    def load(self, state: dict[str, float]) -> None:
        self.value = state["scale"]
        self.good_steps, self.overflows = int(state["good_steps"]), int(state["overflows"])


def cast_floats(values: Any, dtype: torch.dtype) -> Any:
    return CastInputs(dtype)(None, values, None)[0]


def cast_buffers(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast a prepared model's floating buffers in place, so that they can meet its activations.

    Running statistics and the buffers of Transformers' own layers, such as rotary frequencies, keep
    their dtype: those layers work with it, and rounding would cost accuracy.
    """
    for module in model.modules():
        in_transformers = type(module).__module__.startswith("transformers.")
        if in_transformers or isinstance(module, internals.RunningNorm):
            continue
        for buffer in module.buffers(recurse=False):
            if buffer.is_floating_point() and buffer.itemsize > 1:
                buffer.data = buffer.data.to(dtype)


class ModelWrapper(nn.Module):
    """What ``Booster.boost`` makes of a model. Names carry no ``module.`` prefix.

    ``module`` is the model itself; anything but a plain module raises ``InvalidInput``.

        config = model.unwrap().config
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module) or isinstance(module, ModelWrapper):
            raise InvalidInput(
                f"{type(self).__name__} wraps a plain torch.nn.Module, not a "
                f"{type(module).__name__}."
            )
        super().__init__()
        self.module, self.training = module, module.training

    def unwrap(self, unwrap_peft: bool = True) -> nn.Module:
        """Return the module. A ``PeftModel`` stays one, since it has its base's attributes too."""
        return self.module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def children(self) -> Iterator[nn.Module]:
        """``train``, ``to`` and ``apply`` go this way, and must reach the module itself."""
        yield self.module

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        return self.module.named_children()

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.module.state_dict(*args, **kwargs)

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        return self.module.load_state_dict(state_dict, strict, assign)


class OptimizerWrapper(Optimizer):
    """What ``Booster.boost`` makes of an optimizer. Its groups are those of ``optim``.

    It is an ``Optimizer``, so that schedulers take it. Anything but a plain optimizer as ``optim``
    raises ``InvalidInput``.

        optimizer.backward(loss)
        optimizer.step()
        print(optimizer.get_grad_norm())
    """

    def __init__(self, optim: Optimizer, scale: DynamicScale | None = None) -> None:
        if not isinstance(optim, Optimizer) or isinstance(optim, OptimizerWrapper):
            raise InvalidInput(
                f"{type(self).__name__} wraps a plain torch.optim.Optimizer, not {optim!r}."
            )
        self.optim, self._scale = optim, scale
        self._grad_norm: Tensor | None = None
        self._grad_norm_type = 2.0

    def __getattr__(self, name: str) -> Any:
        if "optim" not in vars(self):
            raise AttributeError(name)
        return getattr(self.optim, name)

    @property
    def loss_scale(self) -> float:
        return 1.0 if self._scale is None else self._scale.value

    def unwrap(self) -> Optimizer:
        return self.optim

    @property
    def parameters(self) -> list[Tensor]:
        return params_of(self)

    def backward(self, loss: Tensor, **options: Any) -> None:
        loss.backward(**options)

    def step(self, closure: Any = None) -> Any:
        return self.optim.step(closure)

    def clip_grad_by_norm(self, max_norm: float, norm_type: float = 2.0, **options: Any) -> Tensor:
        """Call ``clip_grad_norm_`` on all groups, and return the norm from before."""
        self._grad_norm = nn.utils.clip_grad_norm_(self.parameters, max_norm, norm_type, **options)
        self._grad_norm_type = float(norm_type)
        return self._grad_norm

    def clip_grad_by_value(self, clip_value: float) -> None:
        """Call ``clip_grad_value_`` on all groups."""
        nn.utils.clip_grad_value_(self.parameters, clip_value)

    def get_grad_norm(self, norm_type: float | None = None) -> float | None:
        """Return the latest norm that was taken, before clipping and without the loss scale.

        A ``norm_type`` other than that norm's raises ``Unsupported``.
        """
        if self._grad_norm is not None and norm_type not in (None, self._grad_norm_type):
            raise Unsupported(
                f"The latest norm was of type {self._grad_norm_type}, not {norm_type}. For "
                "another, call torch.nn.utils.get_total_norm before the step."
            )
        return None if self._grad_norm is None else float(self._grad_norm)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optim.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def scale_state(self) -> dict[str, Any]:
        """Return what the loss scale adds to a state dict."""
        return {} if self._scale is None else {"loss_scale": self._scale.state()}

    def load_scale_state(self, state_dict: Mapping[str, Any]) -> None:
        if self._scale is not None and "loss_scale" in state_dict:
            self._scale.load(state_dict["loss_scale"])

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict() | self.scale_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        own = {key: value for key, value in state_dict.items() if key != "loss_scale"}
        if isinstance(self.optim, Adam) and len(own["param_groups"]) == len(self.param_groups):
            own["param_groups"] = list(map(merged_group, self.param_groups, own["param_groups"]))
            own["state"] = {key: with_tensor_step(state) for key, state in own["state"].items()}
        self.optim.load_state_dict(own)
        self.load_scale_state(state_dict)


def scaled_backward(engine: Engine, loss: Tensor, scale: float, **options: Any) -> None:
    """Run backward from ``loss * scale``. ``options`` are ``Tensor.backward``'s."""
    engine.set_loss_scale(scale)
    with engine.scaled_backward():
        (loss if scale == 1 else loss.float() * scale).backward(**options)


def check_max_norm(max_norm: float | None) -> float:
    """Return the norm to clip at, where 0 means no clipping."""
    if max_norm is not None and max_norm < 0:
        raise InvalidInput(f"The clipping norm {max_norm} must not be negative.")
    return max_norm or 0.0


class ScaledOptimizer(OptimizerWrapper):
    """The optimizer of the model behind ``engine``. ``scale`` counts only in fp16."""

    def __init__(
        self,
        optim: Optimizer,
        engine: Engine,
        scale: DynamicScale,
        max_norm: float,
        norm_type: float,
    ) -> None:
        super().__init__(optim, None if engine.loss_scale_state() is None else scale)
        self.engine, self.max_norm, self.norm_type = engine, check_max_norm(max_norm), norm_type

    def backward(self, loss: Tensor, **options: Any) -> None:
        """Run backward under the loss scale. ``options`` are ``Tensor.backward``'s."""
        scaled_backward(self.engine, loss, self.loss_scale, **options)

    def no_sync(self) -> AbstractContextManager[None]:
        """Keep gradients on this rank, as far as the budget allows, until a later backward."""
        return self.engine.no_sync()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clip and update, or skip the update after an overflow. Collective."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self._update()
        return loss

    def _update(self) -> None:
        if self.max_norm:
            self.clip_grad_by_norm(self.max_norm, self.norm_type)
        skipped = self.engine.skipped_steps
        with warnings.catch_warnings():
            if self._scale is not None:  # The first scale is meant to overflow.
                warnings.filterwarnings("ignore", "The gradient of .* is not finite")
            self.optim.step()
        if self._scale is not None:
            self._scale.update(overflowed=self.engine.skipped_steps > skipped)
