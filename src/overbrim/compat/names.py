"""Where each old name was imported from, and the module of ours that holds it."""

from __future__ import annotations

# Our module, its names, and the old modules that had them. Parent packages re-exported many.
_TABLE = (
    ("distributed.initialize", "launch launch_from_torch", ". initialize"),
    ("utils", "free_port print_rank_0 set_seed", "utils utils.common"),
    ("utils", "free_port", "testing testing.utils"),
    ("distributed.groups", "ProcessGroup", "tensor tensor.process_group"),
    ("devices", "get_current_device", "utils.cuda"),
    ("utils", "get_current_device get_dataloader", "utils"),
    (
        "testing",
        "parameterize rerun_if_address_is_in_use rerun_on_exception spawn",
        "testing testing.utils",
    ),
    ("gemini.data_parallel", "BaseParamHookMgr", "gemini.paramhooks"),
    (
        "init_context",
        "ColoInitContext",
        "utils.model.colo_init_context utils.model utils zero zero.gemini",
    ),
    ("gemini.data_parallel", "ColoDDP", "nn.parallel nn.parallel.data_parallel"),
    ("gemini.model", "ZeroDDP", "nn.parallel nn.parallel.data_parallel zero zero.gemini"),
    ("gemini.model", "GeminiDDP", "zero zero.gemini nn.parallel"),
    ("gemini.chunks", "search_chunk_configuration", "gemini.chunk gemini zero.gemini.chunk"),
    ("gemini.chunks", "ChunkManager init_chunk_manager", "gemini.chunk gemini zero.gemini.chunk"),
    ("gemini.policies", "GeminiManager", "gemini.gemini_mgr gemini"),
    ("gemini.optimizer", "ZeroOptimizer", "zero zero.zero_optimizer zero.gemini"),
    ("gemini.optimizer", "GeminiOptimizer", "zero zero.gemini"),
    ("booster.booster", "Booster", "booster booster.booster"),
    ("booster.plugin", "Plugin", "booster.plugin booster.plugin.plugin_base booster"),
    ("booster.plugin", "DPPluginBase", "booster.plugin.dp_plugin_base"),
    ("booster.plugins", "GeminiPlugin", "booster.plugin booster.plugin.gemini_plugin"),
    (
        "booster.plugins",
        "LowLevelZeroPlugin",
        "booster.plugin booster.plugin.low_level_zero_plugin",
    ),
    (
        "booster.plugins",
        "HybridParallelPlugin",
        "booster.plugin booster.plugin.hybrid_parallel_plugin",
    ),
    ("booster.plugins", "TorchDDPPlugin", "booster.plugin booster.plugin.torch_ddp_plugin"),
    ("booster.plugins", "TorchFSDPPlugin", "booster.plugin booster.plugin.torch_fsdp_plugin"),
    ("booster.lora", "BnbQuantizationConfig", "quantization quantization.bnb_config"),
    ("wrappers", "ModelWrapper", "interface interface.model"),
    ("wrappers", "OptimizerWrapper", "interface interface.optimizer"),
    ("distributed.initialize", "DistCoordinator", "cluster cluster.dist_coordinator"),
    ("devices", "get_accelerator", "accelerator"),
    ("logger", "get_dist_logger disable_existing_loggers DistributedLogger", "logging"),
    ("nn", "CosineAnnealingWarmupLR", "nn.lr_scheduler nn.lr_scheduler.cosine nn"),
    ("nn", "LinearWarmupLR", "nn.lr_scheduler nn.lr_scheduler.linear nn"),
    (
        "devices",
        "colo_device_memory_capacity colo_set_process_memory_fraction",
        "utils utils.memory",
    ),
    ("nn", "CheckpointModule", "nn"),
    ("testing", "clear_cache_before_run check_state_dict_equal", "testing"),
    ("nn", "HybridAdam", "nn.optimizer.hybrid_adam"),
    ("nn", "HybridAdam CPUAdam FusedAdam", "nn.optimizer nn"),
    ("lazy_init", "LazyInitContext LazyTensor", "lazy lazy.lazy_init"),
    ("lazy_init", "_MyTensor", "lazy.lazy_init"),
    ("distributed.d_tensor", "DeviceMesh", "device.device_mesh device"),
    ("distributed.d_tensor", "ShardingSpec", "tensor.d_tensor.sharding_spec tensor.d_tensor"),
    ("distributed.d_tensor", "Layout", "tensor.d_tensor.layout tensor.d_tensor"),
    ("distributed.d_tensor", "to_global", "tensor.d_tensor.layout_converter"),
    ("distributed.seeds", "ParallelMode", "context.parallel_mode context"),
    (
        "distributed.seeds",
        "add_seed set_mode seed reset_seeds get_states get_current_mode with_seed",
        "context.random context",
    ),
    ("utils", "checkpoint", "utils utils.activation_checkpoint"),
    ("legacy_zero.op_hooks", "OPHOOKS", "registry"),
    ("legacy_zero.op_hooks", "ZeroHook", "engine.ophooks"),
    ("legacy_zero.op_hooks", "BaseOpHook", "engine.ophooks engine.ophooks._base_ophook"),
    ("legacy_zero.op_hooks", "register_ophooks_recursively", "engine.ophooks"),
    (
        "legacy_zero.tensors",
        "ShardedTensor",
        "zero.sharded_param zero.sharded_param.sharded_tensor",
    ),
    (
        "legacy_zero.tensors",
        "ShardedParamV2",
        "zero.sharded_param zero.sharded_param.sharded_param",
    ),
    ("legacy_zero.tensors", "colo_model_data_tensor_move_inline", "utils.memory_utils.utils"),
    (
        "legacy_zero.strategies",
        "BaseShardStrategy TensorShardStrategy BucketTensorShardStrategy",
        "zero.shard_utils",
    ),
    (
        "legacy_zero.tensors",
        "MemStatsCollector",
        "utils.memory_tracer.memstats_collector utils.memory_tracer",
    ),
    ("legacy_zero.model", "ZeroInitContext", "zero.init_ctx"),
    ("legacy_zero.model", "ShardedModelV2", "zero.sharded_model zero"),
    ("legacy_zero.optimizer", "ShardedOptimizerV2", "zero.sharded_optim zero"),
)


def _modules() -> dict[str, dict[str, str]]:
    modules: dict[str, dict[str, str]] = {}
    for source, names, old_modules in _TABLE:
        for old_module in old_modules.split():
            path = package = f"colossalai.{old_module}".rstrip(".")
            while package:
                modules.setdefault(package, {})
                package = package.rpartition(".")[0]
            modules[path] |= dict.fromkeys(names.split(), source)
    return modules


MODULES = _modules()
