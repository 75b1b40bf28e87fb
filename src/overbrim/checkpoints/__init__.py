"""Save, load and export a prepared model, a block at a time."""

from overbrim.checkpoints.exporting import export
from overbrim.checkpoints.loading import load
from overbrim.checkpoints.saving import save

__all__ = ["export", "load", "save"]
