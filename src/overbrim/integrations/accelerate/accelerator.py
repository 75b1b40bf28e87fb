"""An ``Accelerator`` that leaves placement, reduction and the loss scale to the engine."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import accelerate
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.state import AcceleratorState
from torch import Tensor, nn
from torch.optim import Optimizer

from overbrim.config import Config
from overbrim.engine import Engine, PreparedOptimizer, engine_behind, live_models
from overbrim.errors import RankFailure, Unsupported
from overbrim.integrations import frameworks
from overbrim.integrations.accelerate import checkpoints, plugins
from overbrim.integrations.accelerate.deepspeed_loop import DeepSpeedLoop
from overbrim.integrations.accelerate.models import Models, is_managed
from overbrim.integrations.backends import fsdp
from overbrim.integrations.backends.deepspeed import DeepSpeedConfig
from overbrim.integrations.backends.translation import Translation, refuse_backend
from overbrim.optim.scaler import ScaleSchedule
from overbrim.optim.support import params_of

_STOCK_SIGNATURE = inspect.signature(accelerate.Accelerator)


def unwrapped(optimizer: Any) -> Any:
    return optimizer.optimizer if isinstance(optimizer, AcceleratedOptimizer) else optimizer


class _SkipAwareOptimizer(AcceleratedOptimizer):
    """Tells Accelerate's scheduler of a step that the engine skipped."""

    deepspeed_loop: DeepSpeedLoop | None = None

    def step(self, closure: Any = None) -> None:
        if not self.gradient_state.sync_gradients:
            return
        inner, loop = self.optimizer, self.deepspeed_loop
        if loop is not None:
            loop.before_update(inner)
        if isinstance(inner, PreparedOptimizer):
            before = inner.engine.skipped_steps
            super().step(closure)
            self._is_overflow = inner.engine.skipped_steps > before
        else:
            super().step(closure)
        if loop is not None:
            loop.after_update(inner, skipped=self.step_was_skipped)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self.deepspeed_loop is None:  # It clears after each update, and never between.
            super().zero_grad(*args, **kwargs)


