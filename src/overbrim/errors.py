"""The errors that Overbrim raises for users. Each message names the cause and the fix."""


class OverbrimError(RuntimeError):
    """Base class of every error that Overbrim raises on purpose."""


class InvalidInput(OverbrimError, ValueError):
    """An argument, a setting or a file is wrong."""


class Unsupported(OverbrimError):
    """The request is legal PyTorch, but Overbrim cannot promise PyTorch's result for it."""


class DoesNotFit(OverbrimError):
    """No plan keeps the model within the memory budgets."""


class DiskError(OverbrimError):
    """The disk that holds model state is full, or failed."""


class RankFailure(OverbrimError):
    """Another rank died, stalled or made a different collective call."""


class CheckpointError(OverbrimError):
    """A checkpoint cannot be written, or is damaged or made for another model."""
