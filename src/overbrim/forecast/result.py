"""What ``plan`` returns."""

from __future__ import annotations

from dataclasses import dataclass

from overbrim.config import format_size


@dataclass(frozen=True, kw_only=True)
class Forecast:
    """A prediction for one rank. docs/planning.md describes each field."""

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
        if self.step_seconds is not None:
            lines.append(f"Step         {self.step_seconds:.3g} s")
        return "\n".join([*lines, *self.notes])

    def _share(self, count: int) -> str:
        return f"{count / max(1, self.parameters):.0%}"
