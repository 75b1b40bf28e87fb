"""Record every plan's losses and weights, to compare two source trees on one machine.

    PYTHONPATH=OLD/src python -m tests.release.record old.safetensors
    PYTHONPATH=src python -m tests.release.record new.safetensors --against old.safetensors

It uses the GPU if there is one. The status is 1 if any bit differs.
"""

import argparse
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import overbrim
from tests.release import training
from tests.support.ranks import Ranks


@contextmanager
def rank_pools():
    """The ``ranks`` fixture, outside pytest."""
    pools = {}

    def pool(count):
        if count not in pools:
            pools[count] = Ranks(count)
        return pools[count]

    try:
        yield pool
    finally:
        for each in pools.values():
            each.close()


def under(prefix, tensors):
    return {f"{prefix}/{key}": tensor for key, tensor in tensors.items()}


def record(ranks, plans, width=training.WIDTH):
    tensors = {}
    for name, plan in plans.items():
        tensors |= under(name, training.on_ranks(ranks, plan["ranks"], training.train, plan, width))
    return tensors


def differences(old, new):
    for key in sorted(old.keys() | new.keys()):
        if key not in old or key not in new or old[key].shape != new[key].shape:
            yield f"{key} is missing from one record, or has another shape"
        elif count := int((old[key].view(torch.int32) != new[key].view(torch.int32)).sum()):
            most = (old[key] - new[key]).abs().max()
            yield f"{key} differs in {count} of {old[key].numel()} values, by up to {most:.3g}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("output", type=Path)
    parser.add_argument("--against", type=Path, help="an earlier output, to compare with")
    parser.add_argument("--width", type=int, default=training.WIDTH, help="of the model")
    parser.add_argument("--ranks", type=int, choices=[1, 2], help="only plans with this many")
    options = parser.parse_args()
    old = load_file(options.against) if options.against else None
    plans = {
        k: plan for k, plan in training.PLANS.items() if options.ranks in (None, plan["ranks"])
    }
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"Recording {len(plans)} plans with {Path(overbrim.__file__).parent} on {where}.")
    with rank_pools() as ranks:
        new = record(ranks, plans, options.width)
    save_file(new, options.output)
    if old is not None:
        found = list(differences(old, new))
        print("\n".join(found) or f"All {len(plans)} plans are bit-identical.")
        sys.exit(bool(found))


if __name__ == "__main__":
    main()
