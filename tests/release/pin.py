"""Write a release's folder, from a checkout of that release.

    PYTHONPATH=CHECKOUT/src python -m tests.release.pin v0_3

First add any new public module to the lists in interface.py, and new plans to training.py.
"""

import argparse
import json
import re
import shutil
import tempfile
from contextlib import chdir, closing
from pathlib import Path

import torch
from safetensors.torch import save_file

import overbrim
from tests.release import HERE, command, interface, runs, training
from tests.release.documented import Docs, users_docs
from tests.support.ranks import Ranks


def _write(folder, name, entries):
    """One entry a line, so that grep finds a promise whole."""
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
    (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def _store(folder):
    """Write the files that users would have, and return the values in each."""
    values = {}
    with closing(Ranks(2)) as two_ranks:
        for name, plan in training.CHECKPOINTS.items():
            job = plan, folder / "checkpoints" / name
            alone = plan["ranks"] == 1
            values[name] = training.save(*job) if alone else two_ranks.run(training.save, *job)[0]
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        values["trainer"] = runs.store_trainer(folder / "trainer")
        values["finetune"] = runs.store_finetune(folder / "finetune")
    return {f"{name}/{key}": tensor for name in values for key, tensor in values[name].items()}


def pin(checkout, folder):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(checkout / "examples", folder / "examples", ignore=ignore)
    docs, colossalai_docs = users_docs(checkout), Docs([checkout / "docs/colossalai.md"])
    _write(folder, "names", docs.names(interface.describe()))
    _write(folder, "config_choices", interface.config_choices())
    _write(folder, "colossalai", colossalai_docs.names(interface.describe_colossalai()))
    _write(folder, "command", docs.flags(command.describe()))
    _write(folder, "checkpoints", training.CHECKPOINTS)
    save_file(_store(folder), folder / "stored.safetensors")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("release", help="the folder's name, such as v0_3")
    release, checkout = parser.parse_args().release, Path(overbrim.__file__).parents[2]
    if not re.fullmatch(r"v\d\w*", release):
        parser.error("The tests find only folders with a name such as v0_3.")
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
