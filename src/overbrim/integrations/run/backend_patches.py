"""What ``overbrim run`` changes so that libraries leave DeepSpeed and FSDP configs to Overbrim."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from overbrim.distributed.launch import count_ranks
from overbrim.errors import Unsupported
from overbrim.integrations.backends import fsdp, launch_variables
from overbrim.integrations.backends.arguments import take_backends
from overbrim.integrations.backends.translation import refuse_backend, refuse_unknown


def before(owner: Any, name: str, action: Callable[..., object]) -> None:
    """Run ``action`` with the arguments of each call of a function or method, ahead of it."""
    stock = getattr(owner, name)

    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return stock(*args, **kwargs)

    setattr(owner, name, wrapper)


def accelerate_state(module: Any) -> None:
    from accelerate import utils
    from accelerate.utils import deepspeed

    launch_variables.hide()
    before(module.PartialState, "__init__", launch_variables.hide)
    module.AcceleratorState.deepspeed_plugin = property(launch_variables.shown_plugin)
    for name in ("DummyOptim", "DummyScheduler", "HfDeepSpeedConfig"):
        setattr(utils, name, getattr(deepspeed, name))  # Exported only if DeepSpeed is installed.
    stock = utils.DeepSpeedPlugin.__post_init__

    def read_launchers_settings(plugin: Any) -> None:
        with launch_variables.shown():
            stock(plugin)

    utils.DeepSpeedPlugin.__post_init__ = read_launchers_settings
    # This would make Transformers build every model under ``deepspeed.zero.Init``.
    utils.DeepSpeedPlugin.set_deepspeed_weakref = lambda plugin: None


def accelerate_launch(module: Any) -> None:
    def launch_as_torchrun(args: Any) -> None:
        if args.num_machines > 1 and args.deepspeed_multinode_launcher not in ("standard", "nossh"):
            raise Unsupported(
                "Overbrim starts no ranks on other machines. Set deepspeed_multinode_launcher to "
                "'standard', and run the command on each machine."
            )
        known = vars(module.launch_command_parser().parse_args(["script"]))
        for key in filter(None, args.deepspeed_fields_from_accelerate_config.split(",")):
            if key not in known:
                refuse_unknown("DeepSpeed", key, known)
        args.deepspeed_multinode_launcher = "standard"
        os.environ.update(module.prepare_deepspeed_cmd_env(args)[1])
        for name in ("offload_optimizer_nvme_path", "offload_param_nvme_path"):
            if path := getattr(args, name):  # Accelerate reads these, but does not pass them on.
                os.environ[f"ACCELERATE_DEEPSPEED_{name.upper()}"] = path
        module.multi_gpu_launcher(args)

    def check_fsdp(args: Any) -> None:
        if args.use_fsdp:
            keys = (key for key in vars(args) if key.startswith("fsdp_") and key != "fsdp_config")
            fsdp.translate({key: getattr(args, key) for key in keys})

    module.deepspeed_launcher = launch_as_torchrun
    before(module, "multi_gpu_launcher", check_fsdp)


def training_arguments(module: Any) -> None:
    before(module.TrainingArguments, "__post_init__", take_backends)


def transformers_deepspeed(module: Any) -> None:
    """Let its config classes work without DeepSpeed, and never turn ``zero.Init`` on."""
    from accelerate.utils.deepspeed import HfDeepSpeedConfig

    for name, method in vars(HfDeepSpeedConfig).items():
        if callable(method):
            setattr(module.HfDeepSpeedConfig, name, method)


def deepspeed(module: Any) -> None:
    module.initialize = lambda *args, **kwargs: refuse_backend("deepspeed.initialize")
    module.zero.Init = lambda *args, **kwargs: contextlib.nullcontext()  # ``prepare`` shards.
    module.zero.GatheredParameters = _gathered_parameters


@contextlib.contextmanager
def _gathered_parameters(
    params: Any, modifier_rank: int | None = None, fwd_module: Any = None, enabled: bool = True
) -> Iterator[None]:
    """Parameters always read as whole, so there is nothing to gather."""
    if enabled and modifier_rank is not None and count_ranks() > 1:
        raise Unsupported(
            "Overbrim does not support GatheredParameters with a modifier_rank on several ranks. "
            "Remove the block, and make the edit on every rank."
        )
    yield
