"""Read a DeepSpeed config, and give the values that change a result."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from overbrim.errors import InvalidInput
from overbrim.integrations.backends.deepspeed_keys import REPORTS, check_keys, is_on
from overbrim.integrations.backends.translation import Translation, read_config
from overbrim.optim.scaler import ScaleSchedule

BATCH, MICRO_BATCH = "train_batch_size", "train_micro_batch_size_per_gpu"
ACCUMULATION, CLIPPING = "gradient_accumulation_steps", "gradient_clipping"


class DeepSpeedConfig:
    """A view of a checked config. It follows the edits that a program makes to its dict."""

    def __init__(self, source: Any) -> None:
        self.fields = read_config("DeepSpeed", source)
        check_keys(self.fields)

    def raw(self, key: str) -> Any:
        """Return the value at a dotted path, or None."""
        value: Any = self.fields
        for name in key.split("."):
            value = value.get(name) if isinstance(value, Mapping) else None
        return value

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value at a dotted path, or ``default`` if it is absent or "auto"."""
        return default if (value := self.raw(key)) in (None, "auto") else value

    def split_batch(self, micro: int, accumulation: int, ranks: int) -> tuple[int, int]:
        """Return the micro-batch size and the accumulation steps. The program's fill the gaps."""
        fixed_micro, fixed_steps = self.get(MICRO_BATCH), self.get(ACCUMULATION)
        micro, accumulation = int(fixed_micro or micro), int(fixed_steps or accumulation)
        total = int(self.get(BATCH, micro * accumulation * ranks))
        if fixed_steps is None:
            accumulation = total // (micro * ranks)
        elif fixed_micro is None:
            micro = total // (accumulation * ranks)
        if total != micro * accumulation * ranks:
            raise InvalidInput(
                f"{BATCH} is {total} in the DeepSpeed config, which is not {MICRO_BATCH} times "
                f'{ACCUMULATION} times the {ranks} rank(s). Correct it, or set it to "auto".'
            )
        return micro, accumulation

    def _switch(self, section: str) -> bool | None:
        return (
            None if (value := self.get(f"{section}.enabled")) is None else value in (True, "true")
        )

    def precision(self, asked: str) -> str:
        """Return "bf16", "fp16" or "no", given which of them the program ``asked`` for."""
        switches = {"bf16": self._switch("bfloat16") or self._switch("bf16")}
        switches["fp16"] = self._switch("fp16")
        if self._switch("torch_autocast"):
            switches["bf16" if "bfloat16" in self.get("torch_autocast.dtype", "") else "fp16"] = (
                True
            )
        chosen = [name for name, on in switches.items() if on]
        if len(chosen) > 1:
            raise InvalidInput("The DeepSpeed config enables both bf16 and fp16. Keep one.")
        if asked in switches and (switches[asked] is False or chosen not in ([], [asked])):
            found = f"{chosen[0]}.enabled is true" if chosen else f"{asked}.enabled is false"
            raise InvalidInput(
                f"The program asks for {asked}, but {found} in the DeepSpeed config. Make them "
                'agree, or set it to "auto".'
            )
        return chosen[0] if chosen else asked

    def scale_schedule(self) -> ScaleSchedule:
        """Return how the fp16 loss scale changes. The defaults are DeepSpeed's."""
        if fixed := self.get("fp16.loss_scale"):
            return ScaleSchedule(init_scale=float(fixed), dynamic=False)
        return ScaleSchedule(
            init_scale=2.0 ** self.get("fp16.initial_scale_power", 16),
            growth_interval=int(self.get("fp16.loss_scale_window", 1000)),
            min_scale=self.get("fp16.min_loss_scale", 1),
            hysteresis=max(1, int(self.get("fp16.hysteresis", 2))),
            consecutive_hysteresis=self.get("fp16.consecutive_hysteresis") in (True, "true"),
        )

    def translate(self, asked_precision: str) -> Translation:
        """Return all that does not depend on the loop. Its caller adds the batch and clipping."""
        result = Translation("DeepSpeed", self.precision(asked_precision))
        for name in ("offload_param", "offload_optimizer"):  # The latter has more to store.
            section = f"zero_optimization.{name}"
            if self.get(f"{section}.device") == "nvme":
                if (path := self.get(f"{section}.nvme_path", "none")) == "none":
                    raise InvalidInput(
                        f"{section}.device is 'nvme' in the DeepSpeed config, but it has no "
                        "nvme_path. Give a folder on a fast local disk."
                    )
                result.settings["disk_dir"] = path
        sums = {self.get("data_types.grad_accum_dtype"), self.get("communication_data_type")}
        if sums - {None}:
            result.settings["gradients"] = "fp32" if "fp32" in sums else "working"
        for name in ("optimizer", "scheduler"):
            if self.get(name):
                if self.get(f"{name}.type") is None:
                    raise InvalidInput(f"The DeepSpeed config's {name} has no type. Give it one.")
                result.honoured.append(f"{name} {self.get(f'{name}.type')}")
        result.unread = [name for name in REPORTS if is_on(self.get(name))]
        return result


def describe_loop(micro: int | None, accumulation: int, clipping: float | None) -> list[str]:
    batch = [f"micro-batches of {micro}"] if micro else []
    clip = f"clipping at {clipping:g}" if clipping else "no clipping"
    return [*batch, f"{accumulation} to a step", clip]
