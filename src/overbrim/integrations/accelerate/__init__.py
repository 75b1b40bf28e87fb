"""Accelerate's ``Accelerator``, on Overbrim."""

from importlib.util import find_spec

from overbrim.errors import Unsupported

if find_spec("accelerate") is None:
    raise Unsupported("The Accelerator needs Accelerate: pip install 'overbrim[transformers]'")

from overbrim.integrations.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
