"""Make the stock ``from_pretrained`` of Transformers and of diffusers give lazy models.

Only the step that reads the weight files is replaced, so every option keeps its stock meaning.
Each function returns the replacements, and patches nothing itself.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import torch

from overbrim import lazy
from overbrim.errors import Unsupported
from overbrim.integrations import first_call, run_flags, unclaimed
from overbrim.integrations.pretrained_bitsandbytes import (
    BitsAndBytes,
    read_request,
    round_diffusers,
    round_transformers,
)
from overbrim.integrations.pretrained_declared import (
    Quantization,
    asks_for_dense,
    check_same_method,
    take_quantization,
)
from overbrim.integrations.pretrained_files import open_weights
from overbrim.integrations.pretrained_quantized import as_dense, refuse_transposed

_SPREADING_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_OWN_LOADING = ("gguf_file", "distributed_config", "tp_plan", "parallel_config", "use_flashpack")


@dataclass
class _Loading:
    """One lazy call of Transformers' loader."""

    request: BitsAndBytes | None  # how to round a dense checkpoint
    quantization: Quantization | None = None
    keep_codes: bool = True
    weights_read: bool = False


_loading = ContextVar[_Loading | None]("loading", default=None)


Replacement = tuple[Any, str, Any]  # An owner, the name of its attribute, and the new value.


@contextmanager
def replacing(replacements: Iterable[Replacement]) -> Iterator[None]:
    with ExitStack() as undo:
        for replacement in replacements:
            undo.enter_context(patch.object(*replacement))
        yield


def _single_device(device_map: Any) -> torch.device | None:
    """Return where a ``device_map`` puts a model that fits on one device."""
    if isinstance(device_map, dict):
        device_map = next((d for d in device_map.values() if d not in ("cpu", "disk")), "cpu")
    if isinstance(device_map, str) and device_map in _SPREADING_MAPS:
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    return None if device_map is None else torch.device(device_map)


def _finish(result: Any, device_map: Any) -> Any:
    model = result[0] if isinstance(result, tuple) else result
    if any(map(lazy.is_lazy, model.parameters())):
        first_call.on_first_call(model, unclaimed.place)
    if (where := _single_device(device_map)) is not None:
        model.to(where)
    return result


def _loads_its_own_way(options: dict[str, Any]) -> bool:
    asked = options.get("quantization_config")
    is_foreign = asked and not (asks_for_dense(asked) or read_request(asked))
    return bool(is_foreign) or any(map(options.get, _OWN_LOADING))


def yield_to_flag(options: dict[str, Any]) -> None:
    """Remove a ``quantization_config`` whose place ``--quantize`` takes."""
    asked = options.get("quantization_config")
    if asked and not asks_for_dense(asked) and run_flags.flags().get("quantize"):
        del options["quantization_config"]
        run_flags.say("--quantize takes the place of the program's quantization_config.")


def for_transformers() -> list[Replacement]:
    modeling = sys.modules["transformers.modeling_utils"]
    base, find_quantizer = modeling.PreTrainedModel, modeling.get_hf_quantizer
    stock = vars(base)["from_pretrained"].__func__
    load, finalize = base._load_pretrained_model, base._finalize_model_loading
    if getattr(stock, "is_lazy", False):
        return []

    @functools.wraps(stock)
    def from_pretrained(cls: type, *args: Any, **options: Any) -> Any:
        yield_to_flag(options)
        if _loads_its_own_way(options) or options.get("state_dict") is not None:
            return stock(cls, *args, **options)
        # With a map, the stock loader reserves room for the whole model, and adds hooks to it.
        device_map = options.pop("device_map", None)
        token = _loading.set(_Loading(read_request(options.get("quantization_config"), device_map)))
        try:
            return _finish(stock(cls, *args, **options), device_map)
        finally:
            _loading.reset(token)

    def take_quantizer(config: Any, asked: Any, *args: Any, **options: Any) -> Any:
        if (loading := _loading.get()) is not None:
            with suppress(Unsupported):  # Another kind is left to its own library.
                loading.quantization = take_quantization(config.name_or_path, config)
                check_same_method(config.name_or_path, loading.quantization, asked)
                loading.keep_codes, asked = not asks_for_dense(asked), None
        return find_quantizer(config, asked, *args, **options)

    def load_lazily(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any
    ) -> Any:
        # The stock loader comes here again for an adapter, which is small.
        loading, plain = _loading.get(), load_config.hf_quantizer is None
        if loading is None or loading.weights_read or state_dict is not None or not plain:
            return load(model, state_dict, checkpoint_files, load_config, **options)
        weights = {k: v for path in checkpoint_files for k, v in open_weights(str(path)).items()}
        source, loading.weights_read = load_config.pretrained_model_name_or_path, True
        refuse_transposed(source, model, loading.quantization)
        if loading.quantization is not None:  # As in the stock loader, the checkpoint's own wins.
            loading.request = None
        weights = as_dense(source, weights, loading.quantization, keep_codes=loading.keep_codes)
        with lazy.lazy_init():
            return load(model, weights, checkpoint_files, load_config, **options)

    def finalize_lazily(model: Any, *args: Any, **options: Any) -> Any:
        with ExitStack() as stack:
            if any(map(lazy.is_lazy, model.parameters())):
                stack.enter_context(lazy.lazy_init())
            info = finalize(model, *args, **options)
        if (loading := _loading.get()) is not None and loading.request is not None:
            request, loading.request = loading.request, None
            round_transformers(model, request, info.missing_and_mismatched())
        return info

    vars(from_pretrained)["is_lazy"] = True
    return [
        (base, "from_pretrained", classmethod(from_pretrained)),
        (modeling, "get_hf_quantizer", take_quantizer),
        (base, "_load_pretrained_model", staticmethod(load_lazily)),
        (base, "_finalize_model_loading", staticmethod(finalize_lazily)),
    ]


def for_diffusers() -> list[Replacement]:
    modeling = sys.modules["diffusers.models.modeling_utils"]
    stock = vars(modeling.ModelMixin)["from_pretrained"].__func__
    if getattr(stock, "is_lazy", False):
        return []
    read: Callable[..., Any] = modeling.load_state_dict

    def read_lazily(file: Any, **options: Any) -> Any:
        return read(file, **options) if isinstance(file, dict) else open_weights(str(file))

    readers = [
        (module, "load_state_dict", read_lazily)
        for module in (modeling, sys.modules["diffusers.models.model_loading_utils"])
    ]

    @functools.wraps(stock)
    def from_pretrained(cls: Any, name: Any, **options: Any) -> Any:
        yield_to_flag(options)
        if _loads_its_own_way(options) or _is_quantized(cls, name, options):
            return stock(cls, name, **options)
        device_map = options.pop("device_map", None)
        if request := read_request(options.get("quantization_config"), device_map):
            del options["quantization_config"]
            if not (options.get("dtype") or options.get("torch_dtype")):
                options["torch_dtype"] = torch.float16  # diffusers' default with bitsandbytes
        with replacing(readers), lazy.lazy_init():
            result = stock(cls, name, **options)
        if request is not None:
            round_diffusers(result[0] if isinstance(result, tuple) else result, request)
        return _finish(result, device_map)

    vars(from_pretrained)["is_lazy"] = True
    return [(modeling.ModelMixin, "from_pretrained", classmethod(from_pretrained))]


def _is_quantized(cls: Any, name: Any, options: dict[str, Any]) -> bool:
    return bool(cls.load_config(name, **options).get("quantization_config"))
