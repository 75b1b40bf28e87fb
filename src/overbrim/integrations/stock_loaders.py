"""Make the stock ``from_pretrained`` of Transformers and of diffusers give lazy models.

Only the step that reads the weight files is replaced, so every option keeps its stock meaning.
Each function returns the replacements, and patches nothing itself.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from overbrim import lazy
from overbrim.errors import Unsupported
from overbrim.integrations import first_call, unclaimed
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
from overbrim.integrations.pretrained_quantized import as_dense, has_codes, refuse_transposed
from overbrim.platform import run_flags

_SPREADING_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")
_PLACING = ("max_memory", "offload_folder")
_OWN_LOADING = (
    *("state_dict", "gguf_file", "use_flashpack"),
    *("distributed_config", "device_mesh", "tp_plan", "tp_size", "parallel_config"),
)


@dataclass
class _Loading:
    """One lazy call of Transformers' loader."""

    asked: Any  # its ``quantization_config``
    device_map: Any
    declared: Quantization | None = None
    request: BitsAndBytes | None = None  # the rounding that is still to be done
    weights_read: bool = False


_loading = ContextVar[_Loading | None]("loading", default=None)


Replacement = tuple[Any, str, Any]  # An owner, the name of its attribute, and the new value.


@contextmanager
def replacing(replacements: Iterable[Replacement]) -> Iterator[None]:
    with ExitStack() as undo:
        for replacement in replacements:
            undo.enter_context(patch.object(*replacement))
        yield


def take_device_map(options: dict[str, Any]) -> Any:
    """With a map, the stock loader would reserve room for the whole model, and add hooks to it."""
    device_map = options.pop("device_map", None)
    if device_map is not None and (given := list(filter(options.get, _PLACING))):
        run_flags.say(
            f"the plan places the weights, in place of from_pretrained's {' and '.join(given)}. "
            "Its settings are device_memory, host_memory and disk_dir."
        )
    return device_map


def single_device(device_map: Any) -> torch.device | None:
    """Return where a ``device_map`` puts a model that fits on one device."""
    if isinstance(device_map, dict):
        device_map = next((d for d in device_map.values() if d not in ("cpu", "disk")), "cpu")
    if isinstance(device_map, str) and device_map in _SPREADING_MAPS:
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    return None if device_map is None else torch.device(device_map)


def model_of(result: Any) -> Any:
    """With ``output_loading_info``, a loader returns a pair."""
    return result[0] if isinstance(result, tuple) else result


def _finish(result: Any, device_map: Any) -> Any:
    model = model_of(result)
    if any(map(lazy.is_lazy, model.parameters())):
        first_call.on_first_call(model, unclaimed.place)
    if (where := single_device(device_map)) is not None:
        model.to(where)
    return result


def own_loading(options: dict[str, Any]) -> list[str]:
    """Return the names of the options with which a model cannot be lazy."""
    names = [name for name in _OWN_LOADING if options.get(name) not in (None, False)]
    asked = options.get("quantization_config")
    if asked and not (asks_for_dense(asked) or read_request(asked)):
        names.append("quantization_config")
    return names


def yield_to_flag(options: dict[str, Any]) -> None:
    """Remove a ``quantization_config`` whose place ``--quantize`` takes."""
    asked = options.get("quantization_config")
    if asked and not asks_for_dense(asked) and run_flags.flags().get("quantize"):
        del options["quantization_config"]
        run_flags.say("--quantize takes the place of the program's quantization_config.")


def choose_format(
    declared: Quantization | None,
    asked: Any,
    device_map: Any,
    weights: Mapping[str, Tensor],
    config_file: str | None,
) -> tuple[Quantization | None, BitsAndBytes | None]:
    """Return how the files are quantized, or else how they are to be rounded.

    ``declared`` is from the model's config, and ``asked`` is the ``quantization_config``. As in
    the stock loader, the checkpoint's own format wins.
    """
    if declared is None:
        return None, read_request(asked, device_map)
    saved = Path(config_file or "")
    in_file = saved.is_file() and b'"quantization_config"' in saved.read_bytes()
    if declared.method != "bitsandbytes" or in_file or has_codes(weights):
        return declared, None
    options = {"quantization_config": asked or declared.fields}  # The program set the config's.
    yield_to_flag(options)
    return None, read_request(options.get("quantization_config"), device_map)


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
        if own_loading(options):
            return stock(cls, *args, **options)
        device_map = take_device_map(options)
        token = _loading.set(_Loading(options.get("quantization_config"), device_map))
        try:
            return _finish(stock(cls, *args, **options), device_map)
        finally:
            _loading.reset(token)

    def take_quantizer(config: Any, asked: Any, *args: Any, **options: Any) -> Any:
        if (loading := _loading.get()) is not None:
            with suppress(Unsupported):  # Another kind is left to its own library.
                loading.declared = take_quantization(config.name_or_path, config)
                check_same_method(config.name_or_path, loading.declared, asked)
                asked = None
        return find_quantizer(config, asked, *args, **options)

    def load_lazily(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, **options: Any
    ) -> Any:
        # The stock loader comes here again for an adapter, which is small.
        loading, plain = _loading.get(), load_config.hf_quantizer is None
        if loading is None or loading.weights_read or state_dict is not None or not plain:
            return load(model, state_dict, checkpoint_files, load_config, **options)
        files = (open_weights(str(path), load_config.weights_only) for path in checkpoint_files)
        weights = {key: tensor for file in files for key, tensor in file.items()}
        source, loading.weights_read = load_config.pretrained_model_name_or_path, True
        config_file = str(Path(checkpoint_files[0]).with_name("config.json"))
        declared, loading.request = choose_format(
            loading.declared, loading.asked, loading.device_map, weights, config_file
        )
        refuse_transposed(source, model, declared)
        weights = as_dense(source, weights, declared, keep_codes=not asks_for_dense(loading.asked))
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
        if own_loading(options) or _is_quantized(cls, name, options):
            return stock(cls, name, **options)
        device_map = take_device_map(options)
        options.pop("offload_state_dict", None)  # The weights are in their files already.
        if request := read_request(options.get("quantization_config"), device_map):
            del options["quantization_config"]
            if not (options.get("dtype") or options.get("torch_dtype")):
                options["torch_dtype"] = torch.float16  # diffusers' default with bitsandbytes
        with replacing(readers), lazy.lazy_init():
            result = stock(cls, name, **options)
        if request is not None:
            round_diffusers(model_of(result), request)
        return _finish(result, device_map)

    vars(from_pretrained)["is_lazy"] = True
    return [(modeling.ModelMixin, "from_pretrained", classmethod(from_pretrained))]


def _is_quantized(cls: Any, name: Any, options: dict[str, Any]) -> bool:
    return bool(cls.load_config(name, **options).get("quantization_config"))
