"""Guess the ``Profile`` of a batch from the widths of the model's matrices.

It serves before anything has been traced, and for a batch far longer than the traced one: a meta
run would run the user's code twice. The guess leans high, which only slows that step.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from overbrim.blocks.search import find_blocks
from overbrim.ops.sliced_loss import WHOLE_BYTES_PER_LOGIT, SlicedLoss
from overbrim.placement import TERMS_IN_A_SUM
from overbrim.planner.activation_profile import Block, Profile
from overbrim.planner.profile.widths import SAVED, matrices

# Tensors as wide as a matrix that are alive at the peak of a block's backward.
_AT_WORK = 5
# In a tiled block, tensors of its input's size: those saved, and those alive at that peak.
_TILED_SAVED, _TILED_AT_WORK = 8, 14
# A fused loss holds tensors of its weight's size, and of its input's.
_FUSED_WEIGHTS, _FUSED_INPUTS = 5, 8


class ActivationEstimator:
    """Knows the sizes for one row (a token or a feature vector), and scales them to a batch.

    ``in_fp32`` lists the parameters that work in fp32. An embedding among them makes the residual
    stream fp32, while the matmuls' results keep ``itemsize``.
    """

    def __init__(self, model: nn.Module, itemsize: int, in_fp32: Iterable[Tensor] = ()) -> None:
        found, self._itemsize = find_blocks(model), itemsize
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        embeddings = {id(param) for table in tables for param in table.parameters()}
        self._stream_itemsize = itemsize if embeddings.isdisjoint(map(id, in_fp32)) else 4
        inside = {module for block in found for module in block.modules()}
        shapes = [list(matrices(block.modules())) for block in found]
        self._widths = [sum(map(max, sides)) for sides in shapes]
        self._inputs = [max(map(min, sides), default=0) for sides in shapes]
        self._numels = [sum(map(torch.Size.numel, sides)) for sides in shapes]
        outside = sorted(matrices(set(model.modules()) - inside), key=max)
        self._head = outside.pop() if outside else torch.Size([0, 0])
        self._other_widths = sum(map(max, outside))
        self._features = {size for matrix in matrices(model.modules()) for size in matrix}
        self._takes_tokens = bool(tables)
        self._is_dense = all(p.dim() < 3 for block in found for p in block.parameters())
        losses = (vars(module).get("_loss_function") for module in model.modules())
        self._fuses = any(isinstance(loss, SlicedLoss) and loss.fused for loss in losses)
        # Then every block sees every token, and backward passes through them all.
        self.is_reliable = (
            self._takes_tokens
            and len(set(map(type, found))) == 1
            and not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
            and any(param.requires_grad for param in found[0].parameters())
        )

    def profile(self, inputs: Sequence[Tensor], *, labelled: bool = False) -> Profile:
        """Return the profile of a forward on these inputs. It has sizes, and no times."""
        return self.for_rows(self.rows(inputs), labelled=labelled)

    def saved_bytes(self, rows: int) -> int:
        """Return what the largest block would save untiled, as ``Tiling`` counts it."""
        return SAVED * max(self._widths, default=0) * rows * self._stream_itemsize

    def for_rows(self, rows: int, *, labelled: bool, tiled: bool = False) -> Profile:
        """``labelled``: the model computes its own loss."""
        unit = rows * self._itemsize
        inputs = [width * rows * self._stream_itemsize for width in self._inputs]
        saved = [SAVED * width * unit for width in self._widths]
        input_bytes, block_bytes = max([0, *inputs]), _AT_WORK * max([0, *self._widths]) * unit
        if tiled and self._is_dense:
            saved = [_TILED_SAVED * nbytes for nbytes in inputs]
            block_bytes = _TILED_AT_WORK * input_bytes + block_bytes // TERMS_IN_A_SUM
        loss_bytes = max(self._head) * rows * (self._itemsize + WHOLE_BYTES_PER_LOGIT)
        if labelled and self._fuses:
            weights_bytes = _FUSED_WEIGHTS * self._head.numel() * self._itemsize
            loss_bytes = min(loss_bytes, weights_bytes + _FUSED_INPUTS * input_bytes)
        # Whatever is offloaded, one block's backward or the loss must fit.
        floor_bytes = max(block_bytes, loss_bytes)
        return Profile(
            base_bytes=sum(inputs) + SAVED * self._other_widths * unit + floor_bytes,
            floor_bytes=floor_bytes,
            blocks=tuple(Block(*sizes, 0) for sizes in zip(saved, inputs, strict=True)),
            forward_seconds=0,
            backward_seconds=0,
        )

    def timed(self, profile: Profile, rows: int, flops_per_second: float) -> Profile:
        """Add the times of the blocks' products."""
        times = [2 * numel * rows / flops_per_second for numel in self._numels]
        pairs = zip(profile.blocks, times, strict=True)
        blocks = tuple(replace(block, forward_seconds=seconds) for block, seconds in pairs)
        total = sum(times)
        return replace(profile, blocks=blocks, forward_seconds=total, backward_seconds=2 * total)

    def rows(self, inputs: Sequence[Tensor]) -> int:
        return max(map(self._rows, inputs), default=0)

    def _rows(self, x: Tensor) -> int:
        """Only tokens and feature vectors are understood: masks, images and sound count none."""
        if x.is_nested or not x.numel() or not 1 <= x.dim() <= 3:
            return 0
        if x.is_floating_point():
            return x.numel() // x.size(-1) * (x.size(-1) in self._features)
        are_tokens = self._takes_tokens and x.dim() < 3 and x.dtype in (torch.int32, torch.int64)
        return x.numel() * are_tokens
