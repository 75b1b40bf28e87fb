"""Make one rank's failure every rank's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from overbrim import errors
from overbrim.distributed.group import CollectiveError
from overbrim.errors import CheckpointError, InvalidInput, OverbrimError
from overbrim.memory.diskfile import NO_ROOM


class Note(NamedTuple):
    """What one rank tells the others: a value, or an error's class and text."""

    value: Any = None
    error_kind: str | None = None


Exchange = Callable[[Note], list[Note]]


class Attempt:
    """Holds back an error until the ranks next talk, so that none of them is left waiting."""

    def __init__(self, goal: str) -> None:
        self.goal = goal
        self.error: OverbrimError | None = None

    @contextmanager
    def catch(self) -> Iterator[None]:
        try:
            yield
        except CollectiveError:
            raise
        except Exception as error:
            self.error = self.error or self.explain(error)

    def explain(self, error: BaseException) -> OverbrimError:
        if isinstance(error, OverbrimError):
            return error
        reason = str(error) if isinstance(error, OSError) else repr(error)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            reason += ". Free some space, or choose another path"
        explained = CheckpointError(f"Cannot {self.goal}: {reason}.")
        explained.__cause__ = error
        return explained

    def share(self, exchange: Exchange, value: Any = None) -> list[Any]:
        """Return every rank's value, or raise on all ranks if one has failed."""
        error = self.error
        notes = exchange(Note(value) if error is None else Note(str(error), type(error).__name__))
        if error is not None:
            raise error
        for rank, note in enumerate(notes):
            if note.error_kind is not None:
                kind = getattr(errors, note.error_kind, CheckpointError)
                raise kind(f"{note.value} (reported by rank {rank})")
        return [note.value for note in notes]

    def agree(self, exchange: Exchange, **arguments: Any) -> None:
        """Like ``share``, and refuse arguments that differ between the ranks."""
        first, *others = self.share(exchange, arguments)
        for rank, other in enumerate(others, 1):
            for name in (name for name in first if other[name] != first[name]):
                raise InvalidInput(
                    f"Cannot {self.goal}: {name} is {first[name]} on rank 0, but {other[name]} on "
                    f"rank {rank}. Make the same call on every rank."
                )
