"""Work out how many rows a batch of images, video or latents gives each layer of a model.

A *stem* is the layer that cuts such an input into patches. Each patch is then a row, like a token.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from itertools import takewhile
from typing import NamedTuple

from torch import Tensor, nn

from overbrim.planner.profile.widths import Matmul

_CONVOLUTIONS = (nn.Conv2d, nn.Conv3d)
_POOLS = {nn.MaxPool2d: 2, nn.AvgPool2d: 2, nn.MaxPool3d: 3, nn.AvgPool3d: 3}  # their dimensions


class Place(NamedTuple):
    """Where a module is in its model."""

    path: tuple[str, ...]
    # The factor by which the modules that are listed before it reduce the number of patches.
    stride: int

    def common_depth(self, other: Place) -> int:
        """Return the depth of the innermost module that holds both places."""
        return sum(takewhile(bool, map(str.__eq__, self.path, other.path)))


class Stem(NamedTuple):
    place: Place  # whose stride includes the stem's own
    channels: int  # that a convolution takes; 0 for a linear layer
    patch_numel: int  # the input's elements for each row of the result
    width: int  # of a row of the result

    def takes(self, x: Tensor) -> bool:
        """Could ``x`` be this layer's input? Frames or crops may come before its channels."""
        if x.dim() < 4:  # Patches that are flattened already, as Qwen2-VL's are.
            return x.dim() == 2 and 0 < self.channels < self.patch_numel == x.size(1)
        if self.channels:
            return self.channels in x.shape[1:-2]
        sizes = *x.shape[1:-2], x.size(-1)
        return x.numel() % self.patch_numel == 0 and any(self.patch_numel % n == 0 for n in sizes)


class Patches(NamedTuple):
    """A batch's images or latents, as their stem cuts them."""

    stem: Stem
    rows: int

    def rows_at(self, place: Place, matmul: Matmul) -> float:
        """Return the rows that are left for a later layer. The result leans high.

        Strides alone miss upsampling, and count a shortcut's stride twice. So a layer also has at
        least the rows of the usual pyramid, which halves both sides when it doubles its width.
        """
        by_width = (self.stem.width / max(1, matmul.narrow)) ** 2
        return self.rows * min(1, max(by_width, self.stem.place.stride / place.stride))


def stride_of(module: nn.Module) -> int:
    """Return how many rows of the module's input make one row of its result."""
    if isinstance(module, _CONVOLUTIONS):
        return math.prod(module.stride)
    if dimensions := _POOLS.get(type(module)):
        stride: int | Sequence[int] = vars(module)["stride"]
        return stride**dimensions if isinstance(stride, int) else math.prod(stride)
    return 4 if type(module).__name__.endswith("PatchMerging") else 1  # as in Swin


def find_places(model: nn.Module) -> dict[nn.Module, Place]:
    """Return the place of each module."""
    places, stride = {}, 1
    for name, module in model.named_modules():
        places[module] = Place(tuple(name.split(".")), stride)
        stride *= stride_of(module)
    return places


def find_stems(places: dict[nn.Module, Place], may_be_linear: Container[nn.Module]) -> list[Stem]:
    """Return the layers that could be stems, the likeliest first.

    Those are the convolutions in order, and then the linear layers from the narrowest input up.
    """
    convolutions, linears = [], []
    for module, place in places.items():
        if isinstance(module, _CONVOLUTIONS):
            channels, stride = module.in_channels, stride_of(module)
            after = place._replace(stride=place.stride * stride)
            convolutions.append(Stem(after, channels, channels * stride, module.out_channels))
        elif isinstance(module, nn.Linear) and module in may_be_linear:
            linears.append(Stem(place, 0, module.in_features, module.out_features))
    stems = convolutions + sorted(linears, key=lambda stem: stem.patch_numel)
    return [stem for stem in stems if stem.patch_numel]


def find_patches(stems: Sequence[Stem], inputs: Sequence[Tensor]) -> Patches | None:
    """Return the input that makes the largest result of a stem, if any input has one."""
    found = []
    for x in (x for x in inputs if not x.is_nested and x.is_floating_point() and x.numel()):
        if stem := next((stem for stem in stems if stem.takes(x)), None):
            found.append(Patches(stem, x.numel() // stem.patch_numel))
    return max(found, key=lambda each: each.rows * each.stem.width, default=None)
