"""Write a release's folder, from a checkout of that release.

    PYTHONPATH=CHECKOUT/src python -m tests.release.pin v0_2

First add any new public module to the lists in interface.py, and new plans to training.py.
"""

import argparse
import json
import re
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import overbrim
from tests.release import HERE, command, interface, training
from tests.release.record import rank_pools, record, under


def _write(folder, name, entries):
    """One entry a line, so that grep finds a promise whole."""
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _checkpoints(ranks, folder):
    folder.mkdir()
    tensors = {}
    for name, plan in training.CHECKPOINTS.items():
        saved = training.on_ranks(ranks, plan["ranks"], training.save, plan, folder / name)
        for count in (1, 2):
            resumed = training.on_ranks(ranks, count, training.resume, plan, folder / name)
            assert torch.equal(resumed.pop("loaded"), saved["weights"])
            tensors |= under(f"{name}/resumed-on-{count}", resumed)
        tensors |= under(f"{name}/saved", saved)
    return tensors


def pin(checkout, folder):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(checkout / "examples", folder / "examples", ignore=ignore)
    _write(folder, "names", interface.describe())
    _write(folder, "config_choices", interface.config_choices())
    _write(folder, "colossalai", interface.describe_colossalai())
    _write(folder, "command", command.describe())
    _write(folder, "plans", training.PLANS)
    _write(folder, "checkpoints", training.CHECKPOINTS)
    origin = {"overbrim": overbrim.__version__, "torch": torch.__version__}
    origin["cpu"] = torch.backends.cpu.get_cpu_capability()
    origin["fingerprints"] = {name: training.fingerprint(name) for name in training.DTYPES}
    _write(folder, "origin", origin)
    with rank_pools() as ranks:
        save_file(record(ranks, training.PLANS), folder / "plans.safetensors")
        save_file(_checkpoints(ranks, folder / "checkpoints"), folder / "checkpoints.safetensors")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("release", help="the folder's name, such as v0_2")
    release, checkout = parser.parse_args().release, Path(overbrim.__file__).parents[2]
    if not re.fullmatch(r"v\d\w*", release):
        parser.error("The tests find only folders with a name such as v0_2.")
    if (HERE / release).exists():
        parser.error(f"{HERE / release} exists, and a release's folder never changes.")
    if torch.cuda.is_available():
        parser.error("CI compares on the CPU. Set CUDA_VISIBLE_DEVICES=''.")
    with tempfile.TemporaryDirectory() as folder:  # So that a failure leaves no half of a release.
        pin(checkout, Path(folder, release))
        shutil.move(Path(folder, release), HERE / release)
    print(f"Wrote {HERE / release} from {checkout}.")


if __name__ == "__main__":
    main()
