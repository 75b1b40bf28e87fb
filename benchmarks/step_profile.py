"""Where in a step is the GPU idle?

    python benchmarks/step_profile.py WORKLOAD [--parts 20]

It profiles one lap of the bench's `overbrim` contender, from one `optimizer.step()` to the next.
For each part of the lap it prints the share of the time in which kernels ran, and copies in each
direction. Without a GPU it counts the CPU's operators as kernels.
"""

import argparse
from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from overbrim.bench.measure import measure
from overbrim.bench.workloads import WORKLOADS, find_workload

WARMUP_STEPS = 3
KINDS = ("kernels", "Adam", "to the GPU", "to the host")
Span = tuple[float, float]


def kind_of(name: str) -> str:
    if name.startswith("Memcpy HtoD"):
        return "to the GPU"
    if name.startswith("Memcpy DtoH"):
        return "to the host"
    return "Adam" if "adam" in name.lower() else "kernels"


def busy_share(spans: Iterable[Span], start: float, end: float) -> float:
    """Spans overlap, since they are from several streams. Each moment counts once."""
    busy, reached = 0.0, start
    for first, last in sorted(spans):
        busy += max(0.0, min(last, end) - max(first, reached))
        reached = max(reached, last)
    return busy / (end - start)


def profile_lap(name: str) -> dict[str, list[Span]]:
    """Return when each kind of work ran, in seconds."""
    on_gpu = torch.cuda.is_available()
    profiler = profile(activities=[ProfilerActivity.CUDA if on_gpu else ProfilerActivity.CPU])
    switches = {WARMUP_STEPS: profiler.start, WARMUP_STEPS + 1: profiler.stop}

    def tell(facts: dict[str, Any]) -> None:
        if switch := switches.get(facts.get("steps_begun")):
            if on_gpu:
                torch.cuda.synchronize()
            switch()

    measure("overbrim", find_workload(name, has_gpu=on_gpu), WARMUP_STEPS, 1, tell)
    spans: dict[str, list[Span]] = {kind: [] for kind in KINDS}
    for event in profiler.events():
        if event.device_type == (DeviceType.CUDA if on_gpu else DeviceType.CPU):
            times = event.time_range
            spans[kind_of(event.name)].append((times.start / 1e6, times.end / 1e6))
    return spans


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workload", choices=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--parts", type=int, default=20, choices=range(1, 201), metavar="1..200")
    options = parser.parse_args()
    spans = profile_lap(options.workload)
    times = [time for each in spans.values() for span in each for time in span]
    start, seconds = min(times), max(times) - min(times)

    def show(label: str, first: float, last: float) -> None:
        shares = (busy_share(spans[kind], start + first, start + last) for kind in KINDS)
        print(f"{label:>16}", *(f"{share:>12.0%}" for share in shares))

    print(f"{'until, s':>16}", *(f"{kind:>12}" for kind in KINDS))
    width = seconds / options.parts
    for part in range(options.parts):
        show(f"{(part + 1) * width:.3f}", part * width, (part + 1) * width)
    show("the whole lap", 0, seconds)


if __name__ == "__main__":
    main()
