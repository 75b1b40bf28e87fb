"""Moves a generator past a random operator, to where running it would have left the generator."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from overbrim.lazy.history import GeneratorSnapshot, Operand, RecordedOp, default_generator
from overbrim.lazy.mt19937_jump import STATE_WORDS, jumped
from overbrim.lazy.operators import describe
from overbrim.lazy.replay import ReplayCache, replay
from overbrim.platform.torch_private.dispatch import OpOverload, tree_leaves, tree_map_only

aten = torch.ops.aten

# The CPU's normal sampler works on 16 values at a time and redraws the last 16 if some are left
# over. So blocks consume what the whole would, if only the last is ragged and none is small.
_BLOCK_NUMEL = 1 << 16
_JUMP_NUMEL = 1 << 21  # From about here, jumping is quicker than drawing.
_FILLS = {
    aten.uniform_.default: aten.uniform_.default,
    aten.normal_.default: aten.normal_.default,
    aten.rand: aten.uniform_.default,
    aten.rand_like: aten.uniform_.default,
    aten.randn: aten.normal_.default,
    aten.randn_like: aten.normal_.default,
}

# How far each kind of call moved a CUDA generator. It depends on the kernel's launch geometry,
# so measuring is safer than a formula.
_cuda_offsets: dict[str, int] = {}


def advance_generator(
    recorded: RecordedOp,
    result: Tensor,
    device: torch.device,
    own: torch.Generator | None,
    cache: ReplayCache | None,
) -> None:
    """Record the generator's state, and advance it. ``result`` is a meta tensor."""
    assert isinstance(recorded.function, OpOverload)
    generator = default_generator(device) if own is None else own
    recorded.draw = GeneratorSnapshot(device, generator.get_state())
    unread = describe(recorded.function).overwritten

    def blank(operand: Operand) -> Tensor:
        geometry = operand.geometry
        return torch.empty_strided(
            geometry.shape, geometry.stride, dtype=geometry.dtype, device=device
        )

    def value(operand: Operand) -> Tensor:
        assert operand.version is not None
        is_written = operand.storage_index in recorded.written_storages
        return operand.geometry.view(replay(operand.version, None if is_written else cache))

    def run() -> None:
        arguments = {
            name: tree_map_only(Operand, blank if name in unread else value, argument)
            for name, argument in recorded.arguments.items()
        }
        recorded.function(**arguments | ({} if own is None else {"generator": own}))

    read = tree_leaves([each for name, each in recorded.arguments.items() if name not in unread])
    if any(isinstance(t, Operand) or (isinstance(t, Tensor) and not t.is_meta) for t in read):
        run()  # How much it draws may depend on the values that it reads.
    elif generator.device.type != device.type:
        run()  # For torch's own error.
    elif device.type == "cuda":
        _skip_on_cuda(recorded, generator, run)
    else:
        _skip_on_cpu(recorded, result, generator, run)


def _skip_on_cuda(recorded: RecordedOp, generator: torch.Generator, run: Callable[[], Any]) -> None:
    assert recorded.draw is not None
    arguments = {name: _signature(value) for name, value in recorded.arguments.items()}
    kind = repr((recorded.function, arguments, recorded.default_dtype, recorded.draw.device))
    start = generator.get_offset()
    if kind in _cuda_offsets:
        generator.set_offset(start + _cuda_offsets[kind])
    else:
        run()
        _cuda_offsets[kind] = generator.get_offset() - start


def _signature(value: object) -> object:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, Operand):
        return value.geometry.shape, value.geometry.stride, value.geometry.dtype
    return value


def _skip_on_cpu(
    recorded: RecordedOp, result: Tensor, generator: torch.Generator, run: Callable[[], Any]
) -> None:
    function: Any = recorded.function
    fill = _FILLS.get(function) or _FILLS.get(function.overloadpacket)
    numel = result.numel()
    if fill is None or numel < 2 * _BLOCK_NUMEL or not result.is_contiguous():
        run()
        return
    # Passing the bounds on lets torch reject bad ones now, as it would without laziness.
    bounds = {k: v for k, v in recorded.arguments.items() if k in ("from", "to", "mean", "std")}
    if numel >= _JUMP_NUMEL and (words := _words_per_value(fill, result.dtype)):
        rounds = (numel - 2 * _BLOCK_NUMEL) // STATE_WORDS  # A multiple of 16 values, too.
        fill(torch.empty(1, dtype=result.dtype), **bounds, generator=torch.Generator())
        generator.set_state(jumped(generator.get_state(), rounds * words))
        numel -= rounds * STATE_WORDS
    blocks, ragged = divmod(numel, _BLOCK_NUMEL)
    scratch = torch.empty(_BLOCK_NUMEL + ragged, dtype=result.dtype)
    for _ in range(blocks - 1):
        fill(scratch[:_BLOCK_NUMEL], **bounds, generator=generator)
    fill(scratch, **bounds, generator=generator)


@functools.cache
def _words_per_value(fill: Callable[..., Any], dtype: torch.dtype) -> int | None:
    """Measured, which also checks that this torch lays its state out as the jump expects."""
    generator, rounds = torch.Generator(), 8
    torch.rand(1, generator=generator)  # A freshly seeded state is a special case.
    start = generator.get_state()
    fill(torch.empty(rounds * STATE_WORDS, dtype=dtype), generator=generator)
    end = generator.get_state()
    return next((n for n in (1, 2, 4) if torch.equal(jumped(start, rounds * n), end)), None)
