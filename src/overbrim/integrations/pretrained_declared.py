"""What a checkpoint's config says of its quantization. Formats that we cannot read are refused."""

import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch

from overbrim.errors import InvalidInput, Unsupported
from overbrim.integrations.pretrained_codes import int4_codec
from overbrim.kernels.quantized import Codec

Fields = Mapping[str, Any]
READABLE = (
    "Use the unquantized checkpoint, or one in MXFP4, NVFP4, fp8, bitsandbytes' 4 or 8 bits, or "
    "the 4-bit integers of compressed-tensors, GPTQ or AWQ."
)
_FIELDS = ("quantization_config", "compression_config", "quantization")
_MODELOPT_FILE = "hf_quant_config.json"
_SKIP_LISTS = (
    *("modules_to_not_convert", "ignore", "ignored_layers"),
    *("exclude_modules", "llm_int8_skip_modules"),
)
_MODELOPT_KINDS = {
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4"), "nvfp4"),
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO"), "fp8"),
}
_COMPRESSED_FORMATS = (
    *("pack-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized"),
    *("float-quantized", "int-quantized", "naive-quantized"),
)
# The modules that a pattern names, and their codec. None stands for dense storage.
_Scheme = tuple[str, Codec | None]
_ALL, _EXPERTS = "*", "experts"


class _Unreadable(Exception):
    """A method can be read, but not with the setting that the message names."""


@dataclass(frozen=True)
class Quantization:
    """A readable quantization. The tensors' own names and shapes decide how each one is read."""

    method: str
    fields: Fields
    schemes: tuple[_Scheme, ...]  # The first that names a module counts.
    tile: tuple[int, ...]  # the usual rows and columns of 8-bit weights that share a scale

    def expected_codec(self, module: str) -> Codec | None:
        """Return how the config says that a module is stored, for a plan that has no weights."""
        return next((codec for pattern, codec in self.schemes if _names(pattern, module)), None)

    @functools.cached_property
    def required(self) -> set[str]:
        """The endings of the optional tensors that every matrix of 4-bit integers must have."""
        integers = [each for each in _weights(self.fields) if each.get("type") != "float"]
        each = [one for one in integers if one.get("num_bits") == 4] or [self.fields]
        tests = {"zero_point": lambda one: one.get("symmetric") is False, "g_idx": _is_reordered}
        return {ending for ending, test in tests.items() if all(map(test, each))}


def _names(pattern: str, module: str) -> bool:
    """Patterns are regular expressions after ``re:``, or else parts of a path, with wildcards."""
    if pattern.startswith("re:"):
        return re.match(pattern.removeprefix("re:"), module) is not None
    return fnmatchcase(f".{module}.", f"*.{pattern}.*")


def _bitsandbytes(fields: Fields, _: torch.dtype) -> Iterable[_Scheme]:
    four_bit = fields.get("bnb_4bit_quant_type") or "fp4"
    return [(_ALL, Codec(four_bit if fields.get("load_in_4bit") else "int8"))]


def _fp8(fields: Fields, _: torch.dtype) -> Iterable[_Scheme]:
    experts = "mxfp4" if fields.get("expert_dtype") == "fp4" else "fp8"
    return [(_EXPERTS, Codec(experts)), (_ALL, Codec("fp8"))]


def _mxfp4(fields: Fields, _: torch.dtype) -> Iterable[_Scheme]:
    return [(_EXPERTS, Codec("mxfp4"))]


def _modelopt(fields: Fields, _: torch.dtype) -> Iterable[_Scheme]:
    mixed = str(fields.get("quant_algo")).upper() == "MIXED_PRECISION"
    for pattern, layer in (fields["quantized_layers"] if mixed else {_ALL: fields}).items():
        _require(layer, "quant_algo", *_MODELOPT_KINDS)
        yield pattern, Codec(_MODELOPT_KINDS[layer["quant_algo"].upper()])


