"""Trace a real step into a ``Profile``: how much device memory is not model state, and when."""

from __future__ import annotations

from collections.abc import Callable

from overbrim.planner.activation_profile import Block, Mode, Profile, least_base_bytes
from overbrim.planner.replanning import Trace
from overbrim.platform.meter import Meter
from overbrim.platform.torch_private import internals


class MemoryTracer:
    """Samples the allocator's counters. Its peak counter covers the operations between samples.

    The training thread calls it in forward, and autograd's thread in backward, while the training
    thread waits. It reads counters on the host, and touches no stream. *Activations* here are all
    device memory that is neither model state nor someone else's. Between calls, ``peak_bytes`` is
    their peak since ``restart``, of which kept blocks held ``_kept_at_peak``.
    """

    def __init__(self, meter: Meter, model_bytes: Callable[[], int]) -> None:
        self._meter, self._model_bytes = meter, model_bytes
        # Each block's largest call and its mode, since the largest micro-batch sets the peak.
        self._blocks: dict[int, tuple[Block, Mode]] = {}
        self._block_start = 0, 0.0  # the activations' bytes and the time as the present block began
        self.latest_saved_bytes = 0
        self.rebase()

    def rebase(self) -> None:
        """Count whatever else is on the device now as someone else's, and restart."""
        self._others_bytes = self._meter.read().allocated_bytes - self._model_bytes()
        self.restart()

    def restart(self) -> None:
        """Forget the peak, times and batches. A block keeps its sizes until it next runs."""
        self._meter.reset_peak()
        self._last_peak, self._last_model = self._meter.read().peak_bytes, self._model_bytes()
        self.peak_bytes = self._kept_at_peak = self._kept_bytes = self._earlier_total_bytes = 0
        self.largest_size, self.saw_tiled = 0, False
        self._stale = set(self._blocks)
        self._slowest = 0.0, 0.0, 0.0  # ``_times`` of one micro-batch
        self._forward_seconds = self._backward_seconds = self._recompute_seconds = 0.0

    def _times(self) -> tuple[float, float, float]:
        return self._forward_seconds, self._backward_seconds, self._recompute_seconds

    def sample(self) -> int:
        """Update the peak, and return the present bytes of activations."""
        reading, model = self._meter.read(), self._model_bytes()
        highest = now = reading.allocated_bytes - self._others_bytes - model
        if reading.peak_bytes > self._last_peak:
            highest = reading.peak_bytes - self._others_bytes - min(model, self._last_model)
        self._last_peak, self._last_model = reading.peak_bytes, model
        if highest > self.peak_bytes:
            self.peak_bytes, self._kept_at_peak = highest, self._kept_bytes
        self._kept_bytes = min(self._kept_bytes, now)  # Backward frees what blocks have kept.
        return now

    def skip_ahead(self) -> None:
        """Leave out all that has happened since the last sample."""
        if self._meter.read().peak_bytes > self._last_peak:
            self._earlier_total_bytes = max(self._earlier_total_bytes, self._last_peak)
            self._meter.reset_peak()
        self._last_peak, self._last_model = self._meter.read().peak_bytes, self._model_bytes()

    def held_bytes(self) -> int:
        """Return the present bytes of activations, and record nothing."""
        return self._meter.read().allocated_bytes - self._others_bytes - self._model_bytes()

    def total_peak_bytes(self) -> int:
        """Return the peak of model state and activations together, since ``restart``."""
        return max(self._meter.read().peak_bytes, self._earlier_total_bytes) - self._others_bytes

    def reach_bytes(self) -> int:
        """Return the most that model state and activations could physically take."""
        return self._meter.free_bytes() + self._meter.read().allocated_bytes - self._others_bytes

    def begin_forward(self, size: int, tiled: bool) -> None:
        """Start a micro-batch of ``size`` input elements. ``tiled``: its blocks will be."""
        self.sample()
        self.largest_size = max(size, self.largest_size)
        self.saw_tiled |= tiled
        self._kept_bytes = 0
        self._forward_seconds = self._backward_seconds = self._recompute_seconds = 0.0

    def end_backward(self) -> None:
        """Keep this micro-batch's times, if it is the slowest so far."""
        self._slowest = max(self._slowest, self._times())

    def add_seconds(self, seconds: float, backward_seconds: float) -> None:
        """Count a module's forward, and its backward. Inside backward, it is a recomputation."""
        if internals.backward_id() >= 0:
            self._recompute_seconds += seconds
        else:
            self._forward_seconds += seconds
            self._backward_seconds += backward_seconds

    def begin_block(self) -> int:
        """Return the bytes of activations as a block starts."""
        self._block_start = self.sample(), self._forward_seconds
        return self._block_start[0]

    def end_block(self, index: int, mode: Mode, input_bytes: int, saved_bytes: int | None) -> None:
        """Record a block's call. If ``saved_bytes`` is None, measure them."""
        start_bytes, start_seconds = self._block_start
        if saved_bytes is None:  # The block's output is counted as the next block's input.
            saved_bytes = max(0, self.sample() - start_bytes - input_bytes)
        block = Block(saved_bytes, input_bytes, self._forward_seconds - start_seconds)
        old = block if index in self._stale else self._blocks.get(index, (block, mode))[0]
        if saved_bytes + input_bytes >= old.saved_bytes + old.input_bytes:
            self._blocks[index] = block, mode
            self._stale.discard(index)
        self.latest_saved_bytes = saved_bytes
        self._kept_bytes += block.extra_bytes(mode)

    def trace(self, micro_batches: int) -> Trace:
        """Return what has been seen since ``restart``."""
        self.sample()
        indices = tuple(sorted(self._blocks))
        blocks = tuple(self._blocks[index][0] for index in indices)
        times = self._slowest if any(self._slowest) else self._times()
        forward_seconds, backward_seconds, recompute_seconds = times
        # The planner adds the recomputation that it chooses, so count only the user's checkpoints.
        ours = sum(b.forward_seconds for b, mode in self._blocks.values() if mode is not Mode.KEEP)
        profile = Profile(
            base_bytes=max(self.peak_bytes - self._kept_at_peak, least_base_bytes(blocks), 1),
            blocks=blocks,
            forward_seconds=forward_seconds,
            backward_seconds=backward_seconds + max(0.0, recompute_seconds - ours),
            micro_batches=max(1, micro_batches),
        )
        return Trace(self.largest_size, profile, indices)
