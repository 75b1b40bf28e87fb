"""The Transformers ``Trainer``, on Overbrim."""

from importlib.util import find_spec

from overbrim.errors import Unsupported

if find_spec("transformers") is None or find_spec("accelerate") is None:
    raise Unsupported(
        "The Trainer needs Transformers and Accelerate: pip install 'overbrim[transformers]'"
    )

from overbrim.integrations.transformers.trainer import Trainer, TrainerMixin
from overbrim.ops.attention import varlen

varlen.register()

__all__ = ["Trainer", "TrainerMixin"]
