"""The ``deepspeed`` command under ``overbrim run``: torchrun, with DeepSpeed's options."""

from __future__ import annotations

import argparse
import os
import socket
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.distributed import run

from overbrim.errors import InvalidInput, OverbrimError
from overbrim.integrations.backends.launch_variables import LAUNCHER
from overbrim.platform import run_flags

# Options for SSH, logs and cores, which change no result.
_UNUSED = {
    **dict.fromkeys(("launcher", "launcher_args", "ssh_port", "bind_core_list"), "store"),
    **dict.fromkeys(("enable_each_rank_log", "log_level"), "store"),
    **dict.fromkeys(("bind_cores_to_rank", "force_multi", "save_pid", "quiet"), "store_true"),
}
_OTHER_HOSTS = (
    "Under Overbrim, deepspeed starts ranks on this machine only. Run the command on each "
    "machine, with --no_ssh, --num_nodes, --node_rank and --master_addr."
)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    about = "DeepSpeed's launcher on Overbrim, which runs torchrun."
    parser = argparse.ArgumentParser("deepspeed", description=about, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--num_gpus",
        "--num_gpu",
        "--num_accelerators",
        type=int,
        default=-1,
        help="ranks on this machine",
    )
    add("-i", "--include", default="", help="the GPUs to use, as localhost:0,1")
    add("-e", "--exclude", default="", help="the GPUs to leave, likewise")
    add("-H", "--hostfile", default="", help="a line for each machine, as NAME slots=8")
    add("--num_nodes", type=int, default=-1)
    add("--node_rank", type=int, default=-1)
    add("--master_addr", default="127.0.0.1")
    add("--master_port", type=int, default=29500)
    for switch in ("--module", "--no_python", "--no_ssh", "--no_local_rank", "--no_ssh_check"):
        add(switch, action="store_true")
    for name, takes in _UNUSED.items():
        add(f"--{name}", action=takes, help="has no effect")
    add("script")
    add("arguments", nargs=argparse.REMAINDER)
    return parser.parse_args(arguments)


def _check_local(host: str) -> None:
    if host not in ("localhost", "127.0.0.1", socket.gethostname()):
        raise InvalidInput(f"{host} is another machine. {_OTHER_HOSTS}")


def _hosts(file: str) -> list[tuple[str, int]]:
    """Return each machine's name and number of GPUs."""
    try:
        lines = Path(file).read_text("utf-8-sig").splitlines() if file else []
        entries = [words for line in lines if (words := line.partition("#")[0].split())]
        return [(host, int(slots.removeprefix("slots="))) for host, slots in entries]
    except (OSError, ValueError) as error:
        raise InvalidInput(
            f"Cannot read the hostfile {file}: {error}. Give lines such as 'localhost slots=8'."
        ) from None


def _gpus(selection: str) -> list[str] | None:
    """Return the GPUs in a selection such as ``localhost:0,1``, or None if it lists none."""
    host, _, gpus = selection.partition(":")
    if "@" in selection:
        raise InvalidInput(f"{selection} names several machines. {_OTHER_HOSTS}")
    _check_local(host or "localhost")
    return gpus.split(",") if gpus else None


def translate(arguments: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Return torchrun's arguments, and the variables to set for it."""
    given, variables = _parse(arguments), {LAUNCHER: "1"}
    if unused := [f"--{name}" for name in _UNUSED if getattr(given, name)]:
        run_flags.say(f"deepspeed launches as torchrun does, so without {', '.join(unused)}.")
    hosts = _hosts(given.hostfile)
    nodes = given.num_nodes if given.num_nodes > 0 else len(hosts) or 1
    if nodes > 1 and given.node_rank < 0:
        raise InvalidInput(f"{nodes} machines are asked for. {_OTHER_HOSTS}")
    if hosts and nodes == 1:
        _check_local(hosts[0][0])
    count = hosts[0][1] if hosts else torch.cuda.device_count() or 1
    chosen, left = _gpus(given.include), _gpus(given.exclude)
    if left is not None:
        chosen = [gpu for gpu in chosen or map(str, range(count)) if gpu not in left]
    if chosen is not None:
        count, variables["CUDA_VISIBLE_DEVICES"] = len(chosen), ",".join(chosen)
    if count < 1:
        raise InvalidInput("No GPU is left to run on. Correct --exclude or the hostfile.")
    options = [
        f"--nproc-per-node={given.num_gpus if given.num_gpus > 0 else count}",
        f"--nnodes={nodes}",
        f"--node-rank={max(given.node_rank, 0)}",
        f"--master-addr={given.master_addr}",
        f"--master-port={given.master_port}",
        *["--module"] * given.module,
        *["--no-python"] * given.no_python,
    ]
    return [*options, "--", given.script, *given.arguments], variables


if __name__ == "__main__":
    try:
        _options, _variables = translate(sys.argv[1:])
    except OverbrimError as error:
        sys.exit(f"Error: {error}")
    os.environ.update(_variables)
    run.main(_options)
