"""Capture a decoder's step as a CUDA graph, and replay it for each token of each later call.

Only the decoder is replayed. The output layer, hooks and wrappers around the model, and all of
Transformers' sampling loop run as written. See Note [A step knows no length].
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.hooks.forward_wrapper import has_own_forward
from overbrim.ops.attention.packing import pretrained_parts
from overbrim.ops.decoding import cache_buffers
from overbrim.ops.decoding.module_state import ModuleState, runs_only_library_code
from overbrim.ops.decoding.step import NotReplayable
from overbrim.ops.decoding.step_call import StepCall
from overbrim.platform.devices import Device
from overbrim.platform.graphs import Graph, refusing_host_work
from overbrim.platform.torch_private import compiler, internals

_log = logging.getLogger("overbrim.decoding")
# A model keeps this many graphs, such as one for each number of rows, and so many refusals.
_MOST_GRAPHS, _MOST_REFUSALS = 8, 64
# A call that needs more snapshots and captures than this keeps changing, and so runs as written.
_CHANCES = 6
_Addresses = Callable[[], Hashable]


def decoders_of(model: Any) -> list[nn.Module]:
    """Return the parts of a Transformers model that hold its blocks, but not its output layer.

    A multimodal model has two, and either may be the one that builds the mask.
    """
    configs = {id(model.config), id(model.config.get_text_config(decoder=True))}
    parts = pretrained_parts(model)[1:]
    return [each for each in parts if id(each.config) in configs and has_own_forward(each)]


@dataclass
class _Capture:
    """A graph, the tensors that it reads and writes, and where the weights lay."""

    graph: Graph
    table: Tensor
    inputs: list[Tensor]
    output: Any
    addresses: Hashable
    draws: bool  # from the device's random generator


class Replayer:
    """One model's graphs, which outlast a call. The thread that runs the model uses it.

    Attributes:
        captures: How many graphs have been captured so far.
        replays: How many steps have been replayed.
    """

    def __init__(self, device: Device) -> None:
        self.device, self.captures, self.replays = device, 0, 0
        self.graphs: dict[Hashable, _Capture] = {}  # the least recently used first
        self.refused: dict[Hashable, None] = {}

    def remember(self, key: Hashable, capture: _Capture | None) -> None:
        """Keep a graph as the most recently used, or with None, a refusal."""
        self.graphs.pop(key, None)
        kept, most = (self.graphs, _MOST_GRAPHS) if capture else (self.refused, _MOST_REFUSALS)
        kept[key] = capture  # type: ignore[assignment]
        if len(kept) > most:
            del kept[next(iter(kept))]


class _Key:
    """All that a graph assumes but addresses. It is long, so it is hashed only once."""

    def __init__(self, call: tuple[Any, ...], state: ModuleState) -> None:
        self.call, self._settings = call, state.settings
        self._hash = hash((call, state.settings))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return (self.call, self._settings) == (other.call, other._settings)


class Decoding:
    """The decode steps of one call of ``generate``, whose rows reach ``most_tokens``.

    ``addresses`` fetches the decoder's weights if they have changed, and says where they lie.
    """

    def __init__(self, replayer: Replayer, addresses: _Addresses, most_tokens: int) -> None:
        self._replayer, self._device, self._weight_addresses = replayer, replayer.device, addresses
        self._buffers = cache_buffers.CacheBuffers(most_tokens)
        self._is_expected, self._chances = False, _CHANCES
        self._state: ModuleState | None = None
        self._key: _Key | None = None  # of the latest step

    def expect(self, replayable: bool) -> None:
        """Say whether the decoder's next call is a step on weights that need no fetch."""
        self._is_expected = replayable and self._chances >= 0

    def call(self, decoder: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """The handler of the decoder's ``forward``."""
        is_expected, self._is_expected = self._is_expected, False
        if is_expected and (call := StepCall(args, kwargs)).is_replayable(self._device.where):
            state = self._state = self._state or self._snapshot(decoder)
            try:
                capture = state and self._capture_for(call, forward, state)
                if capture and (output := self._replay(capture, call)) is not None:
                    return output
            except torch.OutOfMemoryError:  # The model's own code may need less.
                self._chances = -1
        return forward(*args, **kwargs)

    def _snapshot(self, decoder: nn.Module) -> ModuleState | None:
        modules, self._key = compiler.modules_in(decoder), None
        self._chances = self._chances - 1 if runs_only_library_code(modules) else -1
        return ModuleState(modules) if self._chances >= 0 else None

    def _capture_for(
        self, call: StepCall, forward: Callable[..., Any], state: ModuleState
    ) -> _Capture | None:
        """Return a graph for this call on the weights where they lie now, or None."""
        replayer, described = self._replayer, call.describe(self._device.where.type)
        if self._key is None or self._key.call != described:
            self._key = _Key(described, state)
        if (key := self._key) in replayer.refused:
            self._chances = -1
            return None
        capture = replayer.graphs.get(key)
        if capture is None or capture.addresses != self._addresses(state):
            self._chances -= 1
            if not state.is_current():
                self._state = None
                return None
            try:
                capture = self._capture(call, forward, state, capture)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # The model's own code then runs, and raises if it must.
                _log.info("Decode steps run as written: %s: %s", type(error).__name__, error)
                capture = None
        replayer.remember(key, capture)
        return capture

    def _addresses(self, state: ModuleState) -> Hashable:
        return self._weight_addresses(), state.addresses()

    def _capture(
        self, call: StepCall, forward: Callable[..., Any], state: ModuleState, old: _Capture | None
    ) -> _Capture:
        """Capture a step. Unless it has an ``old`` graph, first try whether that is safe."""
        device, addresses = self._device, self._addresses(state)
        table = cache_buffers.new_table(call.layers)
        inputs = [x.clone() for x in call.tensors.values()]
        self._buffers.write_table(table, call.layers, call.mask)
        with ExitStack() as stack:
            kind = device.where.type
            if torch.is_autocast_enabled(kind):  # A cached cast would outlive its weight's values.
                dtype = torch.get_autocast_dtype(kind)
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=False))
                torch.clear_autocast_cache()
            stack.callback(device.set_rng_state, before := device.rng_state())
            if old is None:
                with refusing_host_work():
                    call.run(forward, table, inputs)
                if not state.is_current() or self._addresses(state) != addresses:
                    raise NotReplayable("a step changes its modules, or fetches a weight")
            draws = old.draws if old else not torch.equal(before, device.rng_state())
            beside = next((each.graph for each in self._replayer.graphs.values()), None)
            graph, output = device.capture(lambda: call.run(forward, table, inputs), beside)
        self._replayer.captures += 1
        return _Capture(graph, table, inputs, output, addresses, draws)

    def _replay(self, capture: _Capture, call: StepCall) -> Any:
        """Replay a step. Return None, with nothing changed, if the modules have changed."""
        assert self._state is not None
        self._buffers.write_table(capture.table, call.layers, call.mask)
        for fixed, given in zip(capture.inputs, call.tensors.values(), strict=True):
            fixed.copy_(given)
        before = self._device.rng_state() if capture.draws else None
        capture.graph.replay()
        # Check while the device works. A token that is not committed is simply overwritten.
        if not self._state.is_current():
            self._state = None
            if before is not None:
                self._device.set_rng_state(before)
            return None
        output = internals.tree_map(
            lambda x: x.clone() if isinstance(x, Tensor) else x if x is None else call.cache,
            capture.output,
        )
        self._buffers.commit(call.layers)
        self._replayer.replays += 1
        return output
