"""Where each old name was imported from, and the module of ours that holds it."""

from __future__ import annotations

import itertools

# Our module, its names, and the old modules that had them. Parent packages re-exported many, so a
# part in brackets is optional: "a[.b]" is both a and a.b.
_TABLE = (
    ("adam", "CPUAdam", "nn[.optimizer[.cpu_adam]]"),
    ("adam", "FusedAdam", "nn[.optimizer[.fused_adam]]"),
    ("adam", "HybridAdam", "nn[.optimizer[.hybrid_adam]]"),
    ("booster.booster", "Booster", "booster[.booster]"),
    ("booster.checkpoint_io", "CheckpointIO", "checkpoint_io[.checkpoint_io_base]"),
    ("booster.checkpoint_io", "GeneralCheckpointIO", "checkpoint_io[.general_checkpoint_io]"),
    ("booster.lora", "BnbQuantizationConfig", "quantization[.bnb_config]"),
    ("booster.plugin", "Plugin", "booster[.plugin[.plugin_base]]"),
    ("booster.plugin", "DPPluginBase", "booster.plugin.dp_plugin_base"),
    ("booster.plugins", "GeminiPlugin", "booster.plugin[.gemini_plugin]"),
    ("booster.plugins", "LowLevelZeroPlugin", "booster.plugin[.low_level_zero_plugin]"),
    ("booster.plugins", "HybridParallelPlugin", "booster.plugin[.hybrid_parallel_plugin]"),
    ("booster.plugins", "TorchDDPPlugin", "booster.plugin[.torch_ddp_plugin]"),
    ("booster.plugins", "TorchFSDPPlugin", "booster.plugin[.torch_fsdp_plugin]"),
    ("devices", "get_accelerator", "accelerator"),
    ("devices", "get_current_device", "utils.cuda"),
    ("devices", "colo_device_memory_capacity colo_set_process_memory_fraction", "utils[.memory]"),
    ("distributed.d_tensor", "DeviceMesh", "device[.device_mesh]"),
    ("distributed.d_tensor", "ShardingSpec", "tensor.d_tensor[.sharding_spec]"),
    ("distributed.d_tensor", "Layout", "tensor.d_tensor[.layout]"),
    ("distributed.d_tensor", "to_global", "tensor.d_tensor[.layout_converter] tensor.d_tensor.api"),
    ("distributed.groups", "ProcessGroup", "tensor[.process_group]"),
    ("distributed.initialize", "launch launch_from_torch", ". initialize"),
    ("distributed.initialize", "DistCoordinator", "cluster[.dist_coordinator]"),
    ("distributed.seeds", "ParallelMode", "context[.parallel_mode]"),
    ("distributed.seeds", "add_seed set_mode seed with_seed reset_seeds", "context[.random]"),
    ("distributed.seeds", "get_states get_current_mode", "context[.random]"),
    ("gemini.chunks", "search_chunk_configuration", "gemini[.chunk]"),
    ("gemini.later_search", "search_chunk_configuration", "zero.gemini[.chunk[.search_utils]]"),
    ("gemini.chunks", "ChunkManager init_chunk_manager", "gemini[.chunk] zero.gemini[.chunk]"),
    ("gemini.data_parallel", "BaseParamHookMgr", "gemini.paramhooks zero.gemini.paramhooks"),
    ("gemini.data_parallel", "ColoDDP", "nn.parallel[.data_parallel]"),
    ("gemini.model", "ZeroDDP", "nn.parallel[.data_parallel] zero[.gemini]"),
    ("gemini.model", "GeminiDDP", "nn.parallel zero[.gemini]"),
    ("gemini.optimizer", "ZeroOptimizer", "zero[.gemini] zero.zero_optimizer"),
    ("gemini.optimizer", "GeminiOptimizer", "zero[.gemini]"),
    ("gemini.policies", "GeminiManager", "gemini[.gemini_mgr] zero.gemini[.gemini_mgr]"),
    ("init_context", "ColoInitContext", "utils[.model[.colo_init_context]] zero[.gemini]"),
    ("lazy_init", "LazyInitContext LazyTensor", "lazy[.lazy_init]"),
    ("lazy_init", "_MyTensor", "lazy.lazy_init"),
    ("legacy_zero.model", "ZeroInitContext", "zero[.init_ctx]"),
    ("legacy_zero.model", "ShardedModelV2", "zero[.sharded_model]"),
    ("legacy_zero.op_hooks", "OPHOOKS", "registry"),
    ("legacy_zero.op_hooks", "BaseOpHook", "engine.ophooks[._base_ophook] zero.gemini[.ophooks]"),
    ("legacy_zero.op_hooks", "ZeroHook register_ophooks_recursively", "engine.ophooks"),
    ("legacy_zero.optimizer", "ShardedOptimizerV2", "zero[.sharded_optim]"),
    ("legacy_zero.strategies", "BaseShardStrategy", "zero.shard_utils"),
    (
        "legacy_zero.strategies",
        "TensorShardStrategy BucketTensorShardStrategy",
        "zero[.shard_utils]",
    ),
    ("legacy_zero.tensors", "ShardedTensor", "zero.sharded_param[.sharded_tensor]"),
    ("legacy_zero.tensors", "ShardedParamV2", "zero.sharded_param[.sharded_param]"),
    ("legacy_zero.tensors", "colo_model_data_tensor_move_inline", "utils.memory_utils.utils"),
    ("legacy_zero.tensors", "MemStatsCollector", "utils.memory_tracer[.memstats_collector]"),
    ("logger", "get_dist_logger disable_existing_loggers DistributedLogger", "logging"),
    ("schedulers", "CosineAnnealingWarmupLR", "nn[.lr_scheduler[.cosine]]"),
    ("schedulers", "LinearWarmupLR", "nn[.lr_scheduler[.linear]]"),
    ("testing", "clear_cache_before_run check_state_dict_equal", "testing"),
    ("testing", "parameterize spawn", "testing[.utils]"),
    ("testing", "rerun_if_address_is_in_use rerun_on_exception", "testing[.utils]"),
    ("utils", "CheckpointModule", "nn"),
    ("utils", "checkpoint", "utils[.activation_checkpoint]"),
    ("utils", "free_port", "utils[.common] testing[.utils]"),
    ("utils", "get_current_device get_dataloader", "utils"),
    ("utils", "print_rank_0 set_seed", "utils[.common]"),
    ("wrappers", "ModelWrapper", "interface[.model]"),
    ("wrappers", "OptimizerWrapper", "interface[.optimizer]"),
)


