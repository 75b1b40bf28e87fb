"""Options that change no result, which every plugin accepts, and those that it must refuse."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from overbrim.compat.model_parallel import refuse
from overbrim.compat.options import refuse_unless_neutral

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
_NEUTRAL = {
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
    refuse_unless_neutral(owner, rest, _NEUTRAL)
