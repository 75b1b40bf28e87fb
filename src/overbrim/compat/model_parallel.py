"""``shardformer`` and ``pipeline``: every name imports, and any use of one raises."""

from __future__ import annotations

from typing import Any, NoReturn

from overbrim.errors import Unsupported

_PACKAGES = ("shardformer", "pipeline")


def is_model_parallel(module: str) -> bool:
    return module.partition(".")[2].partition(".")[0] in _PACKAGES


def refuse(what: str) -> NoReturn:
    raise Unsupported(
        f"{what} is for tensor or pipeline parallelism, and Overbrim has neither, nor sequence "
        "parallelism. Leave tp_size, pp_size and sp_size at 1. For a model that is too large for "
        "one GPU, use GeminiPlugin(placement_policy='auto')."
    )


class _Refusing(type):
    """Its instances are classes, so programs can subclass them and name them in annotations."""

    def __call__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        refuse(f"{cls.__module__}.{cls.__name__}")

    def __getattr__(cls, name: str) -> NoReturn:
        if name.startswith("_"):  # typing, inspect and dataclasses probe for such names.
            raise AttributeError(name)
        refuse(f"{cls.__module__}.{cls.__name__}.{name}")


def placeholder(module: str, name: str) -> type:
    return _Refusing(name, (), {"__module__": module})
