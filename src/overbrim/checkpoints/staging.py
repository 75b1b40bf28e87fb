"""A hidden folder in which files are made complete before anyone can see them.

It can replace several files of its target at one instant, so that a kill leaves the old set or the
new. Each name first becomes a symbolic link through ``current``, which points at hard links of the
old files. One rename points ``current`` at the new files. Settling then moves the files into place.
After a kill, readers follow the links, and the next save or export there settles them.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from overbrim.errors import InvalidInput

_NAME = re.compile(r"\.overbrim-partial-[0-9a-f]{16}")
_LOCK, _NEW, _OLD, _CURRENT = "lock", "new", "old", "current"


class Staging:
    """Lies inside the target if that exists, else beside it.

    Rank 0 owns it, and one thread uses it at a time. Until ``close`` it holds a file lock, which
    tells other jobs that the folder is not stale.
    """

    def __init__(self, target: Path) -> None:
        if os.path.lexists(target) and not target.is_dir():
            raise InvalidInput(f"{target} is not a folder. Remove it, or choose another path.")
        home = target if target.is_dir() else target.parent
        missing = [each for each in (home, *home.parents) if not each.exists()]
        home.mkdir(parents=True, exist_ok=True)
        for made in missing:
            sync(made.parent)
        self.target, self.token = target, secrets.token_hex(8)
        self.root = home / f".overbrim-partial-{self.token}"
        self.new = self.root / _NEW
        self._lock: int | None = None
        for folder in {home, target.parent}:
            with suppress(OSError), exclusive(folder):
                _remove_stale(folder)
        try:
            with exclusive(home):  # Or it could pass for stale before it has its lock.
                self.new.mkdir(parents=True)
                self._lock = os.open(self.root / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
                with suppress(OSError):
                    fcntl.flock(self._lock, fcntl.LOCK_EX)
        except BaseException:
            self.close()
            raise

    def become_target(self) -> bool:
        """Publish everything in one rename, if the target is yet to be made."""
        sync(self.new)
        if self.target.exists():
            return False
        self.new.rename(self.target)
        sync(self.target.parent)
        return True

    def switch(self, names: Collection[Path]) -> bool:
        """Replace or remove these files of the target at one instant.

        Return False, with nothing changed, on a file system that has no links.
        """
        root, target = self.root, self.target
        if root.parent != target:  # Another job has made the folder meanwhile.
            return False
        try:
            try:
                self._link_to_old(names)
            except OSError:
                return False
            for folder in {root, *(target / name.parent for name in names)}:
                sync(folder)
            self._point(root / _CURRENT, _NEW)
            sync(root)
        finally:
            _settle(root)
        return True

    def _link_to_old(self, names: Collection[Path]) -> None:
        """Route the target's files through ``current``. Readers see no change."""
        for name in names:
            (self.root / _OLD / name).parent.mkdir(parents=True, exist_ok=True)
            if (self.target / name).exists():
                os.link((self.target / name).resolve(), self.root / _OLD / name)
        self._point(self.root / _CURRENT, _OLD)
        for name in names:
            (self.target / name).parent.mkdir(exist_ok=True)
            self._point(self.target / name, _route(self.root, name))

    def _point(self, link: Path, destination: str) -> None:
        """Make ``link`` a symbolic link to ``destination``, in one rename."""
        (self.root / "link").symlink_to(destination)
        (self.root / "link").replace(link)

    def close(self) -> None:
        if self._lock is not None:
            with suppress(OSError):  # A forked data loader shares the descriptor.
                fcntl.flock(self._lock, fcntl.LOCK_UN)
            os.close(self._lock)
            self._lock = None
        _remove(self.root)


def _settle(root: Path) -> None:
    """Put in place of each link the file that it leads to. One that leads nowhere is removed."""
    if not (root / _CURRENT).is_symlink():
        return
    sides = (root / _OLD, root / _NEW)
    for name in {path.relative_to(side) for side in sides for path in side.rglob("*")}:
        link = root.parent / name
        if link.is_symlink() and os.readlink(link) == _route(root, name):
            if link.exists():
                (root / _CURRENT / name).replace(link)
            else:
                link.unlink()


def _route(root: Path, name: Path) -> str:
    """Return the relative path from the target's file ``name`` to its copy in ``current``."""
    return os.path.relpath(Path(root.name, _CURRENT, name), name.parent)


def _remove_stale(folder: Path) -> None:
    """Remove what killed processes left. A live one, of any job, still holds its lock."""
    for found in folder.iterdir():
        if not _NAME.fullmatch(found.name):
            continue
        try:
            with open(found / _LOCK, "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            if (found / _LOCK).exists():
                continue
        _remove(found)


def _remove(root: Path) -> None:
    """It stays for as long as files beside it are links into it."""
    with suppress(OSError):
        _settle(root)
        shutil.rmtree(root, ignore_errors=True)


@contextmanager
def exclusive(folder: Path) -> Iterator[None]:
    """Keep other jobs out of a folder for a moment, where the file system has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def sync(path: Path) -> None:
    """Make a file's bytes, or a folder's names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder, and need not.
        if not path.is_dir() or error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)
