"""Put our functions in front of those in a model's file, after checking that they are equal.

Note [The call carries the choice]
All models of a kind share their file's functions. So ours take over only a call that has a
``LayerCall`` among its keywords, which a prepared layer adds and Transformers hands down.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.ops.attention.observers import is_stock
from overbrim.ops.linear_attention import functions
from overbrim.ops.linear_attention.backends import are_close, sampler
from overbrim.ops.linear_attention.layers import CALL, DELTA_RULE, STATE_SPACE_SCAN, LayerCall

_CONVOLUTION = "causal_conv1d_fn"
# With mamba-ssm, this runs most of a layer. Without, it returns None and the layer goes on.
_WHOLE_MAMBA = "mamba2_split_conv1d_scan_combined"
_OURS: dict[str, Callable[..., Any]] = {
    _CONVOLUTION: functions.convolution,
    DELTA_RULE: functions.delta_rule,
    STATE_SPACE_SCAN: functions.state_space_scan,
}
_TOLERANCE = 1e-4
# On Hopper and later GPUs, fla advises this Triton. With older ones it raises or stalls.
_TRITON_FOR_FLA, _HOPPER = (3, 9), 9


@functools.cache
def intercept(file: ModuleType) -> bool:
    """Return whether our functions equal this file's. If so, they now stand in front of them."""
    names = [name for name in _OURS if hasattr(file, name)]
    if _CONVOLUTION not in names:
        return False
    for name in names:
        if not _is_equal(name, _decorated(getattr(file, name))):
            warnings.warn(
                f"{file.__name__}.{name} is not the function that Overbrim knows, so the model's "
                "own linear attention runs. It may be slower, and takes no packed sequences.",
                stacklevel=1,
            )
            return False
    for name in [*names, _WHOLE_MAMBA] if hasattr(file, _WHOLE_MAMBA) else names:
        stock = getattr(file, name)
        if isinstance(stock, nn.Module):  # It must stay in its place, where pickle looks for it.
            own = MethodType(type(stock).forward, stock)
            vars(stock)["forward"] = _in_front(name, own, _decorated(stock))
        else:
            setattr(file, name, _in_front(name, stock, stock))
    return True


def _decorated(stock: Any) -> Any:
    """Look inside the module that Hugging Face's ``kernels`` makes of a function."""
    if isinstance(stock, nn.Module):
        return inspect.getclosurevars(type(stock).forward).nonlocals.get("func")
    return stock


def _in_front(name: str, stock: Callable[..., Any], decorated: Any) -> Callable[..., Any]:
    """See Note [The call carries the choice]."""
    ours, prefers_library = _OURS.get(name), _has_working_library(name, decorated)

    @functools.wraps(decorated)
    def choose(*args: Any, **kwargs: Any) -> Any:
        call: LayerCall | None = kwargs.pop(CALL, None)
        if call is None:
            return stock(*args, **kwargs)
        # A library's kernel would break a compiled graph, and does not know our positions.
        may_leave = call.positions is None and not torch.compiler.is_compiling()
        if prefers_library and may_leave and call.on_gpu:
            return stock(*args, **kwargs)
        if ours is None:
            return None
        if (result := ours(call.positions, *args, **kwargs)) is None:
            return stock(*args, **kwargs)
        call.restarted += 1
        return result

    return choose


def _has_working_library(name: str, decorated: Any) -> bool:
    """Did Transformers find a scan of fla's or mamba-ssm's, which can run on this GPU?"""
    found = inspect.getclosurevars(decorated).nonlocals.get("is_new_implementation")
    if name == _CONVOLUTION or not found or not torch.cuda.is_available():
        return False
    import triton  # Both libraries need it.

    recent = tuple(map(int, triton.__version__.split(".")[:2])) >= _TRITON_FOR_FLA
    return name != DELTA_RULE or recent or torch.cuda.get_device_capability()[0] < _HOPPER


def _is_equal(name: str, decorated: Any) -> bool:
    """Compare our function with the file's own PyTorch code, in fp32 on the CPU."""
    if not is_stock(decorated):
        return False
    args, kwargs = _sample(name)
    # Under the matmul precision "medium", oneDNN would multiply in bf16.
    exactly = torch.backends.mkldnn.flags(False, None, None, None)  # type: ignore[no-untyped-call]
    with torch.device("cpu"), torch.autocast("cpu", enabled=False), exactly:
        try:
            found = _OURS[name](None, *args, **kwargs)
            expected = inspect.unwrap(decorated)(*args, **kwargs)
        except (TypeError, ValueError, RuntimeError):  # It takes other arguments.
            return False
    return len(found) == len(expected) and are_close(found, expected, _TOLERANCE)


def _sample(name: str) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
    noise, heads = sampler(torch.device("cpu")), (2, 70, 2)
    if name == _CONVOLUTION:
        return (noise(2, 6, 9), noise(6, 4), noise(6)), {"activation": "silu"}
    if name == DELTA_RULE:
        # Queries so short that the norm's epsilon counts.
        tensors = 1e-3 * noise(*heads, 8), noise(*heads, 8), noise(*heads, 4)
        gates = {"g": -0.1 * noise(*heads).abs(), "beta": noise(*heads).sigmoid()}
        return tensors, gates | {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    inputs = noise(*heads, 4), noise(*heads), -0.1 * noise(2).abs(), *noise(2, 2, 70, 1, 8)
    options = {"chunk_size": 16, "D": noise(2), "dt_bias": noise(2), "dt_limit": (0.1, 2.0)}
    return inputs, options | {"dt_softplus": True, "return_final_states": True}
