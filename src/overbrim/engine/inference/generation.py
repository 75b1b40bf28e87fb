"""Wrap ``generate``: make room for it, take the hooks off, and replay its decode steps."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.engine.engine import Engine
from overbrim.engine.inference.needs import Needs, Sampling
from overbrim.engine.inference.unhooked import Unhooked
from overbrim.hooks.forward_wrapper import ForwardWrapper, has_method
from overbrim.ops.attention.packing import pretrained_parts
from overbrim.ops.decoding.replay import Decoding, decoders_of
from overbrim.planner import block_plan
from overbrim.platform import signals
from overbrim.platform.ownership import internal
from overbrim.platform.torch_private import compiler, internals

# Room is made for this many new tokens at first, and for twice as many whenever they are reached.
_FIRST_TOKENS = 1024
# A call with fewer new tokens is not worth capturing a graph for.
_LEAST_REPLAYED = 4
_STEP_INPUTS = ("input_ids", "decoder_input_ids", "inputs_embeds")


def wrap_generation(engine: Engine, model: nn.Module, needs: Needs | None) -> None:
    """Wrap each ``generate`` in a model. ``needs`` is None on a device that has no meter."""
    mixin = getattr(sys.modules.get("transformers.generation.utils"), "GenerationMixin", ())
    handlers, pretrained = _Handlers(engine, needs), set(pretrained_parts(model))
    for module in model.modules():
        if isinstance(module, mixin) and module in pretrained:
            ForwardWrapper(module, "generate", handlers.generate)
            ForwardWrapper(module, "generate_batch", handlers.generate_batch)
        elif has_method(module, "generate"):
            ForwardWrapper(module, "generate", handlers.generate_as_written)


@internal
class _Handlers:
    """The handlers of one model's wrappers. The thread that runs the model calls them."""

    def __init__(self, engine: Engine, needs: Needs | None) -> None:
        self._engine, self._needs = engine, needs
        self._batching_addresses: object = None  # of the weights, in the last ``generate_batch``

    def generate_as_written(self, module: nn.Module, generate: Any, args: Any, kwargs: Any) -> Any:
        """Run ``generate`` on the working weights: it makes its cache in the model's ``dtype``."""
        self._engine.room.refuse_if_parked("generate()")
        with self._engine.param_fetcher.call_stack.during(with_grad=False):
            return generate(*args, **kwargs)

    def generate(self, module: Any, generate: Any, args: Any, kwargs: Any) -> Any:
        """Transformers' loop runs as it is, and so do processors, stopping criteria and draws."""
        if self._engine.room.is_held or internals.backward_id() >= 0:
            return self.generate_as_written(module, generate, args, kwargs)
        call = Sampling.of(module, args, kwargs)
        with self._running(module, call) as (unhooked, until_the_end):
            steps, engine = _Steps(self._engine, unhooked, call, self._make_room), self._engine
            handlers: list[Any] = [(module, "prepare_inputs_for_generation", steps.prepare)]
            if call.new_tokens >= _LEAST_REPLAYED and engine.device.captures_graphs:
                most_tokens = call.prompt_length + call.new_tokens
                for decoder in decoders_of(module):
                    steps.decodings += [Decoding(engine.replayer, unhooked.addresses, most_tokens)]
                    handlers += [(decoder, "forward", steps.decodings[-1].call)]
            with signals.deferred:
                for handler in handlers:
                    until_the_end.callback(ForwardWrapper(*handler).remove)
            return generate(*args, **kwargs)

    def generate_batch(self, module: Any, generate: Any, args: Any, kwargs: Any) -> Any:
        """Continuous batching has its own thread, stream and graphs, and fills the free memory."""
        if self._engine.room.is_held:
            return self.generate_as_written(module, generate, args, kwargs)
        prompts, where = args[0] if args else kwargs.get("inputs") or (), self._engine.where
        size = len(prompts), max(map(len, prompts), default=1)
        shape = torch.empty(size, dtype=torch.int64, device="meta")
        call = replace(Sampling.of(module, (shape, *args[1:2]), kwargs), takes_turns=True)
        with self._running(module, call) as (unhooked, until_the_end):
            unhooked.unhook()
            addresses = unhooked.is_active and unhooked.is_complete and unhooked.addresses()
            if addresses != self._batching_addresses:
                # A manager that the program kept would replay its graphs on the old addresses.
                module.destroy_cached_continuous_batching_manager()
                self._batching_addresses = addresses
            if not addresses:
                args, kwargs = _without_graphs(args, kwargs)
            self._engine.device.synchronize()
            until_the_end.callback(torch.get_device_module(where).synchronize, where)
            return generate(*args, **kwargs)

    @contextmanager
    def _running(self, module: nn.Module, call: Sampling) -> Iterator[tuple[Unhooked, ExitStack]]:
        """Make room for a call, and treat the block as a forward without gradients."""
        engine, room = self._engine, self._engine.room
        engine.begin_forward("generate()")
        engine.grad_reducer.retire_all()
        modules = compiler.modules_in(module)
        unhooked, stack = Unhooked(engine, modules), ExitStack()
        # Compiled code would be traced again for each call's stand-ins.
        unhooked.is_possible &= not (call.is_static or any(map(internals.is_compiled, modules)))
        try:
            with signals.deferred:
                stack.callback(room.give_back if room.is_training() else room.leave_the_reserve)
                self._make_room(call, 0, call.new_tokens if call.is_static else _FIRST_TOKENS)
                stack.enter_context(room.holding())
                stack.enter_context(engine.param_fetcher.call_stack.during(with_grad=False))
                stack.enter_context(_without_cudnn_attention())
                stack.callback(unhooked.rehook)
            yield unhooked, stack
        finally:
            with signals.deferred:
                stack.close()

    def _make_room(self, call: Sampling, done: int, until: int) -> None:
        if self._needs is not None:
            until = min(until, call.new_tokens)
            need = self._needs.of_sampling(call, done, until)
            if call.has_media or not self._needs.estimator.sees_all_tokens:
                unknown_bytes = self._engine.room.free_bytes() // 2
                need = need._replace(wanted_bytes=max(need.wanted_bytes, unknown_bytes))
            self._engine.room.make(need, str(call))


