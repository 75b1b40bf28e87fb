"""A Lightning strategy that trains on Overbrim."""

from importlib.util import find_spec

from overbrim.errors import Unsupported

if find_spec("lightning") is None:
    raise Unsupported("OverbrimStrategy needs Lightning: pip install 'overbrim[lightning]'")

from overbrim.integrations.lightning.strategy import OverbrimStrategy

__all__ = ["OverbrimStrategy"]
