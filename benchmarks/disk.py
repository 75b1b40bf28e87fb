"""How much of a disk's bandwidth does the update use, with state four times the host's budget?

    python benchmarks/disk.py FOLDER

Each round times a plain direct read and write of a file as large as the state on disk, and then
one update. The update's bytes are the kernel's own count for this process.
"""

import argparse
import mmap
import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch
from torch import nn

import overbrim
from overbrim.bench.machine import peak_host_bytes
from overbrim.engine.preparation.api import engine_of

MIB, WIDTH = 1 << 20, 2048
# Threads, and bytes in a request. The disk's bandwidth is the best of these.
PATTERNS = [(1, 16 * MIB), (4, 4 * MIB), (16, MIB)]


def plain_rate(descriptor, nbytes, call, threads, request_bytes):
    def work(first):
        with mmap.mmap(-1, request_bytes, flags=mmap.MAP_PRIVATE) as buffer:
            buffer.madvise(mmap.MADV_HUGEPAGE)
            buffer.write(os.urandom(4096) * (request_bytes // 4096))
            offsets = range(first * request_bytes, nbytes, threads * request_bytes)
            return sum(call(descriptor, [buffer], offset) for offset in offsets)

    started = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        moved = sum(pool.map(work, range(threads)))
    return moved / (time.perf_counter() - started)


def prepared(layers, **options):
    with overbrim.lazy_init():
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(layers)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return overbrim.prepare(model, optimizer, overbrim.Config(**options))


def update(model, optimizer):
    """Return the seconds of one update, and the bytes that it read and wrote."""
    model(torch.ones(1, WIDTH)).float().sum().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    before, started = psutil.Process().io_counters(), time.perf_counter()
    optimizer.step()
    for chunk in engine_of(model, "the benchmark").chunks:
        chunk.shard.wait_for_update()
    seconds, after = time.perf_counter() - started, psutil.Process().io_counters()
    optimizer.zero_grad()
    return seconds, after.read_bytes - before.read_bytes, after.write_bytes - before.write_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder")
    parser.add_argument("--layers", type=int, default=64, help="of 4M parameters each")
    parser.add_argument("--precision", choices=["bf16", "fp32"], default="bf16")
    parser.add_argument("--moments", choices=["fp32", "int8"], default="fp32")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    settings = {"precision": options.precision, "moments": options.moments}
    settings |= {"disk_dir": options.folder, "state": "disk", "weights": "streamed"}
    update(*prepared(1, **settings, host_memory="1MiB"))  # Loads the kernels.
    idle_bytes = psutil.Process().memory_info().rss

    itemsize = {"bf16": 6, "fp32": 8}[options.precision] + {"fp32": 8, "int8": 2}[options.moments]
    state_bytes = options.layers * WIDTH**2 * itemsize
    budgets = {"host_memory": state_bytes // 4, "device_memory": state_bytes // 16}
    model, optimizer = prepared(options.layers, **settings, **budgets)
    for _ in range(2):  # The first writes to new blocks are slower.
        update(model, optimizer)
    disk_bytes = overbrim.stats(model).disk_bytes
    print(
        f"state {state_bytes // MIB} MiB, {disk_bytes // MIB} of them on disk; budgets of "
        f"{' + '.join(str(n // MIB) for n in budgets.values())} MiB; resident memory rose by at "
        f"most {(peak_host_bytes() - idle_bytes) // MIB} MiB"
    )
    shares = []
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        descriptor = os.open(f"{folder}/plain", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
        plain_rate(descriptor, disk_bytes, os.pwritev, *PATTERNS[0])
        for _ in range(options.rounds):
            read, write = (
                max(plain_rate(descriptor, disk_bytes, call, *pattern) for pattern in PATTERNS)
                for call in (os.preadv, os.pwritev)
            )
            seconds, read_bytes, written_bytes = update(model, optimizer)
            shares.append((read_bytes / read + written_bytes / write) / seconds)
            print(
                f"disk reads {read / 1e9:.2f} GB/s and writes {write / 1e9:.2f}; the update took "
                f"{seconds:.2f} s at {(read_bytes + written_bytes) / seconds / 1e9:.2f} GB/s: "
                f"{shares[-1]:.0%}",
                flush=True,
            )
        os.close(descriptor)
    print(f"median {statistics.median(shares):.0%}")


if __name__ == "__main__":
    main()
