import errno
import fcntl
import gc
import os
import random
import threading

import pytest
import torch

import overbrim
from overbrim.memory import arrays
from overbrim.memory.disk import Disk
from overbrim.memory.diskfile import DiskFile
from overbrim.memory.runtime import Runtime
from overbrim.memory.thread_pool import ThreadPool
from overbrim.planner.spill import PAGE_BYTES
from overbrim.platform.devices import open_device
from tests.support.disks import open_files
from tests.support.training_cases import device

pytestmark = pytest.mark.any_device


def open_disk(folder, limit_bytes=None):
    return Disk(
        DiskFile(folder, limit_bytes),
        30 * PAGE_BYTES,
        Runtime(open_device(torch.empty(0, device=device()).device)),
    )


def refusing_direct(call):
    def refusing(descriptor, *arguments):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return call(descriptor, *arguments)

    return refusing


def a_page_at_a_time(call):
    return lambda descriptor, buffers, at: call(descriptor, [buffers[0][:PAGE_BYTES]], at)


@pytest.mark.parametrize("quirk", [None, refusing_direct, a_page_at_a_time])
def test_arrays_hold_what_tensors_would(tmp_path, monkeypatch, quirk):
    for name in ("preadv", "pwritev") if quirk else ():
        monkeypatch.setattr(os, name, quirk(getattr(os, name)))
    disk, chance, pairs = open_disk(tmp_path), random.Random(0), []
    direct = disk.file.direct
    for _ in range(150):
        if len(pairs) < 4:
            dtype = chance.choice([torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
            numel = chance.choice([0, 1, 2048, chance.randint(1, 50_000)])
            pairs.append((disk.zeros(numel, dtype), torch.zeros(numel, dtype=dtype)))
        array, twin = chance.choice(pairs)
        part = slice(*sorted(chance.randint(0, len(twin)) for _ in range(2)))
        assert torch.equal(arrays.read(array, part), twin[part])
        twin[part] = torch.randint(1, 200, twin[part].shape).to(twin.dtype)
        arrays.write(array, part, twin[part].to(device()))
        for array, twin in pairs:
            arrays.copy(whole := torch.empty_like(twin, device=device()), array)
            assert torch.equal(whole.cpu(), twin)
        if chance.random() < 0.3:  # Its space is used again, and must read as zeros.
            pairs.pop(chance.randrange(len(pairs)))
    assert disk.file.direct == (direct and quirk is not refusing_direct)
    assert disk.file.size_bytes < 5 * 16 * 50_000


def test_update_changes_only_the_windows_that_it_meets(tmp_path):
    disk, numel = open_disk(tmp_path), 100_001
    wide, narrow = disk.zeros(numel, torch.float32), disk.zeros(numel, torch.uint8)
    source, seen = disk.zeros(numel, torch.int16), torch.zeros(numel)
    arrays.write(source, arrays.ALL, values := (torch.arange(numel) % 251).short())

    def kernel(window, tensors):
        for tensor in (tensors[0], tensors[2], tensors[3]):
            tensor.add_(1)
        tensors[0].mul_(tensors[4])
        tensors[4].zero_()

    parts = [slice(5, 9), slice(9, 20_000), slice(numel - 1, numel)]
    disk.update([wide, None, narrow, seen, source], source, parts, kernel).result()
    assert seen[:20_000].all() and seen[-1] and not seen[30_000:90_000].any() and seen.max() == 1
    assert torch.equal(arrays.read(narrow), seen.byte())
    assert torch.equal(arrays.read(wide), seen * values)
    assert torch.equal(arrays.read(source), values)


def test_the_file_has_no_name_and_goes_with_its_last_array(tmp_path):
    threads = set(threading.enumerate())
    array = open_disk(tmp_path / "new" / "folder").zeros(1 << 20, torch.uint8)
    (path,) = open_files(tmp_path)
    assert path.stat().st_size == 1 << 20 and not any((tmp_path / "new" / "folder").iterdir())
    started = set(threading.enumerate()) - threads
    del array
    for thread in started:
        thread.join(10)
    gc.collect(0)
    assert started and not open_files(tmp_path) and not any(t.is_alive() for t in started)


def test_disk_space_is_never_passed(tmp_path):
    disk = open_disk(tmp_path, 3 * PAGE_BYTES)
    kept = disk.zeros(2 * PAGE_BYTES, torch.uint8)
    with pytest.raises(overbrim.DoesNotFit, match="Raise disk_space"):
        disk.zeros(PAGE_BYTES + 1, torch.uint8)
    assert not arrays.read(kept).any() and len(disk.zeros(PAGE_BYTES, torch.uint8))


def test_a_truncated_file_is_an_error_for_good(tmp_path):
    array = open_disk(tmp_path).zeros(4 * PAGE_BYTES, torch.uint8)
    os.truncate(*open_files(tmp_path), PAGE_BYTES)
    for part in (arrays.ALL, slice(0, 1)):
        with pytest.raises(overbrim.DiskError, match=r"Cannot read .* ends early"):
            arrays.read(array, part)


def test_urgent_tasks_pass_those_that_wait():
    pool, gate, order = (
        ThreadPool("test", 1, open_device(torch.device("cpu"))),
        threading.Event(),
        [],
    )
    pool.submit(lambda *_: gate.wait(10), 1, urgent=True)
    normal = pool.submit(lambda number, _: order.append(f"normal {number}"), 2, urgent=False)
    pool.submit(lambda number, _: order.append(f"urgent {number}"), 2, urgent=True)
    gate.set()
    normal.result()
    assert order == ["urgent 0", "urgent 1", "normal 0", "normal 1"]
