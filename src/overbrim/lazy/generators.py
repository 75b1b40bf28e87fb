"""Snapshots of random generators, so that a draw can be made again later and in any order."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from overbrim.errors import Unsupported


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    if device.type == "cuda":
        torch.cuda.init()  # Applies a seed that was set before CUDA started.
        return torch.cuda.default_generators[device.index]
    raise Unsupported(
        f"Random values on {device} cannot be deferred. Build the model on the CPU or on CUDA."
    )


@dataclass(frozen=True, slots=True, eq=False)
class GeneratorSnapshot:
    """The state of a generator just before a random operator."""

    device: torch.device
    state: Tensor

    def generator(self) -> torch.Generator:
        generator = torch.Generator(self.device)
        generator.set_state(self.state)
        return generator

    @contextlib.contextmanager
    def as_default(self) -> Iterator[None]:
        """For operators that take no generator."""
        generator = default_generator(self.device)
        present = generator.get_state()
        generator.set_state(self.state)
        try:
            yield
        finally:
            generator.set_state(present)
