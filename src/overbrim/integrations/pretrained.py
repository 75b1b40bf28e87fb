"""``from_pretrained``: a Hugging Face model whose weights stay in their files until needed.

The stock loader does the work, on a state dict of lazy tensors. So its renaming, fusing, casting
and tying are recorded like any constructor's operators, and no rule of its is repeated here.
"""

import contextlib
import functools
import importlib.util
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.checkpoints.shards import inside_folder
from overbrim.errors import InvalidInput, OverbrimError, Unsupported
from overbrim.integrations import first_call, stock_loaders
from overbrim.integrations.pretrained_bitsandbytes import round_transformers
from overbrim.integrations.pretrained_configs import (
    base_of,
    choose_class,
    find_adapter,
    read_config,
    read_generation_config,
    remote_class,
    unknown_name,
)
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
# These go to Transformers' loader as they are. It still takes the last row, to no effect.
_LOADER_OPTIONS = (
    *("attn_implementation", "experts_implementation", "key_mapping", "fusion_config"),
    *("use_kernels", "kernel_config", "kernels_mode", "allow_all_kernels", "generation_config"),
    *("weights_only", "disable_mmap", "max_memory", "offload_folder", "offload_buffers"),
    *("low_cpu_mem_usage", "offload_state_dict", "mirror", "from_tf", "from_flax", "_fast_init"),
)
_CUSTOM_GENERATE = "custom_generate/generate.py"
_INSTEAD = {
    **dict.fromkeys(
        ("distributed_config", "device_mesh", "tp_plan", "tp_size", "parallel_config"),
        "prepare spreads the model over the ranks, so leave it out",
    ),
    **dict.fromkeys(
        ("gguf_file", "use_flashpack"),
        "that format cannot be read lazily. Load it with the stock loader, and save_pretrained it",
    ),
    "state_dict": "it reads the weights from files. Give those tensors to the stock loader",
    "quantization_config": (
        "give a BitsAndBytesConfig or one with dequantize=True, or set Config(quantize=...)"
    ),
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
        **options: The stock loader's keywords, and overrides of the config. A ``device_map`` only
            names the model's device. A ``BitsAndBytesConfig`` rounds the layers as bitsandbytes
            would, and a quantized checkpoint keeps its codes; both must stay frozen.
            ``quantization_config={"dequantize": True}``, or a stock config that says so, gives a
            dense copy of such a checkpoint, which can be trained in full.

    Returns:
        A lazy model, for ``prepare``, ``materialize`` or ``distribute``. With
        ``output_loading_info``, a pair of it and the stock loader's report.

    Raises:
        InvalidInput: The config or the weights are missing or damaged, or do not fit the class;
            or an option is unknown.
        Unsupported: Transformers is not installed; the checkpoint is quantized in a format that
            Overbrim cannot read; or an option needs the stock loader's own way of loading, as
            ``gguf_file``, ``tp_plan`` and other kinds of ``quantization_config`` do.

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
    stock_loaders.yield_to_flag(options)
    _refuse_own_loading(options)
    former = options.pop("torch_dtype", None)
    dtype = former if former is not None and dtype in ("auto", None) else dtype
    _check_dtype(dtype)
    hub = _take(options, _HUB_OPTIONS)
    if _is_for_diffusers(source, model_class, hub):
        remote = {"trust_remote_code": True} if trust_remote_code else {}
        return _from_diffusers(source, model_class, dtype, options | hub | remote)

    with_info = options.pop("output_loading_info", False)
    adapter_name = options.pop("adapter_name", "default")
    adapter_hub = hub | (options.pop("adapter_kwargs", None) or {})
    adapter_config = find_adapter(source, adapter_hub)
    base = source if adapter_config is None else base_of(source, adapter_config)
    model, info = _from_transformers(
        base, model_class, dtype, bool(trust_remote_code), hub, options
    )
    if adapter_config is not None:
        info = _apply_adapter(model, source, adapter_name, adapter_hub)
    return (model, info) if with_info else model


def _refuse_own_loading(options: dict[str, Any]) -> None:
    for name in stock_loaders.own_loading(options):
        raise Unsupported(f"from_pretrained does not take this {name}: {_INSTEAD[name]}.")
    for name in _INSTEAD.keys() - {"quantization_config"}:
        options.pop(name, None)  # It is None or False.


def _from_transformers(
    source: str,
    model_class: Any,
    dtype: Any,
    trusted: bool,
    hub: dict[str, Any],
    options: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """Return the lazy model and the stock loader's report."""
    varlen.register()
    device_map = stock_loaders.take_device_map(options)
    device = stock_loaders.single_device(device_map) or torch.get_default_device()
    asked = options.pop("quantization_config", None)
    loader = _take(options, _LOADER_OPTIONS)
    names = file_names(options.pop("variant", None), options.pop("use_safetensors", None))
    allow_mismatch = options.pop("ignore_mismatched_sizes", False)
    code = _take(options, ("code_revision",))
    fetch = functools.partial(fetch_file, source, hub=hub | _take(options, ("tqdm_class",)))

    config, arguments = read_config(source, model_class, hub, options, trusted, code)
    declared = take_quantization(source, config, fetch)
    check_same_method(source, declared, asked)
    cls = remote_class(source, config, model_class, hub | code) if trusted else None
    cls = cls or choose_class(source, config, model_class)
    if cls.config_class is not None and cls.config_class is config.sub_configs.get("text_config"):
        config = config.get_text_config()  # The language model alone, out of a multimodal one.
    for name in sorted(arguments.keys() - inspect.signature(cls).parameters.keys()):
        raise InvalidInput(
            f"{name} is not an option of from_pretrained, a field of {type(config).__name__} or "
            f"an argument of {cls.__name__}. Check its spelling."
        )
    weights = _weights(source, config, names, fetch, loader.get("weights_only", True))
    declared, request = stock_loaders.choose_format(
        declared, asked, device_map, weights, fetch("config.json")
    )
    weights = as_dense(source, weights, declared, keep_codes=not asks_for_dense(asked))

    # Given another default device, the stock loader would reserve room for the whole model on it.
    with torch.device("cpu"), lazy_init():
        model, info = _build(source, cls, config, weights, dtype=dtype, **loader, **arguments)
        refuse_transposed(source, model, declared)
        _check_loading_info(source, model, info, allow_mismatch)
        if request is not None:
            mismatched = (name for name, *_ in info["mismatched_keys"])
            round_transformers(model, request, {*info["missing_keys"], *mismatched})
        model.to(device)
    model.name_or_path = model.config.name_or_path = source
    if model.can_generate() and loader.get("generation_config") is None:
        # An Auto class keeps the config's overrides from the generation config.
        by_auto = model_class is not None and not issubclass(cls, model_class)
        model.generation_config = read_generation_config(source, hub, {} if by_auto else options)
        if trusted and fetch(_CUSTOM_GENERATE):
            generate = model.load_custom_generate(source, trust_remote_code=True, **hub)
            model.generate = functools.partial(generate, model=model)
    return model, info


def _weights(
    source: str,
    config: Any,
    names: list[str],
    fetch: Callable[[str], str | None],
    weights_only: bool,
) -> dict[str, Tensor]:
    if named := getattr(config, "transformers_weights", None):
        names = [inside_folder(named, f"The config of {source}")]
    weights = lazy_state_dict(source, names, fetch, weights_only)
    for path in filter(None, map(fetch, getattr(type(config), "extra_files", ()))):
        weights |= open_weights(path, weights_only)
    return weights


def _build(source: str, cls: Any, config: Any, weights: dict[str, Tensor], **options: Any) -> Any:
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True}
    try:
        return cls.from_pretrained(None, config=config, state_dict=weights, **options)
    except OverbrimError:
        raise
    except KeyError as error:
        raise unknown_name(source, "Transformers", error) from error
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidInput(f"Cannot load {source} as a {cls.__name__}: {error}") from error


def _apply_adapter(model: Any, source: str, name: str, hub: dict[str, Any]) -> dict[str, Any]:
    try:
        with lazy_init():
            info = model.load_adapter(source, name, adapter_kwargs=hub, dtype=model.dtype)
    except ImportError as error:  # Transformers uses a newer peft's names before it checks for one.
        raise Unsupported(
            f"This Transformers cannot apply the adapter in {source} with the installed peft: "
            f"pip install -U peft, or use peft.PeftModel.from_pretrained. Cause: {error}"
        ) from error
    except KeyError as error:
        raise unknown_name(source, "peft", error) from error
    except (OSError, RuntimeError, ValueError, TypeError) as error:
        raise InvalidInput(f"Cannot apply the adapter in {source}: {error}") from error
    return info.to_dict()


def _take(options: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _check_dtype(dtype: object) -> None:
    if isinstance(dtype, dict):  # By sub-config. The stock loader uses only the whole model's.
        dtype = dtype.get("")
    named = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if dtype not in ("auto", None) and not (
        isinstance(named, torch.dtype) and named.is_floating_point
    ):
        raise InvalidInput(f"dtype is {dtype!r}. Give 'auto' or a floating-point torch dtype.")


def _from_diffusers(source: str, model_class: Any, dtype: Any, options: dict[str, Any]) -> Any:
    if importlib.util.find_spec("diffusers") is None:
        raise Unsupported(f"{source} needs diffusers: pip install 'overbrim[diffusers]'")
    if asks_for_dense(options.get("quantization_config")):
        raise Unsupported("from_pretrained does not dequantize a model of diffusers.")
    from diffusers import AutoModel

    if dtype not in ("auto", None):
        options["torch_dtype"] = getattr(torch, dtype) if isinstance(dtype, str) else dtype
    importlib.import_module("diffusers.models.modeling_utils")
    try:
        with stock_loaders.replacing(stock_loaders.for_diffusers()):
            result = (model_class or AutoModel).from_pretrained(source, **options)
    except OverbrimError:
        raise
    except (OSError, RuntimeError, ValueError) as error:
        raise InvalidInput(f"Cannot load {source} as a model of diffusers: {error}") from error
    first_call.cancel(stock_loaders.model_of(result))
    return result


def _is_for_diffusers(source: str, model_class: Any, hub: dict[str, Any]) -> bool:
    if model_class is not None:
        kinds = getattr(model_class, "__mro__", ())
        return any(kind.__module__.startswith("diffusers.") for kind in kinds)
    with contextlib.suppress(InvalidInput):  # Reading the config explains a bad name better.
        path = fetch_file(source, "config.json", hub)
        return path is not None and b'"_diffusers_version"' in Path(path).read_bytes()
    return False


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
