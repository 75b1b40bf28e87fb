import pytest

from overbrim import Config
from overbrim.planner.activation_profile import Mode
from overbrim.planner.block_plan import WHOLE, block_policy, plan_block

LARGE = {"rows": 8192, "numel": 1 << 27, "too_large": False, "compilable": (WHOLE,)}


@pytest.mark.parametrize(
    ("options", "on_gpu", "call", "tiled", "compiled"),
    [
        ({}, True, {}, False, True),
        ({}, False, {"too_large": True}, False, False),
        ({}, True, {"too_large": True}, True, False),
        ({}, True, {"too_large": True, "rows": 8191}, False, True),
        ({}, True, {"rows": 256}, False, False),
        ({}, True, {"rows": 1 << 20, "numel": 1 << 20}, False, False),
        ({}, True, {"compilable": ()}, False, False),
        ({"compile": False}, True, {}, False, False),
        ({"compile": True}, False, {"rows": 1, "numel": 1}, False, True),
        ({"activations": "recompute"}, False, {"too_large": True}, True, False),
        ({"activations": "keep"}, True, {"too_large": True}, False, True),
        ({"fp8": True}, True, {"too_large": True}, False, True),
    ],
)
def test_a_call_is_tiled_or_compiled_or_neither(options, on_gpu, call, tiled, compiled):
    policy = block_policy(Config(**options), on_gpu=on_gpu)
    plan = plan_block(policy, Mode.OFFLOAD, **LARGE | call)
    assert (plan.mode, plan.tiled, bool(plan.compiled)) == (Mode.OFFLOAD, tiled, compiled)


@pytest.mark.parametrize(
    ("options", "overflows", "selective"),
    [
        ({}, False, False),
        ({}, True, True),
        ({"activations": "keep"}, True, False),
        ({"activations": "keep", "fp8": True}, False, True),
    ],
)
def test_selective_recomputation_needs_a_use_for_the_memory(options, overflows, selective):
    policy = block_policy(Config(**options), on_gpu=True, overflows=overflows)
    assert plan_block(policy, Mode.KEEP, **LARGE).selective == selective
