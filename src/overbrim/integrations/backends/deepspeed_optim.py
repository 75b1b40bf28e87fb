"""Build the optimizer and the scheduler that a DeepSpeed config describes."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.optim import Optimizer, lr_scheduler

from overbrim.errors import InvalidInput
from overbrim.integrations.backends.deepspeed import DeepSpeedConfig
from overbrim.integrations.backends.translation import refuse_key, refuse_unknown

# torch has no equal of these. Its Muon takes only matrices, where DeepSpeed's adds an Adam.
_OWN_OPTIMIZERS = (
    *("lamb", "lion", "muon", "muadam", "muadamw", "musgd"),
    *("onebitadam", "onebitlamb", "zerooneadam"),
)
_INSTEAD = "remove that section, and make the {} in the program"


def _params(config: DeepSpeedConfig, section: str, autos: Mapping[str, Any]) -> dict[str, Any]:
    """Return a section's parameters, with the program's values in place of "auto"."""
    params = dict(config.get(f"{section}.params", {}))
    for name in [name for name, value in params.items() if value == "auto"]:
        if autos.get(name) is None:
            raise InvalidInput(
                f'{section}.params.{name} is "auto" in the DeepSpeed config, but the program has '
                "no value for it. Give it one in the config."
            )
        params[name] = autos[name]
    return params


def _build(section: str, make: Callable[..., Any], first: Any, params: dict[str, Any]) -> Any:
    known = [f"{section}.params.{name}" for name in inspect.signature(make).parameters]
    for key in sorted({f"{section}.params.{name}" for name in params} - set(known)):
        refuse_unknown("DeepSpeed", key, known)
    try:
        return make(first, **params)
    except (TypeError, ValueError) as error:
        raise InvalidInput(
            f"Cannot make the DeepSpeed config's {section}: {error}. Correct {section}.params."
        ) from error


def make_optimizer(
    config: DeepSpeedConfig, parameters: Iterable[Any], autos: Mapping[str, Any]
) -> Optimizer:
    """Return torch's equal of the config's optimizer. ``autos`` has the values for "auto"."""
    name, params = config.get("optimizer.type"), _params(config, "optimizer", autos)
    if name.lower() in _OWN_OPTIMIZERS:
        refuse_key("DeepSpeed", "optimizer.type", name, _INSTEAD.format("optimizer"))
    if name.lower() in ("adam", "adamw"):
        for key in ("bias_correction", "fp32_optimizer_states"):
            if not params.pop(key, True):
                refuse_key("DeepSpeed", f"optimizer.params.{key}", False, "remove it")
        # DeepSpeed's "Adam" decouples the weight decay too, and only torch's decays by default.
        name = "AdamW" if params.pop("adam_w_mode", True) or name.lower() == "adamw" else "Adam"
        if not params.pop("torch_adam", False):
            params.setdefault("weight_decay", 0.0)
    if isinstance(params.get("betas"), list):
        params["betas"] = tuple(params["betas"])
    make = _subclass(torch.optim, Optimizer, name)
    if make is None:
        refuse_key("DeepSpeed", "optimizer.type", name, "choose Adam, AdamW or one of torch.optim")
    return _build("optimizer", make, parameters, params)


def _subclass(module: Any, base: type, name: str) -> Any:
    kinds = (kind for kind in vars(module).values() if isinstance(kind, type))
    named = (kind for kind in kinds if kind.__name__.lower() == name.lower())
    return next((kind for kind in named if issubclass(kind, base) and kind is not base), None)


class _Warmup(lr_scheduler.LRScheduler):
    """Rates that rise from a low to a high value, and then follow ``_after_warmup``.

    DeepSpeed numbers its first update -1, so a schedule of its runs one update behind torch's.
    """

    def __init__(self, optimizer: Optimizer, low: Any, high: Any, steps: int, kind: str) -> None:
        if kind not in ("log", "linear"):
            raise ValueError(f"warmup_type is {kind!r}, and not 'log' or 'linear'")
        self.lows, self.highs = (_for_each_group(optimizer, rates) for rates in (low, high))
        self.warmup_steps, self.warmup_type = max(2, steps), kind
        super().__init__(optimizer)

    def _share(self, update: int) -> float:
        """Return how far from the low to the high rate an update is."""
        if update >= self.warmup_steps:
            return self._after_warmup(update)
        if self.warmup_type == "log":
            return math.log(max(update, 0) + 1, self.warmup_steps)
        return max(update, 0) / self.warmup_steps

    def _after_warmup(self, update: int) -> float:
        return 1.0

    def get_lr(self) -> list[Any]:
        share = self._share(self.last_epoch - 1)
        return [low + share * (high - low) for low, high in zip(self.lows, self.highs, strict=True)]


def _for_each_group(optimizer: Optimizer, rates: Any) -> list[float]:
    """``rates`` is one rate, one for each group, or None for the groups' own."""
    if rates is None:
        return [group["lr"] for group in optimizer.param_groups]
    return list(rates) if isinstance(rates, list) else [rates] * len(optimizer.param_groups)


class WarmupLR(_Warmup):
    """Warm up, and then stay."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: Any = 0.0,
        warmup_max_lr: Any = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
    ) -> None:
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type)


class WarmupDecayLR(_Warmup):
    """Warm up, and then fall linearly to the first rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: Any = 0.0,
        warmup_max_lr: Any = 1e-3,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
    ) -> None:
        self.total_updates = total_num_steps
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type)

    def _after_warmup(self, update: int) -> float:
        return max(0, self.total_updates - update) / max(1, self.total_updates - self.warmup_steps)


class WarmupCosineLR(_Warmup):
    """Warm up from a share of the optimizer's rate, and then fall along a cosine to another."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 1e-4,
        warmup_type: str = "log",
    ) -> None:
        self.total_updates, self.first, self.last = total_num_steps, warmup_min_ratio, cos_min_ratio
        super().__init__(optimizer, 0.0, None, warmup_num_steps, warmup_type)

    def _share(self, update: int) -> float:
        if update < 0:
            return 0.0
        floor = self.first if update < self.warmup_steps else self.last
        return floor + (1 - floor) * super()._share(update)

    def _after_warmup(self, update: int) -> float:
        done = (update + 1 - self.warmup_steps) / max(1, self.total_updates - self.warmup_steps)
        return (1 + math.cos(math.pi * min(done, 1))) / 2


_SCHEDULERS = {kind.__name__: kind for kind in (WarmupLR, WarmupDecayLR, WarmupCosineLR)}


def make_scheduler(
    config: DeepSpeedConfig, optimizer: Optimizer, lr: float, warmup: int, total: int | None
) -> lr_scheduler.LRScheduler:
    """Return the config's scheduler. The program's numbers stand in for "auto"."""
    autos = {"warmup_min_lr": 0, "warmup_max_lr": lr, "warmup_num_steps": warmup}
    params = _params(config, "scheduler", autos | {"total_num_steps": total})
    if (last := params.pop("last_batch_iteration", -1)) != -1:
        refuse_key("DeepSpeed", "scheduler.params.last_batch_iteration", last, "resume instead")
    name = config.get("scheduler.type")
    make = _SCHEDULERS.get(name) or _subclass(lr_scheduler, lr_scheduler.LRScheduler, name)
    if make is None:
        choices = f"choose {', '.join(_SCHEDULERS)} or one of torch's, or "
        refuse_key("DeepSpeed", "scheduler.type", name, choices + _INSTEAD.format("scheduler"))
    return _build("scheduler", make, optimizer, params)
