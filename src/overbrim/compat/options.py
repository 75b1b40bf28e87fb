"""Old options that have no counterpart: which are accepted, and which are refused."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn, TypeVar, cast

from overbrim.errors import InvalidInput, Unsupported

_Function = TypeVar("_Function", bound=Callable[..., Any])


def refuse_unless_neutral(owner: str, given: Mapping[str, Any], neutral: Mapping[str, Any]) -> None:
    """Accept such an option only with the value that asks for nothing."""
    for name, value in given.items():
        if name not in neutral:
            raise Unsupported(f"{owner} has no option {name!r} on Overbrim. Leave it out.")
        if value != neutral[name]:
            raise Unsupported(
                f"{owner} cannot honour {name}={value!r} on Overbrim. Leave it at "
                f"{neutral[name]!r}."
            )


def refuse(what: str) -> NoReturn:
    raise Unsupported(
        f"{what} is for tensor or pipeline parallelism, and Overbrim has neither, nor sequence "
        "parallelism. Leave tp_size, pp_size and sp_size at 1. For a model that is too large for "
        "one GPU, use GeminiPlugin(placement_policy='auto')."
    )


def warn_ignored(owner: str, names: Collection[str], advice: str = "") -> None:
    """Warn once of keywords that ColossalAI drops silently. A constructor calls this directly."""
    if names:
        message = f"{owner} ignores {', '.join(names)}, as ColossalAI's does. {advice}"
        warnings.warn(message.strip(), stacklevel=3)


def later_keywords(
    *hints: str, neutral: Mapping[str, Any] | None = None, **renamed: str
) -> Callable[[_Function], _Function]:
    """Let a function also take the keywords that it has in ColossalAI 0.5.

    ``hints`` change no result, and are dropped. Those in ``neutral`` are accepted only with the
    value there. ``renamed`` maps a later keyword to the function's own.
    """

    def decorate(function: _Function) -> _Function:
        owner = function.__qualname__.removesuffix(".__init__")

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            take(kwargs, *hints)
            refuse_unless_neutral(owner, take(kwargs, *neutral or ()), neutral or {})
            for later, value in take(kwargs, *renamed).items():
                if renamed[later] in kwargs:
                    raise InvalidInput(f"Give {owner} {later} or {renamed[later]}, not both.")
                kwargs[renamed[later]] = value
            return function(*args, **kwargs)

        return cast(_Function, call)

    return decorate


def take(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Remove those of the names that were given, and return them."""
    return {name: options.pop(name) for name in names if name in options}


# Options that change no result, which every plugin accepts.
HINTS = frozenset(
    (
        # Kernels
        *("enable_all_optimization", "enable_flash_attention", "enable_fused_normalization"),
        *("enable_jit_fused", "make_vocab_size_divisible_by"),
        # Buckets and overlap
        *("bucket_cap_mb", "ddp_bucket_cap_mb", "reduce_bucket_size_in_m", "zero_bucket_size_in_m"),
        *("overlap_communication", "overlap_allgather", "enable_async_reduce", "max_prefetch"),
        *("backward_prefetch", "auto_wrap_policy", "gradient_as_bucket_view", "static_graph"),
        # What the engine always does
        *("find_unused_parameters", "check_reduction", "sync_module_states", "pin_memory"),
        *("enable_gradient_accumulation", "strict_ddp_mode", "scatter_after_inference", "verbose"),
        # Gemini's estimates of memory
        *("hidden_dim", "memstats", "warmup_non_model_data_ratio", "steady_cuda_cap_ratio"),
        # Settings of kinds of parallelism whose size is 1
        *("enable_sequence_parallelism", "enable_sequence_overlap", "sequence_parallelism_mode"),
        *(
            "inner_ring_size",
            "parallel_output",
            "dp_outside",
            "num_microbatches",
            "microbatch_size",
        ),
        *("pp_style", "num_model_chunks", "num_layers_per_stage", "scheduler_nodes"),
        *("enable_metadata_cache", "overlap_p2p"),
    )
)
_SIZES = ("tp_size", "pp_size", "sp_size")
_NEUTRAL_IN_PLUGINS = {
    "master_weights": True,
    "fp8_communication": False,
    **dict.fromkeys(("custom_policy", "gradient_checkpoint_config", "param_init_fn")),
    **dict.fromkeys(("zero_group", "extra_dp_group")),
}


def check_other_options(owner: str, options: Mapping[str, Any]) -> None:
    """Raise ``Unsupported`` unless each option is a hint, or asks for nothing."""
    for name in _SIZES:
        if options.get(name) not in (1, None):
            refuse(f"{owner}'s {name}={options[name]!r}")
    rest = {name: value for name, value in options.items() if name not in (*HINTS, *_SIZES)}
    refuse_unless_neutral(owner, rest, _NEUTRAL_IN_PLUGINS)
