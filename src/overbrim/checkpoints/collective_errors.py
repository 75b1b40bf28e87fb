"""Make one rank's failure every rank's."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from overbrim import errors
from overbrim.distributed.group import CollectiveError
from overbrim.engine import Engine
from overbrim.errors import CheckpointError, InvalidInput, OverbrimError
from overbrim.memory.diskfile import NO_ROOM


class RankResult(NamedTuple):
    """One rank's value; or, with ``error_kind``, the text and class name of its error."""

    value: Any = None
    error_kind: str | None = None


Exchange = Callable[[RankResult], list[RankResult]]


class DeferredError:
    """Keeps this rank's first error until the next exchange, where every rank raises it.

    Raising at once would leave the others waiting in a collective. ``goal`` completes the message
    "Cannot ...", and ``exchange`` all-gathers one object from each rank. One thread uses it at a
    time: the caller's, then a background save's.
    """

    def __init__(self, goal: str, exchange: Exchange) -> None:
        self.goal, self.exchange = goal, exchange
        self.error: OverbrimError | None = None

    @contextmanager
    def catch(self) -> Iterator[None]:
        try:
            yield
        except CollectiveError:
            raise
        except Exception as error:
            self.error = self.error or self.explain(error)

    @contextmanager
    def together(self) -> Iterator[None]:
        """Run the block, then raise any rank's error on all ranks. The engine is at rest."""
        with self.catch():
            yield
        self.gather_or_raise()

    def explain(self, error: BaseException) -> OverbrimError:
        if isinstance(error, OverbrimError):
            return error
        reason = str(error) if isinstance(error, OSError) else repr(error)
        if isinstance(error, OSError) and error.errno in NO_ROOM:
            reason += ". Free some space, or choose another path"
        explained = CheckpointError(f"Cannot {self.goal}: {reason}.")
        explained.__cause__ = error
        return explained

    def gather_or_raise(self, value: Any = None) -> list[Any]:
        """Return every rank's value, or raise on all ranks if one has failed."""
        error = self.error
        results = self.exchange(
            RankResult(value) if error is None else RankResult(str(error), type(error).__name__)
        )
        if error is not None:
            raise error
        for rank, result in enumerate(results):
            if result.error_kind is not None:
                kind = getattr(errors, result.error_kind, CheckpointError)
                raise kind(f"{result.value} (reported by rank {rank})")
        return [result.value for result in results]

    def require_same(self, **arguments: Any) -> None:
        """Like ``gather_or_raise``, and refuse arguments that differ between the ranks."""
        first, *others = self.gather_or_raise(arguments)
        for rank, other in enumerate(others, 1):
            for name in (name for name in first if other[name] != first[name]):
                raise InvalidInput(
                    f"Cannot {self.goal}: {name} is {first[name]} on rank 0, but {other[name]} on "
                    f"rank {rank}. Make the same call on every rank."
                )


def alone(result: RankResult) -> list[RankResult]:
    """The exchange of a process that has no other ranks."""
    return [result]


@contextmanager
def failing_together(
    engine: Engine | None, call: str, goal: str, otherwise: Exchange = alone
) -> Iterator[None]:
    """Run the block outside a barrier, then raise any rank's error on all ranks. Collective.

    The ranks meet in the engine's barrier, named ``call``, or with no engine in ``otherwise``.
    """
    deferred = DeferredError(goal, otherwise if engine is None else engine.exchange_objects)
    with deferred.catch():
        yield
    with nullcontext() if engine is None else engine.at_rest(call, []):
        deferred.gather_or_raise()
