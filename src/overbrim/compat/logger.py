"""``get_dist_logger``: Python's logging, for chosen ranks."""

from __future__ import annotations

import functools
import logging
import os
import sys
from collections.abc import Collection
from pathlib import Path

from overbrim.compat.distributed.groups import UserGroup

_FORMAT = "%(asctime)s %(name)s %(levelname)s %(filename)s:%(lineno)d: %(message)s"


class DistributedLogger:
    """Prints to standard output, from the level INFO on. ``ranks=None`` means every rank.

    get_dist_logger().info("Saved", ranks=[0])
    """

    def __init__(self, name: str) -> None:
        self._logger = logging.getLogger(name)
        self._logger.setLevel(logging.INFO)
        self._logger.propagate = False
        self._add(logging.StreamHandler(sys.stdout))

    def _add(self, handler: logging.Handler) -> None:
        handler.setFormatter(logging.Formatter(_FORMAT))
        self._logger.addHandler(handler)

    def set_level(self, level: str) -> None:
        self._logger.setLevel(level)

    def log_to_file(
        self,
        path: str | os.PathLike[str],
        mode: str = "a",
        level: str = "INFO",
        suffix: str | None = None,
    ) -> None:
        """Also write to ``rank_N.log``, or ``rank_N_suffix.log``, in the folder ``path``."""
        Path(path).mkdir(parents=True, exist_ok=True)
        name = f"rank_{UserGroup(None).rank}{f'_{suffix}' if suffix else ''}.log"
        handler = logging.FileHandler(Path(path, name), mode, encoding="utf-8")
        handler.setLevel(level)
        self._add(handler)

    def _log(self, level: int, message: object, ranks: Collection[int] | None = None) -> None:
        if ranks is None or UserGroup(None).rank in ranks:
            self._logger.log(level, message, stacklevel=2)

    debug = functools.partialmethod(_log, logging.DEBUG)
    info = functools.partialmethod(_log, logging.INFO)
    warning = functools.partialmethod(_log, logging.WARNING)
    error = functools.partialmethod(_log, logging.ERROR)


_logger_named = functools.cache(DistributedLogger)


def get_dist_logger(name: str = "colossalai") -> DistributedLogger:
    """Return the one logger of that name."""
    return _logger_named(name)


def disable_existing_loggers(
    include: Collection[str] | None = None, exclude: Collection[str] = ("colossalai",)
) -> None:
    """Raise to WARNING the loggers in ``include``, or else all that are not in ``exclude``."""
    for name in list(logging.root.manager.loggerDict):
        if name not in exclude if include is None else name in include:
            logging.getLogger(name).setLevel(logging.WARNING)
