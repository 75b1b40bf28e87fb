"""Ways to run out of disk, and to see files that have no name."""

import os
import resource
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


def open_files(folder, pid="self"):
    found = []
    for path in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found += [path] * os.readlink(path).startswith(f"{folder}/")
    return found


@contextmanager
def file_size_limit(nbytes):
    """Writes past this size fail, in the whole process."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (before[0] if nbytes is None else nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def small_disk(folder, size):
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    try:
        yield
    finally:
        subprocess.run(["umount", "-l", folder], check=True)
