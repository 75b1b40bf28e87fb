"""Is the automatic plan as fast as plans picked by hand?

    python benchmarks/plans.py overflow small-gpu

Each plan trains the bench's workload in a process of its own, timed as the bench times it.
"""

import argparse
import multiprocessing
import statistics
from functools import partial

import torch

import overbrim
from overbrim.bench import contenders
from overbrim.bench.measure import measure
from overbrim.bench.workloads import find_workload

PLANS = {
    "auto": {},
    "resident": {"weights": "resident"},
    "streamed": {"weights": "streamed"},
    "host": {"state": "host"},
}


def lap_seconds(name, plan, laps):
    workload = find_workload(name, has_gpu=torch.cuda.is_available())
    contenders.BUILDERS["overbrim"] = partial(contenders._overbrim, **PLANS[plan])
    facts = {}
    measure("overbrim", workload, 2, laps, facts.update)
    return facts["lap_seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="+")
    parser.add_argument("--plans", nargs="+", choices=PLANS, default=list(PLANS))
    parser.add_argument("--laps", type=int, default=4)
    options = parser.parse_args()
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["overbrim.bench.measure"])
    for name in options.workloads:
        for plan in options.plans:
            pool = context.Pool(1)
            try:
                laps = pool.apply(lap_seconds, (name, plan, options.laps))
                shown = " ".join(f"{lap:.3f}" for lap in laps)
                print(f"{name} {plan}: {statistics.median(laps):.3f} s ({shown})", flush=True)
            except (overbrim.DoesNotFit, torch.OutOfMemoryError) as error:
                print(f"{name} {plan}: {error}", flush=True)
            pool.terminate()
            pool.join()


if __name__ == "__main__":
    main()
