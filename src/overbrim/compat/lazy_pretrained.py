"""Inside ``LazyInitContext``, Transformers' ``from_pretrained`` leaves the weights in their files.

The stock loader reads on threads of its own, so it would put the whole model on the default device.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from overbrim.errors import InvalidInput, Unsupported
from overbrim.integrations.pretrained import from_pretrained

# What an Auto class passes on once it has done its part, and an option that does nothing now.
_SPENT = ("name_or_path", "adapter_kwargs", "code_revision", "low_cpu_mem_usage")


def _options(args: tuple[Any, ...], given: dict[str, Any]) -> dict[str, Any]:
    if args:
        raise Unsupported("Give the model's own arguments by name.")
    if (given.get("adapter_kwargs") or {}).get("_adapter_model_path"):
        raise Unsupported("It comes with an adapter. Load the base, and call booster.enable_lora.")
    options = {k: v for k, v in given.items() if not k.startswith("_") and k not in _SPENT}
    if (dtype := options.pop("torch_dtype", None)) is not None:
        options.setdefault("dtype", dtype)
    if options.get("config", ...) is None:
        del options["config"]
    return options


@contextmanager
def lazy_from_pretrained() -> Iterator[None]:
    if "transformers" not in sys.modules:
        yield
        return
    from transformers import PreTrainedModel

    stock = vars(PreTrainedModel)["from_pretrained"]

    def load(cls: type, pretrained_model_name_or_path: Any, *args: Any, **given: Any) -> Any:
        source = pretrained_model_name_or_path
        if source is not None:  # Ours calls the stock loader with none.
            try:
                return from_pretrained(source, model_class=cls, **_options(args, given))
            except (InvalidInput, Unsupported) as error:
                warnings.warn(f"{source} is loaded whole, and not lazily. {error}", stacklevel=2)
        return stock.__func__(cls, source, *args, **given)

    with patch.object(PreTrainedModel, "from_pretrained", classmethod(load)):
        yield
