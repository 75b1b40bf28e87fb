"""What the old model and optimizer wrappers have in common."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim.compat.loss_scale import DynamicScale
from overbrim.engine.init.input_casts import CastInputs
from overbrim.errors import InvalidInput


def cast_floats(values: Any, dtype: torch.dtype) -> Any:
    return CastInputs(dtype)(None, values, None)[0]


class ModelWrapper(nn.Module):
    """Names carry no ``module.`` prefix."""

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module) or isinstance(module, ModelWrapper):
            raise InvalidInput(
                f"{type(self).__name__} wraps a plain torch.nn.Module, not a "
                f"{type(module).__name__}."
            )
        super().__init__()
        self.module, self.training = module, module.training

    def unwrap(self) -> nn.Module:
        return self.module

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
    """An ``Optimizer``, so that schedulers take it. Its groups are those of the one inside."""

    def __init__(self, optim: Optimizer, scale: DynamicScale | None) -> None:
        if not isinstance(optim, Optimizer) or isinstance(optim, OptimizerWrapper):
            raise InvalidInput(
                f"{type(self).__name__} wraps a plain torch.optim.Optimizer, not {optim!r}."
            )
        self.optim, self._scale = optim, scale

    def __getattr__(self, name: str) -> Any:
        if "optim" not in vars(self):
            raise AttributeError(name)
        return getattr(self.optim, name)

    @property
    def loss_scale(self) -> float:
        return 1.0 if self._scale is None else self._scale.value

    def unwrap(self) -> Optimizer:
        return self.optim

    def backward(self, loss: Tensor) -> None:
        raise NotImplementedError

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optim.zero_grad(set_to_none)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def state_dict(self) -> dict[str, Any]:
        scale = {} if self._scale is None else {"loss_scale": self._scale.state()}
        return self.optim.state_dict() | scale

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)
        if self._scale is not None and "loss_scale" in state_dict:
            self._scale.load(state_dict["loss_scale"])
