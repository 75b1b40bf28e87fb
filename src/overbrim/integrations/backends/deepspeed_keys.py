"""Every key of a DeepSpeed config, by what becomes of it. docs/migration.md has the reasons."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from overbrim.errors import InvalidInput
from overbrim.integrations.backends.translation import refuse_key, refuse_unknown


def _under(section: str, names: str) -> list[str]:
    return [f"{section}.{name}" for name in names.split()]


_ZERO = "zero_optimization"
_OFFLOAD = (f"{_ZERO}.offload_optimizer", f"{_ZERO}.offload_param")
_COUNT, _NUMBER, _SWITCH, _TEXT, _SECTION = (
    "a positive whole number",
    "a number that is not negative",
    "true or false",
    "text",
    "an object",
)
_TESTS = {
    _COUNT: lambda value: type(value) in (int, float) and value >= 1 and value % 1 == 0,
    _NUMBER: lambda value: type(value) in (int, float) and value >= 0,
    _SWITCH: lambda value: value in (True, False, "true", "false"),
    _TEXT: lambda value: isinstance(value, str),
    _SECTION: lambda value: isinstance(value, Mapping),
}

# Keys that ``DeepSpeedConfig`` reads, with the values that each takes.
_READ: dict[str, Any] = {
    "train_batch_size": _COUNT,
    "train_micro_batch_size_per_gpu": _COUNT,
    "gradient_accumulation_steps": _COUNT,
    "gradient_clipping": _NUMBER,
    "bf16.enabled": _SWITCH,
    "bfloat16.enabled": _SWITCH,
    "fp16.enabled": _SWITCH,
    "fp16.consecutive_hysteresis": _SWITCH,
    "fp16.loss_scale_window": _COUNT,
    **dict.fromkeys(
        _under("fp16", "loss_scale initial_scale_power hysteresis min_loss_scale"), _NUMBER
    ),
    "torch_autocast.enabled": _SWITCH,
    "torch_autocast.dtype": ("bfloat16", "float16", "torch.bfloat16", "torch.float16"),
    "communication_data_type": ("fp32", "bf16", "fp16"),
    "data_types.grad_accum_dtype": ("fp32", "bf16", "fp16"),
    "optimizer.type": _TEXT,
    "optimizer.params": _SECTION,
    "scheduler.type": _TEXT,
    "scheduler.params": _SECTION,
    f"{_ZERO}.stage": (0, 1, 2, 3),
    **{f"{each}.device": ("none", "cpu", "nvme") for each in _OFFLOAD},
    **{f"{each}.nvme_path": _TEXT for each in _OFFLOAD},
}

_STAGE_3 = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
    max_live_parameters max_reuse_distance gather_16bit_weights_on_model_save allgather_sequential
    gather_fp16_weights_on_model_save module_granularity_threshold
    use_all_reduce_for_fetch_params"""
_BUFFERS = """pin_memory buffer_count buffer_size max_in_cpu pipeline pipeline_read pipeline_write
    fast_init ratio super_offload cpuadam_cores_perc"""
# Keys and whole sections that place or tune memory and communication, or that change nothing.
_TUNING = {
    *"""aio activation_checkpointing compile timers graph_harvesting steps_per_print log_level
    zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients sparse_gradients
    gradient_predivide_factor disable_allgather disable_python_gc dataloader_drop_last
    seq_parallel_communication_data_type use_data_before_expert_parallelism vocabulary_size
    optimizer.legacy_fusion torch_autocast.lower_precision_safe_modules fp16.auto_cast
    data_types.keep_in_fp32_modules data_types.buffer_dtype""".split(),  # noqa: SIM905
    *_under("bf16", "immediate_grad_update check_overflow check_grad_overflow"),
    *_under("checkpoint", "tag_validation load_universal parallel_write writer"),
    *_under(
        _ZERO,
        """contiguous_gradients reduce_scatter reduce_bucket_size use_multi_rank_bucket_allreduce
        allgather_partitions allgather_bucket_size overlap_comm compute_grad_norm sub_group_size
        retain_gpu_grad_partition_until_step load_from_fp32_weights elastic_checkpoint reflow
        cpu_offload cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory legacy_stage1
        ignore_unused_parameters round_robin_gradients parameter_alignment zero_hpz_partition_size
        mics_shard_size mics_hierarchical_params_gather memory_efficient_linear leaf_module
        pipeline_loading_checkpoint override_module_apply log_trace_cache_warnings
        enable_sanity_checks save_muon_momentum_buffer_in_memory""",
    ),
    *_under(_ZERO, _STAGE_3),
    *(f"{_ZERO}.stage3_{name}" for name in _STAGE_3.split()),
    *(key for each in _OFFLOAD for key in _under(each, _BUFFERS)),
}

