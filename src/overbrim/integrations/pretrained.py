"""``from_pretrained``: a Hugging Face model whose weights stay in their files until needed.

The stock loader does the work, on a state dict of lazy tensors. So its renaming, fusing, casting
and tying are recorded like any constructor's operators, and no rule of its is repeated here.
"""

import contextlib
import copy
import functools
import importlib.util
import inspect
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from overbrim.checkpoints.shards import inside_folder
from overbrim.errors import InvalidInput, OverbrimError, Unsupported
from overbrim.integrations import first_call, stock_loaders
from overbrim.integrations.pretrained_declared import (
    asks_for_dense,
    check_same_method,
    take_quantization,
)
from overbrim.integrations.pretrained_files import (
    fetch_file,
    file_names,
    lazy_state_dict,
    open_weights,
)
from overbrim.integrations.pretrained_quantized import as_dense, refuse_transposed
from overbrim.lazy import is_uninitialized, lazy_init
from overbrim.ops.attention import varlen

_HUB_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only"),
    *("proxies", "revision", "subfolder", "token"),
)
_LOADER_OPTIONS = ("attn_implementation", "experts_implementation", "key_mapping")
_CUSTOM_GENERATE = "custom_generate/generate.py"
_REFUSED = {
    "device_map": "prepare decides where the weights live",
    "quantization_config": "give prepare a Config(quantize='nf4') instead, or dequantize=True here",
    "torch_dtype": "the option is called dtype",
}


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    model_class: type | None = None,
    dtype: torch.dtype | str | None = "auto",
    trust_remote_code: bool = False,
    **options: Any,
) -> Any:
    """Build a Transformers or diffusers model whose weights stay in their files until needed.

    As with the stock loader, a PEFT adapter in the folder is applied.

    Args:
        name_or_folder: A name on the Hugging Face Hub, or a folder with a config and weights.
        model_class: A model class or an ``AutoModel...`` class. By default, the one that the
            config's ``architectures`` names.
        dtype: A floating-point dtype or its name; ``"auto"`` keeps the checkpoint's.
        trust_remote_code: Whether to run code that comes with the model.
        **options: As for the stock loader: the Hub's options, overrides of the config,
            ``attn_implementation``, ``ignore_mismatched_sizes`` and so on. A quantized checkpoint
            keeps its codes, and must stay frozen. ``quantization_config={"dequantize": True}``, or
            a stock config that says so, gives a dense copy that can be trained in full.

    Returns:
        A lazy model, for ``prepare``, ``materialize`` or ``distribute``.

    Raises:
        InvalidInput: The config or the weights are missing or damaged, or do not fit the class;
            or an option is unknown.
        Unsupported: Transformers is not installed; the checkpoint is quantized in a format that
            Overbrim cannot read; or ``device_map``, ``torch_dtype`` or any other
            ``quantization_config`` is given.

    Example::

        model = overbrim.from_pretrained("HuggingFaceTB/SmolLM2-135M")
        model, optimizer = overbrim.prepare(model, torch.optim.AdamW(model.parameters()))
    """
    if importlib.util.find_spec("transformers") is None:
        raise Unsupported(
            "from_pretrained needs Transformers: pip install 'overbrim[transformers]'"
        )
    if not isinstance(name_or_folder, str | os.PathLike):
        raise InvalidInput(f"Expected a model's name or folder, but got {name_or_folder!r}.")
    source = os.fspath(name_or_folder)
    dense = options.get("quantization_config")
    dense = options.pop("quantization_config") if asks_for_dense(dense) else None
    for name, reason in _REFUSED.items():
        if options.pop(name, None):
            raise Unsupported(f"from_pretrained does not take {name}: {reason}.")
    _check_dtype(dtype)
    hub = _take(options, _HUB_OPTIONS)
    if _is_for_diffusers(source, model_class, hub):
        if importlib.util.find_spec("diffusers") is None:
            raise Unsupported(f"{source} needs diffusers: pip install 'overbrim[diffusers]'")
        if dense is not None:
            raise Unsupported("from_pretrained does not dequantize a model of diffusers.")
        remote = {"trust_remote_code": True} if trust_remote_code else {}
        return _from_diffusers(source, model_class, dtype, options | hub | remote)
    loader = _take(options, _LOADER_OPTIONS)
    varlen.register()
    names = file_names(options.pop("variant", None), options.pop("use_safetensors", None))
    allow_mismatch = options.pop("ignore_mismatched_sizes", False)
    generation_config = options.pop("generation_config", None)

    adapter, adapter_config = source, _adapter_config(source, hub)
    source = source if adapter_config is None else _base_of(source, adapter_config)
    config, arguments = _config(source, model_class, hub, options, bool(trust_remote_code))
    fetch = functools.partial(fetch_file, source, hub=hub)
    quantization = take_quantization(source, config, fetch)
    check_same_method(source, quantization, dense)
    cls = _remote_class(source, config, model_class, hub) if trust_remote_code else None
    cls = cls or _model_class(source, config, model_class)
    if cls.config_class is not None and cls.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()  # The language model alone, out of a multimodal one.
    for name in sorted(arguments.keys() - inspect.signature(cls).parameters.keys()):
        raise InvalidInput(
            f"{name} is not an option of from_pretrained, a field of {type(config).__name__} or "
            f"an argument of {cls.__name__}. Check its spelling."
        )
    if named := getattr(config, "transformers_weights", None):
        names = [inside_folder(named, f"The config of {source}")]
    weights = lazy_state_dict(source, names, fetch)
    for name in getattr(type(config), "extra_files", ()):
        if (path := fetch(name)) is not None:
            weights |= open_weights(path)
    weights = as_dense(source, weights, quantization, keep_codes=dense is None)

    # Given another default device, the stock loader would reserve room for the whole model on it.
    device = torch.get_default_device()
    with torch.device("cpu"), lazy_init():
        try:
            model, loading_info = cls.from_pretrained(
                None,
                config=config,
                state_dict=weights,
                dtype=dtype,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
                **loader,
                **arguments,
            )
        except OverbrimError:
            raise
        except KeyError as error:
            raise _unknown_name(source, "Transformers", error) from error
        except (RuntimeError, ValueError) as error:
            raise InvalidInput(f"Cannot load {source} as a {cls.__name__}: {error}") from error
        refuse_transposed(source, model, quantization)
        _check_loading_info(source, model, loading_info, allow_mismatch)
        model.to(device)
    model.name_or_path = model.config.name_or_path = source
    if model.can_generate():
        given = copy.deepcopy(generation_config)
        model.generation_config = given or _generation_config(source, hub, options)
        if trust_remote_code and not given and fetch_file(source, _CUSTOM_GENERATE, hub):
            generate = model.load_custom_generate(source, trust_remote_code=True, **hub)
            model.generate = functools.partial(generate, model=model)
    if adapter_config is not None:
        try:
            with lazy_init():
                model.load_adapter(adapter, adapter_kwargs=hub, dtype=model.dtype)
        except KeyError as error:
            raise _unknown_name(adapter, "peft", error) from error
        except (OSError, RuntimeError, ValueError, TypeError) as error:
            raise InvalidInput(f"Cannot apply the adapter in {adapter}: {error}") from error
    return model


