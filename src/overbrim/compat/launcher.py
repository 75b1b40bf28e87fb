"""``colossalai run``: torchrun, on this machine."""

from __future__ import annotations

import argparse
import socket
from collections.abc import Sequence
from pathlib import Path

from torch.distributed import run


def _parser() -> argparse.ArgumentParser:
    # Some Pythons would take the script's own options for abbreviations of these.
    about = "ColossalAI's command on Overbrim."
    parser = argparse.ArgumentParser("colossalai", description=about, allow_abbrev=False)
    commands = parser.add_subparsers(required=True)
    about = "start a script's ranks on this machine"
    add = commands.add_parser("run", help=about, allow_abbrev=False).add_argument
    add("--nproc_per_node", "--nproc-per-node", required=True, help="how many ranks")
    add("--master_port", "--master-port", type=int, default=29500)
    add("--master_addr", "--master-addr", default="127.0.0.1")
    add("--extra_launch_args", default="", help="for torchrun: name=value,name=value")
    add("-H", "-host", "--host", "--include", default="", help="only this machine")
    add("--hostfile", type=Path, help="only this machine")
    add("--num_nodes", type=int, default=1, help="only 1")
    add("-m", dest="module", action="store_true", help="the script is the name of a module")
    add("script")
    add("arguments", nargs=argparse.REMAINDER)
    return parser


def torchrun_arguments(arguments: Sequence[str] | None) -> list[str]:
    """Translate a command line, or exit with a message."""
    parser = _parser()
    given = parser.parse_args(arguments)
    hosts = given.host.replace(",", " ").split()
    try:
        hosts += given.hostfile.read_text("utf-8-sig").split() if given.hostfile else []
    except (OSError, UnicodeError) as error:
        parser.error(f"Cannot read the list of hosts: {error}. Leave --hostfile out.")
    others = set(hosts) - {"localhost", "127.0.0.1", socket.gethostname()}
    if others or given.num_nodes > 1:
        parser.error(
            "On Overbrim, colossalai run starts ranks on this machine only, and not on "
            f"{', '.join(sorted(others)) or 'other hosts'}. Run `overbrim compat torchrun --nnodes "
            "N --node-rank R --master-addr FIRST ...` on each host."
        )
    return [
        f"--nproc-per-node={given.nproc_per_node}",
        f"--master-addr={given.master_addr}",
        f"--master-port={given.master_port}",
        *(f"--{option}" for option in given.extra_launch_args.split(",") if option),
        *["--module"] * given.module,
        "--",  # Or torchrun would take the script's flags for abbreviations of its own.
        given.script,
        *given.arguments,
    ]


if __name__ == "__main__":
    run.main(torchrun_arguments(None))
