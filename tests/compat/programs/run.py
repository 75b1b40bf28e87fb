"""Spawn ranks that run every ``check_`` function of the named modules."""

import gc
import importlib
import sys

import colossalai
from colossalai.testing import rerun_if_address_is_in_use, spawn


def run(rank, world_size, port, modules):
    colossalai.launch({}, rank=rank, world_size=world_size, host="localhost", port=port)
    for module in modules:
        names = vars(importlib.import_module(f"tests.compat.programs.{module}"))
        gc.freeze()  # Or each full collection would walk all of torch and transformers again.
        for name, check in list(names.items()):  # A warning adds to them.
            if name.startswith("check_"):
                check()
                sys.stdout.write(f"passed {module}.{name}\n")
                sys.stdout.flush()
                gc.collect()


if __name__ == "__main__":
    rerun_if_address_is_in_use()(spawn)(run, int(sys.argv[1]), modules=sys.argv[2:])
