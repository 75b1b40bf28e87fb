"""Trace a real step into a ``Profile``: how much device memory is not model state."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from overbrim.planner.activation_profile import Block, Mode, Profile, least_base_bytes
from overbrim.platform.meter import Meter
from overbrim.platform.torch_private import internals

# The share of a forward that its matrix products take, and a module's least time in eager mode.
_MATRIX_SHARE, _LAUNCH_SECONDS = 0.72, 60e-6


class MemoryTracer:
    """Samples the allocator's counters. Between two samples, its peak covers every operation.

    The training thread calls it in forward, and autograd's thread in backward, while the training
    thread waits. It reads counters on the host, and touches no stream. Between calls,
    ``peak_bytes`` is the peak since ``restart``, of which kept blocks held ``_kept_at_peak``.
    """

    def __init__(
        self, meter: Meter, model_bytes: Callable[[], int], flops_per_second: float
    ) -> None:
        self._meter, self._model_bytes = meter, model_bytes
        self._flops_per_second = flops_per_second * _MATRIX_SHARE
        # Each block's largest call: micro-batches may differ, and the peak is the largest one's.
        self._blocks: dict[int, Block] = {}
        self._modes: dict[int, Mode] = {}  # in which those calls ran
        self._begun = 0, 0.0
        self.latest_saved_bytes = 0
        self.rebase()

    def rebase(self) -> None:
        """Take what is on the device now to be someone else's, and not part of a step."""
        self._others_bytes = self._meter.read().allocated_bytes - self._model_bytes()
        self.restart()

    def restart(self) -> None:
        """Forget the peak and the times. A block keeps its sizes until it next runs."""
        self._meter.reset_peak()
        self._last_peak, self._last_model = self._meter.read().peak_bytes, self._model_bytes()
        self.peak_bytes = self._kept_at_peak = self._kept_bytes = 0
        self._stale = set(self._blocks)
        self._longest = 0.0, 0.0
        self._forward_seconds = self._recompute_seconds = 0.0

    def sample(self) -> int:
        """Return the present bytes that are not model state."""
        reading, model = self._meter.read(), self._model_bytes()
        highest = now = reading.allocated_bytes - self._others_bytes - model
        if reading.peak_bytes > self._last_peak:
            highest = reading.peak_bytes - self._others_bytes - min(model, self._last_model)
        self._last_peak, self._last_model = reading.peak_bytes, model
        if highest > self.peak_bytes:
            self.peak_bytes, self._kept_at_peak = highest, self._kept_bytes
        self._kept_bytes = min(self._kept_bytes, now)  # Backward frees them.
        return now

    def total_peak_bytes(self) -> int:
        return self._meter.read().peak_bytes - self._others_bytes

    def reach_bytes(self) -> int:
        """Return the most that model state and activations could physically take."""
        return self._meter.free_bytes() + self._meter.read().allocated_bytes - self._others_bytes

    def begin_forward(self) -> None:
        self.sample()
        self._kept_bytes = 0
        self._forward_seconds = self._recompute_seconds = 0.0

    def end_backward(self) -> None:
        self._longest = max(self._longest, (self._forward_seconds, self._recompute_seconds))

    def count_work(self, matrix_numel: int, inputs: tuple[object, ...]) -> None:
        """Times come from sizes: a first step's clock is distorted, and would make plans vary."""
        x = inputs[0] if inputs else None
        if not (isinstance(x, Tensor) and x.is_floating_point() and x.dim() and x.numel()):
            return
        flops = 2 * matrix_numel * (x.numel() // x.size(-1))
        seconds = max(flops / self._flops_per_second, _LAUNCH_SECONDS)
        if internals.backward_id() >= 0:
            self._recompute_seconds += seconds
        else:
            self._forward_seconds += seconds

    def begin_block(self) -> int:
        """Return the bytes that are not model state as the block starts."""
        self._begun = self.sample(), self._forward_seconds
        return self._begun[0]

    def end_block(self, index: int, mode: Mode, input_bytes: int, saved_bytes: int | None) -> None:
        """Record a block's call. If ``saved_bytes`` is None, measure them."""
        before, start = self._begun
        if saved_bytes is None:  # Its output is counted as the next block's input.
            saved_bytes = max(0, self.sample() - before - input_bytes)
        block = Block(saved_bytes, input_bytes, self._forward_seconds - start)
        old = None if index in self._stale else self._blocks.get(index)
        if old is None or saved_bytes + input_bytes >= old.saved_bytes + old.input_bytes:
            self._blocks[index], self._modes[index] = block, mode
            self._stale.discard(index)
        self.latest_saved_bytes = saved_bytes
        self._kept_bytes += block.extra_bytes(mode)

    def profile(self, micro_batches: int) -> tuple[Profile, list[int]]:
        """Return the step so far, and which block each of its entries is."""
        self.sample()
        indices = sorted(self._blocks)
        blocks = tuple(self._blocks[index] for index in indices)
        # The planner adds the time of the recomputation that it chooses, so leave that out.
        ours = sum(
            self._blocks[i].forward_seconds for i in indices if self._modes[i] is not Mode.KEEP
        )
        unfinished = self._forward_seconds, self._recompute_seconds
        forward_seconds, recompute_seconds = self._longest if any(self._longest) else unfinished
        profile = Profile(
            base_bytes=max(self.peak_bytes - self._kept_at_peak, least_base_bytes(blocks), 1),
            blocks=blocks,
            forward_seconds=forward_seconds,
            backward_seconds=2 * forward_seconds + max(0.0, recompute_seconds - ours),
            micro_batches=max(1, micro_batches),
        )
        return profile, indices
