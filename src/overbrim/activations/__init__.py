"""Random streams, recomputation and offloading of activations."""

from overbrim.activations import rng
from overbrim.activations.recomputation import recompute

__all__ = ["recompute", "rng"]
