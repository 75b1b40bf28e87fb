"""Read what a Transformers model's config files say: its settings, its class and its adapter."""

import contextlib
import copy
import functools
import json
import os
from pathlib import Path
from typing import Any

import torch

from overbrim.errors import InvalidInput
from overbrim.integrations.pretrained_files import fetch_file


def unknown_name(source: str, library: str, error: KeyError) -> InvalidInput:
    """Both libraries look a config's names up in tables, and report a miss with the name alone."""
    return InvalidInput(
        f"{library} does not know {error}, which it needs to load {source}. If the config has that "
        f"name, check its spelling, or upgrade {library}."
    )


def find_adapter(source: str, hub: dict[str, Any]) -> str | None:
    """With PEFT installed, the stock loader applies an adapter that it finds."""
    from transformers.utils import is_peft_available

    with contextlib.suppress(InvalidInput):  # Reading the config explains a bad name better.
        return fetch_file(source, "adapter_config.json", hub) if is_peft_available() else None
    return None


def base_of(source: str, adapter_config: str) -> str:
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


def read_config(
    source: str,
    model_class: Any,
    hub: dict[str, Any],
    options: dict[str, Any],
    trusted: bool,
    code: dict[str, Any],
) -> tuple[Any, dict[str, Any]]:
    """The config with the user's overrides, and the options that are none of its fields.

    ``code`` has the options for fetching the model's own code.
    """
    from transformers import AutoConfig, PreTrainedConfig

    config = options.pop("config", None) or source
    if isinstance(config, PreTrainedConfig):
        config, arguments = copy.deepcopy(config), dict(options)
    else:
        if os.path.isdir(config) and fetch_file(config, "config.json", hub) is None:
            raise InvalidInput(
                f"{config} has no config.json. Give a folder that save_pretrained or "
                "overbrim.export wrote; for a folder of overbrim.save, use overbrim.load."
            )
        reader = getattr(model_class, "config_class", None) or AutoConfig
        safely = {"trust_remote_code": trusted, **code} if reader is AutoConfig else {}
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


def remote_class(source: str, config: Any, model_class: Any, hub: dict[str, Any]) -> Any:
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


def choose_class(source: str, config: Any, model_class: Any) -> Any:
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
            build = functools.partial(model_class.from_config, trust_remote_code=False)
            try:
                return type(build(copy.deepcopy(config)))
            except AttributeError:  # Transformers 5.6 gives a language model its parent's config.
                return type(build(copy.deepcopy(config.get_text_config())))
    except KeyError as error:
        raise unknown_name(source, "Transformers", error) from error
    except ValueError as error:
        raise InvalidInput(
            f"{model_class.__name__} has no model for the {type(config).__name__} of {source}. "
            "Pass another model_class."
        ) from error


def _is_model_class(value: object) -> bool:
    from transformers import PreTrainedModel

    return isinstance(value, type) and issubclass(value, PreTrainedModel)


def read_generation_config(source: str, hub: dict[str, Any], overrides: dict[str, Any]) -> Any:
    from transformers import GenerationConfig

    if fetch_file(source, "generation_config.json", hub) is None:
        overrides = overrides | {"config_file_name": "config.json", "_from_model_config": True}
    return GenerationConfig.from_pretrained(source, **hub, **overrides)
