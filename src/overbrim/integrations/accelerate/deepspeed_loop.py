"""What DeepSpeed does for a loop under Accelerate: accumulate, clip, schedule and clear."""

from __future__ import annotations

import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from accelerate.scheduler import AcceleratedScheduler
from accelerate.utils.deepspeed import DummyOptim, DummyScheduler
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from overbrim.errors import InvalidInput
from overbrim.integrations.backends import deepspeed_optim
from overbrim.integrations.backends.deepspeed import (
    ACCUMULATION,
    BATCH,
    CLIPPING,
    MICRO_BATCH,
    DeepSpeedConfig,
    describe_loop,
)
from overbrim.integrations.backends.deepspeed_keys import check_keys
from overbrim.integrations.backends.translation import Translation
from overbrim.optim.support import params_of

_DEFAULT_CLIPPING = 1.0  # Accelerate's for "auto", and DeepSpeed 0.20's without the key.


class _FollowingScheduler(AcceleratedScheduler):
    """Advances once with each update, whether or not the loop steps it."""

    def step(self, *args: Any, **kwargs: Any) -> None:
        pass


class DeepSpeedLoop:
    """The part of an Accelerator that follows a DeepSpeed config. The training thread uses it.

    DeepSpeed updates inside ``backward``. Here the update is at ``optimizer.step()``, so that the
    loop's own clipping can come first.
    """

    def __init__(self, accelerator: Any, config: DeepSpeedConfig, first: Translation) -> None:
        self._accelerator: Any = weakref.proxy(accelerator)
        self._config, self._first = config, first
        self._micro_batch: int | None = None
        self._schedulers: dict[Optimizer, Any] = {}
        self._built: dict[DummyOptim, Optimizer] = {}
        self._backwards = 0  # since the last update
        self._clipped = False
        self.loop_accumulates = False  # Has it used ``Accelerator.accumulate``?

    # --- Preparing ---

    def _set_accumulation(self) -> None:
        accelerator, config = self._accelerator, self._config
        steps = config.get(ACCUMULATION, accelerator.gradient_accumulation_steps)
        if micro := self._micro_batch or config.get(MICRO_BATCH):
            steps = config.split_batch(micro, steps, accelerator.num_processes)[1]
        accelerator.gradient_accumulation_steps = int(steps)
        if micro := self._micro_batch:  # Programs read these back.
            total = micro * steps * accelerator.num_processes
            for key, value in (ACCUMULATION, steps), (MICRO_BATCH, micro), (BATCH, total):
                if config.raw(key) == "auto":
                    accelerator.deepspeed_config[key] = value

    def substitute(self, given: Sequence[Any]) -> list[Any]:
        """Return the arguments of ``prepare``, with a real optimizer for a ``DummyOptim``."""
        self._check_edits()
        ranks = self._accelerator.num_processes if self._accelerator.split_batches else 1
        loaders = [each for each in given if isinstance(each, DataLoader) and each.batch_size]
        sizes = [(each.batch_size or 0) // ranks for each in loaders]
        if sizes and self._micro_batch is None:
            stated = self._config.get(MICRO_BATCH)
            self._micro_batch = stated if stated in sizes else min(sizes)
            if stated not in (None, *sizes):
                warnings.warn(
                    f"{MICRO_BATCH} is {stated} in the DeepSpeed config, but the loader's batches "
                    f"of {min(sizes)} count, as they do under DeepSpeed.",
                    stacklevel=3,
                )
        self._set_accumulation()
        return [self._optimizer_for(each) for each in given]

    def _check_edits(self) -> None:
        """The program may have edited the config since the Accelerator was made."""
        check_keys(self._config.fields)
        now = self._config.translate(self._first.precision or "no")
        if (now.precision, now.settings) != (self._first.precision, self._first.settings):
            raise InvalidInput(
                "The DeepSpeed config's precision, gradient dtype or NVMe path was changed after "
                "the Accelerator was made. Change it before."
            )

    def _optimizer_for(self, given: Any) -> Any:
        if isinstance(given, Optimizer) and self._config.get("optimizer"):
            raise InvalidInput(
                "Both the program and the DeepSpeed config make an optimizer. Remove the config's "
                "optimizer section, or give prepare a DummyOptim."
            )
        if not isinstance(given, DummyOptim):
            return given
        if not self._config.get("optimizer"):
            raise InvalidInput(
                "A DummyOptim needs an optimizer section in the DeepSpeed config. Add one, or "
                "make a real optimizer."
            )
        autos = given.kwargs | {"lr": given.lr, "weight_decay": given.weight_decay}
        self._built[given] = deepspeed_optim.make_optimizer(self._config, given.params, autos)
        return self._built[given]

    def finish(self, prepared: Sequence[Any]) -> list[Any]:
        """Return the results of ``prepare``, with the config's scheduler in place."""
        results = [self._scheduler_for(each) for each in prepared]
        for optimizer in (
            each.optimizer for each in results if isinstance(each, AcceleratedOptimizer)
        ):
            if self._config.get("scheduler") and optimizer not in self._schedulers:
                self._scheduler_for(DummyScheduler(optimizer, warmup_num_steps=None))
        return results

    def describe(self) -> list[str]:
        steps = self._accelerator.gradient_accumulation_steps
        clipping = self._config.get(CLIPPING, _DEFAULT_CLIPPING)
        *words, clip = describe_loop(self._micro_batch, steps, clipping)
        return [*words, clip if self._config.get(CLIPPING) is not None else f"{clip} or the loop's"]

    def _scheduler_for(self, given: Any) -> Any:
        if isinstance(given, AcceleratedScheduler) and self._config.get("scheduler"):
            raise InvalidInput(
                "Both the program and the DeepSpeed config make a scheduler. Remove the config's "
                "scheduler section, or give prepare a DummyScheduler."
            )
        if not isinstance(given, DummyScheduler):
            return given
        optimizer = self._built.get(given.optimizer, given.optimizer)
        optimizer = getattr(optimizer, "optimizer", optimizer)
        accelerator = self._accelerator
        if given.lr_scheduler_callable is not None:
            scheduler = given.lr_scheduler_callable(optimizer)
        elif self._config.get("scheduler"):
            total, lr = given.total_num_steps, getattr(given.optimizer, "lr", None)
            if total is not None and not accelerator.split_batches:
                total = math.ceil(total / accelerator.num_processes)
            scheduler = deepspeed_optim.make_scheduler(
                self._config,
                optimizer,
                lr or optimizer.defaults["lr"],
                given.warmup_num_steps,
                total,
            )
        else:
            raise InvalidInput(
                "A DummyScheduler needs a scheduler section in the DeepSpeed config, or an "
                "lr_scheduler_callable. Give one, or make a real scheduler."
            )
        self._schedulers[optimizer] = scheduler
        accelerator._schedulers.append(wrapper := _FollowingScheduler(scheduler, []))
        return wrapper

    # --- Training ---

    def before_backward(self) -> None:
        steps = self._accelerator.gradient_accumulation_steps
        # A loop that counts for itself may carry an epoch's last batches into the next step.
        if self._backwards >= (steps if self.loop_accumulates else 2 * steps - 1):
            raise InvalidInput(
                f"DeepSpeed would have updated the weights after {steps} backward call(s), but the "
                "loop has not called optimizer.step(). Call it after accelerator.backward, or set "
                f"{ACCUMULATION} to the number of backward calls in a step."
            )
        self._backwards += 1
        if not self.loop_accumulates:
            is_last = self._accelerator.gradient_state.end_of_dataloader
            self._accelerator.sync_gradients = self._backwards >= steps or is_last

    def clip_limit(self, asked: float) -> float:
        """Return the norm at which the loop's own call clips.

        Within a step, or if the config has a number, the call only measures, as under DeepSpeed.
        """
        if not self._accelerator.sync_gradients or self._config.get(CLIPPING) is not None:
            return math.inf
        self._clipped = True
        return asked

    def before_update(self, optimizer: Optimizer) -> None:
        limit = self._config.get(CLIPPING, _DEFAULT_CLIPPING)
        if limit and not self._clipped:
            self._accelerator.overbrim_clip(params_of(optimizer), limit)

    def after_update(self, optimizer: Optimizer, *, skipped: bool) -> None:
        optimizer.zero_grad()
        self._backwards, self._clipped = 0, False
        if optimizer in self._schedulers and not skipped:
            self._schedulers[optimizer].step()