class _Steps:
    """Follows one call of ``generate`` from forward to forward."""

    def __init__(
        self,
        engine: Engine,
        unhooked: Unhooked,
        call: Sampling,
        make_room: Callable[[Sampling, int, int], None],
    ) -> None:
        self._engine, self._unhooked, self._call, self._make_room = (
            engine,
            unhooked,
            call,
            make_room,
        )
        self._done, self._planned = 0, _FIRST_TOKENS
        self.decodings: list[Decoding] = []

    def prepare(self, module: nn.Module, prepare: Any, args: Any, kwargs: Any) -> Any:
        """Handle ``prepare_inputs_for_generation``, and decide how the next forward runs."""
        inputs, unhooked = prepare(*args, **kwargs), self._unhooked
        if self._planned <= self._done < self._call.new_tokens and not self._call.is_static:
            unhooked.rehook()
            self._planned *= 2
            self._make_room(self._call, self._done, self._planned)
        self._done += 1
        batch = next((x for x in map(inputs.get, _STEP_INPUTS) if isinstance(x, Tensor)), None)
        # Hooks move a batch from the CPU, and tile a long one.
        if batch is None or batch.device != self._engine.where or _is_long(batch):
            unhooked.rehook()
        elif unhooked.is_active:
            self._engine.settle_edits()
        else:
            unhooked.unhook()
        is_one_token = batch is not None and batch.shape[1:2] == (1,)
        for decoding in self.decodings:
            decoding.expect(is_one_token and unhooked.is_active and unhooked.is_complete)
        return inputs


def _is_long(batch: Tensor) -> bool:
    return block_plan.is_long(batch.shape[:2].numel())


@contextmanager
def _without_cudnn_attention() -> Iterator[None]:
    """Prefer SDPA's other fused kernels. cuDNN builds a plan for each new length of the keys."""
    cuda = torch.backends.cuda
    enabled = cuda.cudnn_sdp_enabled()
    cuda.enable_cudnn_sdp(enabled and not cuda.mem_efficient_sdp_enabled())
    try:
        yield
    finally:
        cuda.enable_cudnn_sdp(enabled)


def _without_graphs(args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Return ``generate_batch``'s arguments with CUDA graphs off, which could not fetch weights."""
    from transformers import ContinuousBatchingConfig

    name = "continuous_batching_config"
    config = copy.copy(args[2] if len(args) > 2 else kwargs.get(name)) or ContinuousBatchingConfig()
    config.use_cuda_graph = False
    if len(args) > 2:
        return (*args[:2], config, *args[3:]), kwargs
    return args, kwargs | {name: config}
