"""What ``plan`` returns."""

from __future__ import annotations

from dataclasses import dataclass

from overbrim.config import format_size


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """What ``overbrim.plan`` predicts. Bytes are one rank's; counts are the whole model's.

    Attributes:
        parameters: The number of parameters.
        ranks: The number of GPUs planned for.
        precision: "bf16", "fp16" or "fp32".
        device_budget_bytes: The GPU's budget, whether given, detected or assumed.
        host_budget_bytes: The host's.
        disk_budget_bytes: The disk's, or 0 without one.
        peak_device_bytes: ``device_state_bytes`` plus ``activation_bytes``.
        peak_host_bytes: ``host_state_bytes``, offloaded inputs and the process itself; or the peak
            of a long batch's first step, if that is higher.
        device_state_bytes: Weights, gradients, optimizer state and their buffers, on the GPU
            at its peak.
        host_state_bytes: The same on the host.
        disk_state_bytes: The same on disk.
        activation_bytes: The peak of all other GPU memory.
        host_parameters: Trainable parameters whose optimizer state is on the host.
        disk_parameters: Those whose optimizer state is on disk.
        streamed_parameters: Parameters whose weights leave the GPU between uses.
        kept_blocks: Repeated blocks that keep their activations.
        recomputed_blocks: Those that run again in backward.
        offloaded_blocks: Those that run again from inputs on the host.
        spilled_activation_bytes: The bytes of those inputs that wait on disk instead.
        step_seconds: All micro-batches and the update, or None without ``example_inputs``.
        rates_measured: Whether speeds were measured on this machine.
        modelled: Whether there are several ranks, for which the network's speed is assumed.
        notes: Every assumption, in words.

    Example:
        >>> forecast = overbrim.plan(model, optimizer, example_inputs=batch)
        >>> forecast.peak_device_bytes / 2**30, forecast.step_seconds
        >>> print(forecast)  # A summary of a few lines.
    """

    parameters: int
    ranks: int
    precision: str
    device_budget_bytes: int
    host_budget_bytes: int
    disk_budget_bytes: int
    peak_device_bytes: int
    peak_host_bytes: int
    device_state_bytes: int
    host_state_bytes: int
    disk_state_bytes: int
    activation_bytes: int
    host_parameters: int
    disk_parameters: int
    streamed_parameters: int
    kept_blocks: int
    recomputed_blocks: int
    offloaded_blocks: int
    step_seconds: float | None
    rates_measured: bool
    modelled: bool
    notes: tuple[str, ...]
    spilled_activation_bytes: int = 0

    def __str__(self) -> str:
        each = f" on each of {self.ranks} ranks (modelled)" if self.modelled else ""
        lines = [
            f"{self.parameters:,} parameters in {self.precision} fit{each}.",
            f"GPU peak     {format_size(self.peak_device_bytes)} of "
            f"{format_size(self.device_budget_bytes)}: state "
            f"{format_size(self.device_state_bytes)}, activations "
            f"{format_size(self.activation_bytes)}",
            f"Host peak    {format_size(self.peak_host_bytes)} with the process itself: state "
            f"{format_size(self.host_state_bytes)} of {format_size(self.host_budget_bytes)}",
            f"Parameters   {self._share(self.host_parameters)} updated on the host, "
            f"{self._share(self.streamed_parameters)} streamed",
        ]
        if self.disk_state_bytes:
            lines.append(
                f"Disk         {format_size(self.disk_state_bytes)} of "
                f"{format_size(self.disk_budget_bytes)}, with the state of "
                f"{self._share(self.disk_parameters)} of the parameters"
            )
        if self.kept_blocks + self.recomputed_blocks + self.offloaded_blocks:
            lines.append(
                f"Blocks       {self.kept_blocks} kept, {self.recomputed_blocks} recomputed, "
                f"{self.offloaded_blocks} offloaded"
            )
        if self.spilled_activation_bytes:
            lines[-1] += f", with {format_size(self.spilled_activation_bytes)} of inputs on disk"
        if self.step_seconds is not None:
            lines.append(f"Step         {self.step_seconds:.3g} s")
        return "\n".join([*lines, *self.notes])

    def _share(self, count: int) -> str:
        return f"{count / max(1, self.parameters):.0%}"
