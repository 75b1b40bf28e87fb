"""Keep ``TrainingArguments`` from acting on its ``deepspeed`` and ``fsdp``."""

from __future__ import annotations

from typing import Any

from overbrim.errors import InvalidInput
from overbrim.integrations.backends import fsdp, launch_variables
from overbrim.integrations.backends.deepspeed import DeepSpeedConfig


class _Translated(dict[str, Any]):
    """A DeepSpeed config that tests as false, so that libraries skip their code for DeepSpeed.

    It stays in its field, because trainers copy their arguments field by field.
    """

    def __bool__(self) -> bool:
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        """``training_args.bin`` must open where Overbrim is not installed."""
        return dict, (dict(self),)


def take_backends(args: Any) -> None:
    """Check both configs, and leave them where only Overbrim's Trainer looks."""
    launch_variables.hide()
    if args.deepspeed and args.fsdp:
        raise InvalidInput("The Trainer is given both deepspeed and fsdp. Keep one.")
    if args.deepspeed:
        args.deepspeed = _Translated(DeepSpeedConfig(args.deepspeed).fields)
    elif not isinstance(args.deepspeed, _Translated):
        args.deepspeed = None
    if args.fsdp:
        fsdp.check_options(args.fsdp)
        args.fsdp_config = dict(fsdp.read(args.fsdp_config))
        fsdp.translate(args.fsdp_config)
        args.fsdp, args.fsdp_plugin_args, args.overbrim_fsdp = [], None, True