class Accelerator(accelerate.Accelerator):
    """``accelerate.Accelerator`` for models that overflow their GPU.

    ``prepare`` shards each model with its optimizers. A model that has none by its first call,
    such as a teacher, is frozen, and shares the budget. Models are not wrapped in DDP, and any rank
    may take a ``state_dict`` alone. A DeepSpeed or FSDP plugin is translated. Only the training
    thread uses this object.

    Args:
        *args, **kwargs: Those of the stock class.
        overbrim_config: Budgets and placement. None means ``Config()``.

    Raises:
        Unsupported: An option, or a key of a DeepSpeed or FSDP plugin, cannot be honoured.
        InvalidInput: ``overbrim_config`` is no ``Config``, or contradicts ``mixed_precision``; or
            a plugin's config has an unknown key.

    Example::

        accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    """

    def __init__(self, *args: Any, overbrim_config: Config | None = None, **kwargs: Any) -> None:
        kwargs = _STOCK_SIGNATURE.bind(*args, **kwargs).arguments
        deepspeed_plugin, fsdp_plugin = plugins.take(kwargs)
        self._overbrim_translate(deepspeed_plugin, fsdp_plugin, kwargs)
        if kwargs.get("mixed_precision") == "fp8":  # Before Accelerate looks for a library.
            _refuse("mixed_precision='fp8'", "choose bf16, and set Config.fp8 or --fp8")
        super().__init__(**kwargs)
        plugins.show(self.state, deepspeed_plugin, fsdp_plugin)
        self._overbrim_precision = None if self.mixed_precision == "no" else self.mixed_precision
        self._overbrim_check_options()
        self.scaler = None
        stock = dict(self._overbrim_translation.settings) if self._overbrim_translation else {}
        if self.init_handler is not None and self.init_handler.timeout is not None:
            stock["timeout"] = self.init_handler.timeout.total_seconds()
        self._overbrim_configure(frameworks.combine(overbrim_config, stock))

    def _overbrim_translate(self, deepspeed_plugin: Any, fsdp_plugin: Any, options: Any) -> None:
        """Read the plugin, if any, and put its precision among the stock ``options``."""
        earlier = AcceleratorState._shared_state.get("_mixed_precision")
        launched = os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        asked = str(options.get("mixed_precision") or earlier or launched)
        self._overbrim_deepspeed: DeepSpeedConfig | None = None
        self._overbrim_loop: DeepSpeedLoop | None = None
        self._overbrim_translation: Translation | None = None
        if deepspeed_plugin is not None:
            self.deepspeed_config = deepspeed_plugin.deepspeed_config
            self._overbrim_deepspeed = config = DeepSpeedConfig(self.deepspeed_config)
            self._overbrim_translation = config.translate(asked)
            self._overbrim_loop = DeepSpeedLoop(self, config, self._overbrim_translation)
        elif fsdp_plugin is not None:
            self._overbrim_translation = fsdp.translate(vars(fsdp_plugin))
        if self._overbrim_translation is not None:
            options["mixed_precision"] = self._overbrim_translation.precision_for(asked)

    def _overbrim_configure(self, config: Config | None) -> None:
        setting = f"mixed_precision={self.mixed_precision!r}"
        frameworks.check_precision(config, self._overbrim_precision, setting)
        self.overbrim_config = config
        self.overbrim_models = Models(config, self._overbrim_precision)

    def overbrim_serve_trainer(self, config: Config | None, deepspeed: Any, plugin: Any) -> None:
        """Take a Trainer's settings. Its own loop does what DeepSpeed's would."""
        self.overbrim_serves_trainer, self._overbrim_deepspeed = True, deepspeed
        self._overbrim_loop = self._overbrim_translation = None
        plugins.show(self.state, plugin, None)
        self._overbrim_configure(config)

    def overbrim_set_scale(self, engine: Engine) -> None:
        """Start an engine's fp16 loss scale as DeepSpeed's config or ``GradScalerKwargs`` says."""
        if self._overbrim_deepspeed is not None:
            engine.set_loss_scale_schedule(self._overbrim_deepspeed.scale_schedule())
        elif self.scaler_handler is not None:
            options = self.scaler_handler.to_dict()
            unscaled = ScaleSchedule(init_scale=1.0, dynamic=False)
            enabled = options.pop("enabled")
            schedule = ScaleSchedule(**options, min_scale=0.0) if enabled else unscaled
            engine.set_loss_scale_schedule(schedule)

    def _overbrim_check_options(self) -> None:
        if (kind := self.distributed_type.value) not in ("NO", "MULTI_CPU", "MULTI_GPU"):
            refuse_backend(f"Accelerate's distributed type {kind}")
        if self._overbrim_precision not in (None, "bf16", "fp16"):
            _refuse(f"mixed_precision={self.mixed_precision!r}", "choose bf16 or fp16")
        if self.ddp_handler is not None and self.ddp_handler.comm_hook.value != "no":
            _refuse("comm_hook", "there is no DDP wrapper. Remove it")

    # --- Preparing ---

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        if (loop := self._overbrim_loop) is not None:
            args = tuple(loop.substitute(args))
        translation = self._overbrim_translation
        if translation is not None and any(isinstance(each, nn.Module) for each in args):
            translation.say(loop.describe() if loop else [])
        # Sharding comes first: the stock steps would move whole models and copy whole state.
        for model in (each for each in args if isinstance(each, nn.Module)):
            self._overbrim_add(model, frozen=False)
        self._overbrim_train_with([unwrapped(each) for each in args if isinstance(each, Optimizer)])
        prepared = super().prepare(*args, device_placement=device_placement)
        if loop is None:
            return prepared
        return loop.finish([prepared])[0] if len(args) == 1 else tuple(loop.finish(prepared))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        if not self._overbrim_add(model, frozen=evaluation_mode):
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        if evaluation_mode and self.state.dynamo_plugin.backend.value != "NO":
            self.overbrim_models.settle()  # Compiled code would not report its first call.
        # To the stock method, evaluation mode means only that there is no DDP wrapper.
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def _overbrim_add(self, model: nn.Module, *, frozen: bool) -> bool:
        """Return False for a module with no parameters, which leaves nothing to manage."""
        if next(model.parameters(), None) is None:
            return False
        if engine_behind(model) is not None:
            return True
        frameworks.check_model(model)
        config, fix = self.overbrim_config, "On CPUs, pass cpu=True, or --cpu to accelerate launch."
        frameworks.check_device_and_ranks(config, self.device, self.num_processes, fix)
        self.overbrim_models.add(model, self.device, frozen=frozen)
        return True

    def _overbrim_train_with(self, optimizers: list[Optimizer]) -> None:
        fresh = [each for each in optimizers if not isinstance(each, PreparedOptimizer)]
        self.overbrim_models.train_with(fresh)
        for optimizer in fresh:
            if not isinstance(optimizer, PreparedOptimizer):
                self._overbrim_replace_optimizer(optimizer)
            else:
                self.overbrim_set_scale(optimizer.engine)

    def _overbrim_replace_optimizer(self, optimizer: Optimizer) -> None:
        """A later stage of training may bring a new optimizer for a model that is prepared."""
        held = set(map(id, params_of(optimizer)))
        for root in live_models():
            if any(id(param) in held for param in root.parameters()):
                frameworks.prepare_once(root, [optimizer], None, self._overbrim_precision)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        self._overbrim_train_with([unwrapped(optimizer)])
        if isinstance(unwrapped(optimizer), PreparedOptimizer):
            device_placement = False  # It would go through a whole copy of the state.
        wrapper = super().prepare_optimizer(optimizer, device_placement)
        wrapper.__class__ = _SkipAwareOptimizer
        wrapper.deepspeed_loop = self._overbrim_loop
        return wrapper

    # --- Training ---

    def _overbrim_engines(self) -> list[Engine]:
        optimizers = (unwrapped(each) for each in self._optimizers)
        engines = [each.engine for each in optimizers if isinstance(each, PreparedOptimizer)]
        if len(engines) < len(self._optimizers) or not engines:  # One was never given.
            found = filter(None, map(engine_behind, self._models))
            engines += [engine for engine in found if engine.trainable_slots()]
        return list(dict.fromkeys(engines))

    def accumulate(self, *models: Any) -> Any:
        if self._overbrim_loop is not None:
            self._overbrim_loop.loop_accumulates = True
        return super().accumulate(*models)

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        if self._overbrim_loop is not None:
            self._overbrim_loop.before_backward()
        engines, loss = self._overbrim_engines(), loss / self.gradient_accumulation_steps
        scales = [state["value"] for each in engines if (state := each.loss_scale_state())]
        if scales and len(scales) < len(engines):
            _refuse("training one model in fp16 and another not", "set mixed_precision")
        with ExitStack() as stack:
            for engine in engines if scales else ():
                engine.set_loss_scale(min(scales))  # One loss may reach them all.
                stack.enter_context(engine.scaled_backward())
            (loss.float() * min(scales) if scales else loss).backward(**kwargs)
        # Programs wait for the device before they clip, so measure while backward still runs.
        if self.sync_gradients and self.num_processes == 1 and len(engines) == 1:
            engines[0].finish_reduction()

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        if self._overbrim_loop is not None:
            max_norm = self._overbrim_loop.clip_limit(max_norm)
        return self.overbrim_clip(parameters, max_norm, norm_type)

    def overbrim_clip(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        engines = self._overbrim_engines()
        # One call for all gradients, unless plain tensors are among the sharded ones.
        at_once = len(engines) == 1 and not engines[0].local_params()
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, foreach=at_once)

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """``.grad`` always reads as unscaled."""

    @contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: Any = None) -> Iterator[None]:
        if self.num_processes > 1 and any(map(is_managed, joinables)):
            _refuse("join_uneven_inputs", "all ranks take every step. Leave even_batches on")
        with super().join_uneven_inputs(joinables, even_batches):
            yield

    # --- Checkpoints ---

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        if (saving := vars(self).get("_overbrim_saving")) is not None and is_managed(model):
            return saving.deferred_weights(model)
        return super().get_state_dict(model, unwrap)

    def save_state(self, output_dir: Any = None, safe_serialization: bool = True, **kw: Any) -> Any:
        """As the stock method, on every rank. Optimizer state stays sharded."""
        self.overbrim_models.settle()
        saving = checkpoints.Saving(self, safe_serialization)
        with saving.active(), patch.object(self, "_overbrim_saving", saving, create=True):
            try:
                return super().save_state(output_dir, safe_serialization, **kw)
            except RankFailure as error:
                error.add_note("Call save_state on every rank, not only if is_main_process.")
                raise

    def load_state(self, input_dir: Any = None, load_kwargs: Any = None, **kw: Any) -> None:
        """As the stock method, on every rank. It reads that one's folders too, and FSDP's."""
        self.overbrim_models.settle()
        with checkpoints.Loading(self, load_kwargs or {}, strict=kw.get("strict", True)).active():
            # The state is cut into shards from the host.
            super().load_state(input_dir, load_kwargs, **kw | {"map_location": "cpu"})


def _refuse(option: str, reason: str) -> None:
    raise Unsupported(f"Overbrim's Accelerator does not support {option}: {reason}.")