def _compressed_tensors(fields: Fields, dtype: torch.dtype) -> Iterable[_Scheme]:
    if fields.get("transform_config"):  # The model would have to rotate its activations too.
        raise _Unreadable("a transform_config")
    _require(fields.get("sparsity_config") or {}, "format", "dense", None)
    groups = [each for each in (fields.get("config_groups") or {}).values() if each.get("weights")]
    schemes = []
    for group in groups:
        weights = group["weights"]
        _require(fields, "quantization_status", "compressed", "frozen", None)
        _require(group if group.get("format") else fields, "format", *_COMPRESSED_FORMATS)
        _require(weights, "num_bits", 4, 8)
        is_float, codec = weights.get("type") == "float", None
        if is_float or weights["num_bits"] == 8:
            _require(weights, "symmetric", True, None)
        if weights["num_bits"] == 8:
            codec = Codec("fp8" if is_float else "int8")
        elif is_float:
            codec = Codec("nvfp4" if weights.get("group_size") == 16 else "mxfp4")
        elif not _is_reordered(weights):
            codec = int4_codec(_group_numel(weights), dtype, weights.get("symmetric") is False)
        schemes += [(_ALL if each == "Linear" else each, codec) for each in group["targets"]]
    return sorted(schemes, key=lambda scheme: scheme[0] == _ALL)


def _gptq(fields: Fields, _: torch.dtype) -> Iterable[_Scheme]:
    _require(fields, "bits", 4)
    for name in ("checkpoint_format", "format"):
        _require(fields, name, "gptq", "gptq_v2", None)
    for name in ("is_marlin_format", "adapter", "rotation"):
        _require(fields, name, False, None)
    codec = int4_codec(_group_numel(fields), torch.float16, zeros=True)
    return [(_ALL, None if _is_reordered(fields) else codec)]


def _awq(fields: Fields, _: torch.dtype) -> Iterable[_Scheme]:
    _require(fields, "bits", 4, None)
    for name in ("version", "format", "checkpoint_format"):
        _require(fields, name, "gemm", None)
    _require(fields, "backend", "autoawq", "auto", None)
    return [(_ALL, int4_codec(_group_numel(fields), torch.float16, zeros=True))]


# For each method, a function that checks its settings and returns its schemes.
_METHODS: dict[str, Callable[[Fields, torch.dtype], Iterable[_Scheme]]] = {
    "bitsandbytes": _bitsandbytes,
    "fp8": _fp8,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
}


def _require(fields: Fields, name: str, *allowed: object) -> None:
    if str(fields.get(name)).lower() not in (str(each).lower() for each in allowed):
        raise _Unreadable(f"{name}={fields.get(name)!r}")


def _group_numel(fields: Fields) -> int:
    """A scale for each row has no group size, or -1."""
    return size if (size := fields.get("group_size") or -1) > 0 else 128


def _is_reordered(fields: Fields) -> bool:
    """Return whether columns were grouped in the order of their activations' sizes."""
    by_gptq = fields.get("desc_act") and not fields.get("static_groups")
    ordered = by_gptq or fields.get("actorder") in ("group", "dynamic", True)
    return bool(ordered) and fields.get("group_size") not in (None, -1)


def _weights(fields: Fields) -> list[Fields]:
    """Return the settings for weights in each of compressed-tensors' groups."""
    return [each.get("weights") or {} for each in (fields.get("config_groups") or {}).values()]


def _tile(fields: Fields) -> tuple[int, ...]:
    groups = _weights(fields)
    sizes = fields.get("weight_block_size"), *(each.get("block_structure") for each in groups)
    found = next(filter(None, sizes), (128, 128))
    rows, columns = map(int, found.split("x") if isinstance(found, str) else found)
    if min(rows, columns) < 1:
        raise ValueError(f"blocks of {found}")
    return rows, columns


def _declarations(fields: Fields, path: str = "") -> Iterator[tuple[str, Fields]]:
    for name, value in fields.items():
        if name in _FIELDS and value and isinstance(value, Mapping):
            yield f"{path}{name}", value
        elif isinstance(value, Mapping):
            yield from _declarations(value, f"{path}{name}.")


