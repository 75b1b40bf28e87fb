"""The Transformers ``Trainer``, on Overbrim."""

from importlib.util import find_spec

from overbrim.errors import Unsupported

if find_spec("transformers") is None or find_spec("accelerate") is None:
    raise Unsupported(
        "The Trainer needs Transformers and Accelerate: pip install 'overbrim[transformers]'"
    )

from overbrim.fusion import varlen
from overbrim.integrations.transformers.trainer import Trainer, TrainerMixin

varlen.register()

__all__ = ["Trainer", "TrainerMixin"]
