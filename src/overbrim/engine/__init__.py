"""One prepared model. Packages above the engine import these names, and none of its modules."""

from overbrim.engine.edits.state_dict import deferred_master, engine_behind
from overbrim.engine.engine import Engine
from overbrim.engine.grads.sharded_grad import ShardedGrad
from overbrim.engine.optimizer.conversion import swap_optimizer
from overbrim.engine.optimizer.generic_update import GenericUpdater
from overbrim.engine.optimizer.prepared import PreparedOptimizer, give_state_to
from overbrim.engine.optimizer.step import OptimizerStep
from overbrim.engine.placement.long_batches import LongBatches, estimator_for
from overbrim.engine.preparation.api import (
    as_list,
    engine_of,
    is_prepared,
    prepare,
    prepare_with,
    stats,
)
from overbrim.engine.preparation.exactness import find_inexact
from overbrim.engine.preparation.initial_plan import (
    DISK_SHARE,
    HOST_SHARE,
    held_bytes,
    make_request,
)
from overbrim.engine.preparation.inspection import ParamInfo, check_config, inspect_model
from overbrim.engine.preparation.precision import PRECISION_NAMES, choose_precision
from overbrim.engine.preparation.prequantized import find_prequantized
from overbrim.engine.preparation.provisional import prepare_provisionally
from overbrim.engine.preparation.quantizing import (
    quantizable_ids,
    replace_quantized,
    transposed_ids,
)
from overbrim.engine.preparation.release import Listeners, release_holders
from overbrim.engine.prepared_models import is_in_chunk, live_models
from overbrim.engine.weights.call_stack import CallStack
from overbrim.engine.weights.input_casts import CastInputs, install_input_casts
from overbrim.engine.weights.managed import NEEDS_NO_VALUES, Managed, ManagedParam, plain_class
from overbrim.engine.weights.module_hooks import forward_without_call, module_hooks_of
from overbrim.engine.weights.saved_weights import saving_weights

__all__ = [
    "DISK_SHARE",
    "HOST_SHARE",
    "NEEDS_NO_VALUES",
    "PRECISION_NAMES",
    "CallStack",
    "CastInputs",
    "Engine",
    "GenericUpdater",
    "Listeners",
    "LongBatches",
    "Managed",
    "ManagedParam",
    "OptimizerStep",
    "ParamInfo",
    "PreparedOptimizer",
    "ShardedGrad",
    "as_list",
    "check_config",
    "choose_precision",
    "deferred_master",
    "engine_behind",
    "engine_of",
    "estimator_for",
    "find_inexact",
    "find_prequantized",
    "forward_without_call",
    "give_state_to",
    "held_bytes",
    "inspect_model",
    "install_input_casts",
    "is_in_chunk",
    "is_prepared",
    "live_models",
    "make_request",
    "module_hooks_of",
    "plain_class",
    "prepare",
    "prepare_provisionally",
    "prepare_with",
    "quantizable_ids",
    "release_holders",
    "replace_quantized",
    "saving_weights",
    "stats",
    "swap_optimizer",
    "transposed_ids",
]