def _unknown_name(source: str, library: str, error: KeyError) -> InvalidInput:
    """Both libraries look a config's names up in tables, and report a miss with the name alone."""
    return InvalidInput(
        f"{library} does not know {error}, which it needs to load {source}. If the config has that "
        f"name, check its spelling, or upgrade {library}."
    )


def _take(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _check_dtype(dtype: object) -> None:
    named = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if dtype not in ("auto", None) and not (
        isinstance(named, torch.dtype) and named.is_floating_point
    ):
        raise InvalidInput(f"dtype is {dtype!r}. Give 'auto' or a floating-point torch dtype.")


def _adapter_config(source: str, hub: dict[str, Any]) -> str | None:
    """With PEFT installed, the stock loader applies an adapter that it finds."""
    from transformers.utils import is_peft_available

    with contextlib.suppress(InvalidInput):  # Reading the config explains a bad name better.
        return fetch_file(source, "adapter_config.json", hub) if is_peft_available() else None
    return None


def _base_of(source: str, adapter_config: str) -> str:
    """Return where the weights are: beside the adapter, or else where its config says."""
    if os.path.exists(os.path.join(source, "config.json")):
        return source
    try:
        return os.fspath(json.loads(Path(adapter_config).read_bytes())["base_model_name_or_path"])
    except ValueError as error:
        raise InvalidInput(
            f"{adapter_config} is not JSON ({error}). Correct it, or copy the adapter again."
        ) from None
    except (KeyError, TypeError) as error:
        raise InvalidInput(
            f"{adapter_config} names no base model ({error!r}). Load that model, then call "
            "peft.PeftModel.from_pretrained on it."
        ) from None


def _from_diffusers(source: str, model_class: Any, dtype: Any, options: dict[str, Any]) -> Any:
    from diffusers import AutoModel

    if dtype not in ("auto", None):
        options["torch_dtype"] = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    importlib.import_module("diffusers.models.modeling_utils")
    try:
        with stock_loaders.replacing(stock_loaders.for_diffusers()):
            model = (model_class or AutoModel).from_pretrained(source, **options)
    except OverbrimError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise InvalidInput(f"Cannot load {source} as a model of diffusers: {error}") from error
    first_call.cancel(model)
    return model


def _is_for_diffusers(source: str, model_class: Any, hub: dict[str, Any]) -> bool:
    if model_class is not None:
        kinds = getattr(model_class, "__mro__", ())
        return any(kind.__module__.startswith("diffusers.") for kind in kinds)
    with contextlib.suppress(InvalidInput):  # Reading the config explains a bad name better.
        path = fetch_file(source, "config.json", hub)
        return path is not None and b'"_diffusers_version"' in Path(path).read_bytes()
    return False


def _config(
    source: str, model_class: Any, hub: dict[str, Any], options: dict[str, Any], trusted: bool
) -> tuple[Any, dict[str, Any]]:
    """The config with the user's overrides, and the options that are none of its fields."""
    from transformers import AutoConfig, PreTrainedConfig

    config = options.pop("config", source)
    if isinstance(config, PreTrainedConfig):
        config, arguments = copy.deepcopy(config), dict(options)
    else:
        if os.path.isdir(config) and fetch_file(config, "config.json", hub) is None:
            raise InvalidInput(
                f"{config} has no config.json. Give a folder that save_pretrained or "
                "overbrim.export wrote; for a folder of overbrim.save, use overbrim.load."
            )
        reader = getattr(model_class, "config_class", None) or AutoConfig
        safely = {"trust_remote_code": trusted} if reader is AutoConfig else {}
        try:
            config, arguments = reader.from_pretrained(
                config, return_unused_kwargs=True, **safely, **hub, **options
            )
        except Exception as error:  # The Hub's, JSON's and the config's own checks share no base.
            raise InvalidInput(
                f"Cannot read the config of {source}. Check the name or folder; for a model with "
                f"code of its own that you trust, pass trust_remote_code=True. Cause: {error}"
            ) from error
    return config, {name: value for name, value in arguments.items() if name in options}


def _remote_class(source: str, config: Any, model_class: Any, hub: dict[str, Any]) -> Any:
    """The class in the model's own code that ``model_class`` or ``architectures`` asks for."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    named = {model_class.__name__} if isinstance(model_class, type) else set()
    architectures = (config.architectures or ()) if model_class is None else ()
    for auto, reference in (getattr(config, "auto_map", None) or {}).items():
        if auto in named or str(reference).rpartition(".")[2] in architectures:
            try:
                found: Any = get_class_from_dynamic_module(reference, source, **hub)
            except Exception as error:  # Importing someone's code may raise anything.
                raise InvalidInput(
                    f"Cannot import {reference} of {source}. Check that its code suits this "
                    f"version of Transformers. Cause: {error}"
                ) from error
            found.register_for_auto_class(auto)  # So that saving copies the code too.
            return found
    return None


def _model_class(source: str, config: Any, model_class: Any) -> Any:
    import transformers

    if model_class is None:
        names = config.architectures or []
        model_class = getattr(transformers, names[0], None) if names else None
        if not _is_model_class(model_class):
            raise InvalidInput(
                f"The config of {source} names no class of Transformers (architectures is "
                f"{config.architectures}). Pass model_class, such as AutoModelForCausalLM."
            )
    if _is_model_class(model_class):
        return model_class
    if not isinstance(model_class, type) or not hasattr(model_class, "from_config"):
        raise InvalidInput(
            f"model_class is {model_class!r}. Give a PreTrainedModel or an AutoModel class."
        )
    try:
        with torch.device("meta"):  # The one public way to learn what an Auto class would choose.
            return type(model_class.from_config(copy.deepcopy(config), trust_remote_code=False))
    except KeyError as error:
        raise _unknown_name(source, "Transformers", error) from error
    except ValueError as error:
        raise InvalidInput(
            f"{model_class.__name__} has no model for the {type(config).__name__} of {source}. "
            "Pass another model_class."
        ) from error


def _is_model_class(value: object) -> bool:
    from transformers import PreTrainedModel

    return isinstance(value, type) and issubclass(value, PreTrainedModel)


def _check_loading_info(
    source: str, model: nn.Module, loading_info: dict[str, Any], allow_mismatch: bool
) -> None:
    mismatched = sorted(loading_info["mismatched_keys"])
    if mismatched and not allow_mismatch:
        name, found, wanted = mismatched[0]
        raise InvalidInput(
            f"{name} has shape {tuple(found)} in {source}, but {tuple(wanted)} in the model "
            f"({len(mismatched)} tensors differ). Correct the config, or pass "
            "ignore_mismatched_sizes=True to initialize them anew."
        )
    if {name for name, _ in model.named_parameters()} <= set(loading_info["missing_keys"]):
        raise InvalidInput(
            f"No weight in {source} belongs to a {type(model).__name__}. Check that the weights "
            "and the config are of one model, and that model_class fits them."
        )
    tensors = model.state_dict()
    for name in sorted(loading_info["missing_keys"]) + [name for name, *_ in mismatched]:
        if is_uninitialized(tensors.get(name)):
            raise InvalidInput(
                f"{source} has no fitting {name}, and {type(model).__name__}._init_weights does "
                "not set it, so it would hold garbage. Use a checkpoint that has it."
            )


def _generation_config(source: str, hub: dict[str, Any], overrides: dict[str, Any]) -> Any:
    from transformers import GenerationConfig

    if fetch_file(source, "generation_config.json", hub) is None:
        overrides = overrides | {"config_file_name": "config.json", "_from_model_config": True}
    return GenerationConfig.from_pretrained(source, **hub, **overrides)
