"""The state behind ``overbrim.rng``. It is process-wide, like the generators that it swaps.

The current random stream lives in torch's own generators and the others are stored here, so
``torch.manual_seed`` and ``set_rng_state`` edit the current one. There is no lock: the training
thread switches streams, and autograd's thread rewinds them while the training thread waits.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from overbrim.errors import InvalidInput
from overbrim.platform.torch_private import internals, recomputation


@dataclass(frozen=True)
class _GeneratorStates:
    cpu: Tensor
    cuda: tuple[Tensor, ...]  # one for each device; none if CUDA had not started


@dataclass
class RngStreams:
    """The generator states of all random streams. The default stream is named None."""

    states: dict[str | None, _GeneratorStates] = field(default_factory=dict)
    current: str | None = None


_live = RngStreams()  # The entry of its current stream is out of date.


def _read(*, start_cuda: bool) -> _GeneratorStates:
    """Return the states of torch's CPU and CUDA generators."""
    with internals.plain_torch():
        generators = recomputation.cuda_generators(start=start_cuda)
        return _GeneratorStates(
            torch.get_rng_state(), tuple(each.get_state() for each in generators)
        )


def _write(state: _GeneratorStates) -> None:
    with internals.plain_torch():
        torch.set_rng_state(state.cpu)
        generators = recomputation.cuda_generators(start=bool(state.cuda))
        for generator, value in zip(generators, state.cuda, strict=False):
            generator.set_state(value)


def names() -> list[str]:
    return [name for name in _live.states if name is not None]


def current() -> str | None:
    return _live.current


def add(name: str, seed: int, *, overwrite: bool = False) -> None:
    if not isinstance(name, str) or not name:
        raise InvalidInput(f"A random stream's name is a non-empty string, not {name!r}.")
    if isinstance(seed, bool) or not hasattr(seed, "__index__") or not -(2**63) <= seed < 2**64:
        raise InvalidInput(f"The seed of stream {name!r} must be a 64-bit integer, not {seed!r}.")
    if name in _live.states and not overwrite:
        raise InvalidInput(
            f"The random stream {name!r} exists already. Choose another name, or call "
            "overbrim.rng.reset() first."
        )
    places = [torch.device("cpu"), *(g.device for g in recomputation.cuda_generators(start=True))]
    with internals.plain_torch():
        cpu, *cuda = (torch.Generator(at).manual_seed(int(seed)).get_state() for at in places)
    _live.states[name] = _GeneratorStates(cpu, tuple(cuda))
    if name == _live.current:
        _write(_live.states[name])


def switch(name: str | None) -> None:
    """Make a stream the current one until the next switch."""
    if name == _live.current:
        return
    if name not in _live.states:
        raise InvalidInput(
            f"There is no random stream {name!r}, only {names()}. Add it with "
            "overbrim.rng.add(name, seed)."
        )
    _live.states[_live.current] = _read(start_cuda=True)
    _write(_live.states[name])
    _live.current = name


def reset() -> None:
    _live.states, _live.current = {}, None


def capture() -> RngStreams:
    """Return the present point of every stream, for ``rewind`` in this process."""
    return RngStreams(_live.states | {_live.current: _read(start_cuda=False)}, _live.current)


def as_bytes() -> list[bytes]:
    """Return the present point of the current stream, for comparison."""
    state = _read(start_cuda=False)
    with internals.plain_torch():
        return [each.numpy().tobytes() for each in (state.cpu, *state.cuda)]


def rewind(point: RngStreams) -> None:
    """Put every stream back to a point that ``capture`` returned."""
    _write(point.states[point.current])
    _live.states, _live.current = dict(point.states), point.current


def snapshot() -> dict[str, Tensor]:
    """Return every stream as CPU byte tensors, keyed ``cpu/NAME`` and ``cuda/NAME``.

    The unnamed stream's NAME is empty. ``current`` holds the current NAME in UTF-8.
    """
    point = capture()
    name_bytes = list((point.current or "").encode())
    tensors = {"current": torch.tensor(name_bytes, dtype=torch.uint8, device="cpu")}
    for name, state in point.states.items():
        tensors[f"cpu/{name or ''}"] = state.cpu.clone()
        if state.cuda:
            tensors[f"cuda/{name or ''}"] = state.cuda[torch.cuda.current_device()].clone()
    return tensors


def restore(tensors: Mapping[str, Any]) -> None:
    """Replace all streams by a snapshot's, which may come from another device or machine."""
    count = len(recomputation.cuda_generators(start=bool(len(tensors) > 2)))
    states: dict[str | None, _GeneratorStates] = {}
    for key, cpu in tensors.items():
        kind, _, name = key.partition("/")
        if kind != "cpu":
            continue
        cuda = tensors.get(f"cuda/{name}")
        if cuda is None and name and count:  # Saved without a GPU: start from the stream's seed.
            seed = torch.Generator().set_state(cpu.clone()).initial_seed()
            cuda = torch.Generator("cuda").manual_seed(seed).get_state()
        states[name or None] = _GeneratorStates(
            cpu.clone(), () if cuda is None else (cuda.clone(),) * count
        )
    chosen = bytes(tensors["current"].tolist()).decode() if "current" in tensors else ""
    if (chosen or None) not in states:
        raise InvalidInput("These tensors are not a snapshot of random streams.")
    rewind(RngStreams(states, chosen or None))