def method_of(fields: Fields) -> str:
    if not (method := fields.get("quant_method")):
        older = fields.get("load_in_4bit") or fields.get("load_in_8bit")
        by_nvidia = "quant_algo" in fields
        return "bitsandbytes" if older else "modelopt" if by_nvidia else "an unnamed method"
    name = str(getattr(method, "value", method)).lower()
    return "modelopt" if name.startswith("modelopt") else name


def _beside_config(path: str | None) -> dict[str, Fields]:
    """Return the declaration in ModelOpt's own file, which its earlier releases wrote alone."""
    if path is None or not os.path.isfile(path):
        return {}
    try:
        fields = json.loads(Path(path).read_bytes())
        fields = {"quant_method": "modelopt", **fields.get("quantization", fields)}
    except (OSError, ValueError, AttributeError, TypeError) as error:
        raise InvalidInput(f"Cannot read {path}: {error}. Copy the model again.") from error
    # It has no algorithm if only the cache of keys and values is quantized.
    return {_MODELOPT_FILE: fields} if fields.get("quant_algo") else {}


def take_quantization(
    source: str, config: Any, fetch: Callable[[str], str | None] | None = None
) -> Quantization | None:
    """Remove a config's quantization and return it. If it cannot be read, raise and leave it.

    ``fetch`` gives the local path of one of the model's files. By default ``source`` is a folder.
    """
    inside = dict(_declarations(config.to_dict()))
    fetch = fetch or (lambda name: os.path.join(source, name))
    found = inside or _beside_config(fetch(_MODELOPT_FILE))
    dtype = torch.float16 if getattr(config, "dtype", None) == torch.float16 else torch.bfloat16
    checked = [_check(source, path, found[path], dtype) for path in sorted(found, key=len)]
    if len(methods := sorted({each.method for each in checked})) > 1:
        raise Unsupported(
            f"Parts of {source} are quantized with {' and '.join(methods)}. {READABLE}"
        )
    for path in inside:
        *parents, name = path.split(".")
        holder = config
        for parent in parents:
            holder = holder[parent] if isinstance(holder, dict) else getattr(holder, parent)
        (holder if isinstance(holder, dict) else vars(holder)).pop(name, None)
    if getattr(config, "quantization_config", ...) is None:  # Transformers 5.6 fails on a null.
        del config.quantization_config
    return checked[0] if checked else None


def _check(source: str, path: str, fields: Fields, dtype: torch.dtype) -> Quantization:
    method, place = method_of(fields), path if path == _MODELOPT_FILE else f"{path} in its config"
    what = f"{source} is quantized with {method}"
    if method not in _METHODS:
        raise Unsupported(f"{what} (see {place}), which Overbrim cannot read. {READABLE}")
    try:
        skipped = [(each, None) for name in _SKIP_LISTS for each in fields.get(name) or ()]
        schemes = (*skipped, *_METHODS[method](fields, dtype))
        for pattern, _ in schemes:
            if pattern.startswith("re:"):
                re.compile(pattern.removeprefix("re:"))
        return Quantization(method, fields, schemes, _tile(fields))
    except _Unreadable as setting:
        raise Unsupported(
            f"{what} and {setting} (see {place}), which Overbrim cannot read. {READABLE}"
        ) from None
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise InvalidInput(
            f"{what}, but its settings are malformed (see {place}): {error!r}. Correct them, or "
            "copy the model again."
        ) from error


def asks_for_dense(option: Any) -> bool:
    """Return whether a ``quantization_config`` says to dequantize, as Transformers spells that."""
    fields = fields_of(option)
    return fields.get("dequantize") is True or fields.get("run_compressed") is False


def check_same_method(source: str, declared: Quantization | None, option: Any) -> None:
    """Raise if a ``quantization_config`` is for another method than the checkpoint's."""
    fields = fields_of(option)
    if declared and fields.get("quant_method") and method_of(fields) != declared.method:
        raise InvalidInput(
            f"{source} is quantized with {declared.method}, but quantization_config is for "
            f"{method_of(fields)}. Give {{'dequantize': True}}, which suits every method."
        )


def fields_of(option: Any) -> Fields:
    return option if isinstance(option, Mapping) else getattr(option, "__dict__", {})