REPORTS = (
    *("wall_clock_breakdown", "memory_breakdown", "dump_state", "flops_profiler", "comms_logger"),
    *("tensorboard", "wandb", "comet", "csv_monitor"),
)

_DATA_PARALLEL = "it splits only the data among ranks. Remove it"
_MASTERS = "masters and moments are fp32. Remove it; --moments int8 shrinks Adam's state"
_LOSSY = "weights and gradients travel unrounded. Remove it; --quantize shrinks frozen weights"
_ABSENT = "it has no such feature. Remove it"
# Keys and whole sections that are refused unless they are off, with the reason.
_REFUSED = {
    **dict.fromkeys(
        ("pipeline", "tensor_parallel", "expert_parallel", "sequence_parallel_size"), _DATA_PARALLEL
    ),
    **dict.fromkeys(
        _under("bf16", "bf16_master_weights_and_grads bf16_optimizer_states"), _MASTERS
    ),
    "fp16.fp16_master_weights_and_grads": _MASTERS,
    **{
        f"{_ZERO}.zero_quantized_{name}": _LOSSY
        for name in ("weights", "nontrainable_weights", "gradients")
    },
    f"{_ZERO}.zenflow": "every update is exact. Remove it",
    "amp": "use bf16 or fp16 in place of Apex",
    "data_types.param_dtype": "use bf16 or fp16 instead",
    "checkpoint.use_node_local_storage": "all ranks write one checkpoint, to a shared file system",
    **dict.fromkeys(
        (
            *("autotuning", "elasticity", "hybrid_engine", "curriculum_learning", "eigenvalue"),
            *("data_efficiency", "compression_training", "quantize_training", "sparse_attention"),
            *("weight_quantization", "progressive_layer_drop", "nebula", "datastates"),
        ),
        _ABSENT,
    ),
}
# Keys of which only DeepSpeed's default is honoured.
_FIXED = {"gradient_allreduce_op": "mean", "managed_gradient_accumulation": True}
_KNOWN = {*_READ, *_TUNING, *REPORTS, *_REFUSED, *_FIXED}
_SECTIONS = {key.rpartition(".")[0] for key in _KNOWN}


def is_on(value: Any) -> bool:
    """Return whether a switch, a parallel size or a section asks for anything."""
    if isinstance(value, Mapping):
        return is_on(value["enabled"]) if "enabled" in value else any(map(is_on, value.values()))
    is_size_one = type(value) is int and value == 1
    return value not in (None, False, "false", "auto") and not is_size_one


def _entries(section: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if value is None or name.startswith(("_", "//")):  # JSON has no comments but these.
            continue
        if (key := f"{prefix}{name}") not in _SECTIONS:
            yield key, value
        elif isinstance(value, Mapping):
            yield from _entries(value, f"{key}.")
        elif not (key == _ZERO and isinstance(value, bool)):  # An old spelling of stages 0 and 1.
            _refuse_value(key, value, _SECTION)


def _refuse_value(key: str, value: object, wanted: str) -> None:
    raise InvalidInput(f"{key} is {value!r} in the DeepSpeed config. Give {wanted}.")


def check_keys(config: Mapping[str, Any]) -> None:
    """Raise for the first key that is unknown, has a malformed value or cannot be honoured."""
    for key, value in _entries(config):
        if key not in _KNOWN:
            refuse_unknown("DeepSpeed", key, _KNOWN | _SECTIONS)
        if key in _REFUSED and is_on(value):
            refuse_key("DeepSpeed", key, value, _REFUSED[key])
        if key in _FIXED and value != _FIXED[key]:
            refuse_key("DeepSpeed", key, value, f"set it to {_FIXED[key]!r}")
        if (kind := _READ.get(key)) is None or value == "auto":
            continue
        if isinstance(kind, tuple) and value not in kind:
            _refuse_value(key, value, f"one of {', '.join(map(str, kind))}")
        if isinstance(kind, str) and not _TESTS[kind](value):
            _refuse_value(key, value, kind)