def _modules() -> dict[str, dict[str, str]]:
    modules: dict[str, dict[str, str]] = {}
    for source, names, old_modules in _TABLE:
        spellings = (each.rstrip("]").split("[") for each in old_modules.split())
        for old_module in (path for parts in spellings for path in itertools.accumulate(parts)):
            for root in ("colossalai", "colossalai.legacy"):  # ColossalAI later moved many there.
                path = package = f"{root}.{old_module}".rstrip(".")
                while package:
                    modules.setdefault(package, {})
                    package = package.rpartition(".")[0]
                modules[path] |= dict.fromkeys(names.split(), source)
    return modules


MODULES = _modules()
# A name is also found in any other module, since ColossalAI's modules import from each other. Of
# two rows with one name, the later serves there.
_ANYWHERE = {name: source for source, names, _ in _TABLE for name in names.split()}
# These only share their names with supported ones.
_NAMESAKES = (
    "colossalai.tensor.sharding_spec.ShardingSpec",
    "colossalai.tensor.shape_consistency.to_global",
)


def source_of(module: str, name: str) -> str | None:
    """Return the module of ours that holds ``module.name``, or None if that is unsupported."""
    if f"{module}.{name}" in _NAMESAKES:
        return None
    return MODULES.get(module, {}).get(name) or _ANYWHERE.get(name)
