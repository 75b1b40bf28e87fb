"""Train a PyTorch model that overflows its GPU, with your own loop."""

from overbrim import hooks
from overbrim.blocks import rng
from overbrim.blocks.recompute.api import recompute
from overbrim.checkpoints import export, load, save
from overbrim.config import Config
from overbrim.engine import prepare, stats
from overbrim.errors import (
    CheckpointError,
    DiskError,
    DoesNotFit,
    InvalidInput,
    OverbrimError,
    RankFailure,
    Unsupported,
)
from overbrim.forecast import plan
from overbrim.integrations.pretrained import from_pretrained
from overbrim.lazy import distribute, lazy_init, materialize
from overbrim.reporting.collector import report

__version__ = "0.3.0"

__all__ = [
    "CheckpointError",
    "Config",
    "DiskError",
    "DoesNotFit",
    "InvalidInput",
    "OverbrimError",
    "RankFailure",
    "Unsupported",
    "distribute",
    "export",
    "from_pretrained",
    "hooks",
    "lazy_init",
    "load",
    "materialize",
    "plan",
    "prepare",
    "recompute",
    "report",
    "rng",
    "save",
    "stats",
]
