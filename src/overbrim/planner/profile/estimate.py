"""Estimate the ``Profile`` of a batch from the dimensions of the model's weight matrices.

Training uses it before any step has been traced, and for a batch far longer than the traced one,
where a meta run would run the user's code twice. The memory leans high, which only slows one step.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from overbrim.placement import TERMS_IN_A_SUM
from overbrim.planner.activation_profile import Block, Profile
from overbrim.planner.block_plan import is_long
from overbrim.planner.profile.costs import BACKWARD_RATIO, CostModel
from overbrim.planner.profile.widths import SAVED, Matmul, find_matmuls, matmuls_in, total_width

# At the peak of a block's backward, this many tensors as wide as each of its matmuls are alive.
_LIVE_IN_BACKWARD = 5
# For a tiled block, counted in tensors of its input's size: those saved, and those at that peak.
_TILED_SAVED, _TILED_LIVE_IN_BACKWARD = 8, 14
# A fused loss holds this many tensors of the output layer's size, and of its input's size.
_FUSED_WEIGHTS, _FUSED_INPUTS = 5, 8
# Without gradients, a block holds this many tensors as wide as its widest matmul, and as its input.
_LIVE_WIDE, _LIVE_INPUTS = 3, 8


class ActivationEstimator:
    """Knows a model's sizes for one row (a token or a feature vector), and scales them to a batch.

    It holds no reference to the model.

    Args:
        blocks: The model's repeated blocks.
        itemsize: That of the working dtype.
        in_fp32: The parameters that work in fp32. An embedding among them makes the residual
            stream fp32, while the matmuls' results keep ``itemsize``.
        loss_bytes_per_logit: What a loss over whole logits holds, beside the logits.
        fuses_loss: The model computes its own loss without whole logits.
        routed_stacks: The stacks of experts that Overbrim's own operators multiply by.
    """

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[nn.Module],
        itemsize: int,
        in_fp32: Iterable[Tensor],
        loss_bytes_per_logit: int,
        *,
        fuses_loss: bool,
        routed_stacks: Iterable[Tensor],
    ) -> None:
        self._itemsize, self._fuses_loss = itemsize, fuses_loss
        self._bytes_per_logit = itemsize + loss_bytes_per_logit
        tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
        embeddings = {id(param) for table in tables for param in table.parameters()}
        self.stream_itemsize = itemsize if embeddings.isdisjoint(map(id, in_fp32)) else 4
        self._takes_tokens = bool(tables)

        found = find_matmuls(model)
        # The matmuls of a module's own weights, and those of all the modules in it.
        self._own = weakref.WeakKeyDictionary(found)
        self._whole = weakref.WeakKeyDictionary[nn.Module, list[Matmul]]()
        self._blocks = [matmuls_in(block) for block in blocks]
        self._widths = [total_width(matmuls) for matmuls in self._blocks]
        self._input_widths = [max([0, *(m.narrow for m in each)]) for each in self._blocks]
        inside = {module for block in blocks for module in block.modules()}
        self._outside = [m for module, own in found.items() if module not in inside for m in own]
        layers = (each for each in self._outside if not each.is_adapter)
        self._head = max(layers, key=lambda each: each.wide, default=Matmul(0, 0, 0))
        layers = (each for own in found.values() for each in own if not each.is_adapter)
        self._features = {size for each in layers for size in (each.wide, each.narrow)}
        # Tiles shrink a block unless it has a convolution, or experts that run their own code.
        weights = (p for block in blocks for p in block.parameters() if p.dim() > 2)
        self._tiles_well = set(map(id, weights)) <= set(map(id, routed_stacks))
        self.sees_all_tokens = (
            self._takes_tokens
            and len(set(map(type, blocks))) == 1
            and not getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        )
        # Reliable: backward passes through all those blocks too.
        self.is_reliable = self.sees_all_tokens and any(
            param.requires_grad for param in blocks[0].parameters()
        )

    @property
    def head(self) -> Matmul:
        """The widest matmul outside the blocks, which in a language model makes the logits."""
        return self._head

    def without_gradients(self, rows: int, untiled_limit_bytes: float) -> tuple[int, int]:
        """Return a low and a high estimate of the activations of a forward, less its logits."""
        input_bytes = max(self._input_widths, default=0) * rows * self.stream_itemsize
        widest = max((m.wide * m.uses for each in self._blocks for m in each), default=0)
        wide_bytes = int(_LIVE_WIDE * widest * rows * self._itemsize)
        if self._tiles_well and is_long(rows) and self.saved_bytes(rows) > untiled_limit_bytes:
            wide_bytes //= TERMS_IN_A_SUM
        return 2 * input_bytes, _LIVE_INPUTS * input_bytes + wide_bytes

    def saved_bytes(self, rows: int) -> int:
        """Return what the largest block would save untiled, as ``saved_bytes_per_row`` counts."""
        return SAVED * max(self._widths, default=0) * rows * self.stream_itemsize

    def for_rows(self, rows: int, *, labelled: bool, tiled: bool = False) -> Profile:
        """Return a batch's memory, with no times. ``labelled``: the model computes its own loss."""
        unit = rows * self._itemsize
        inputs = [width * rows * self.stream_itemsize for width in self._input_widths]
        saved = [SAVED * width * unit for width in self._widths]
        input_bytes = max(inputs, default=0)
        block_bytes = _LIVE_IN_BACKWARD * max(self._widths, default=0) * unit
        if tiled and self._tiles_well:
            saved = [_TILED_SAVED * nbytes for nbytes in inputs]
            block_bytes = _TILED_LIVE_IN_BACKWARD * input_bytes + block_bytes // TERMS_IN_A_SUM
        loss_bytes = self._head.wide * rows * self._bytes_per_logit
        if labelled and self._fuses_loss:
            weights_bytes = _FUSED_WEIGHTS * self._head.numel * self._itemsize
            loss_bytes = min(loss_bytes, weights_bytes + _FUSED_INPUTS * input_bytes)
        # Whatever is offloaded, one block's backward or the loss must fit.
        floor_bytes = max(block_bytes, loss_bytes)
        other_width = total_width(self._outside) - self._head.wide
        return Profile(
            base_bytes=sum(inputs) + SAVED * other_width * unit + floor_bytes,
            floor_bytes=floor_bytes,
            blocks=tuple(Block(*sizes, 0) for sizes in zip(saved, inputs, strict=True)),
        )

    def timed(self, profile: Profile, costs: CostModel, rows: int, length: int) -> Profile:
        """Add times to a result of ``for_rows``, for sequences of ``length`` tokens."""
        times = [
            costs.forward_seconds(matmuls, rows, length, self._itemsize)
            for matmuls in (*self._blocks, self._outside)
        ]
        pairs = zip(profile.blocks, times, strict=False)
        return replace(
            profile,
            blocks=tuple(replace(block, forward_seconds=seconds) for block, seconds in pairs),
            forward_seconds=sum(times),
            backward_seconds=BACKWARD_RATIO * sum(times),
        )

    def call_seconds(
        self, module: nn.Module, x: Tensor, costs: CostModel, longest: float, *, whole: bool
    ) -> float:
        """Return the time of a module's call on ``x``, with its submodules' work if ``whole``.

        Attention is taken to span at most ``longest`` tokens, since rows may be packed.
        """
        if not whole:  # An expert that is a module is given only the rows routed to it.
            matmuls = [m._replace(uses=max(1, m.uses)) for m in self._own.get(module, ())]
        elif module in self._whole:
            matmuls = self._whole[module]
        else:
            matmuls = self._whole[module] = matmuls_in(module)
        length = min(x.size(-2), longest) if x.dim() > 2 else 0
        return costs.forward_seconds(matmuls, x.numel() // x.size(-1), length, self._itemsize)

    def batch_shape(self, inputs: Sequence[Tensor]) -> tuple[int, int]:
        """Return the number of rows in the model's inputs, and the length of a sequence."""
        dense = (x for x in inputs if not x.is_nested and x.numel() and 1 <= x.dim() <= 3)
        rows, length = max(((self._rows(x), x.size(-1)) for x in dense), default=(0, 1))
        return rows, length if rows % length == 0 else rows

    def _rows(self, x: Tensor) -> int:
        """Count the tokens or feature vectors in one input. Masks, images and sound count none."""
        if x.is_floating_point():
            return x.numel() // x.size(-1) * (x.size(-1) in self._features)
        are_tokens = self._takes_tokens and x.dim() < 3 and x.dtype in (torch.int32, torch.int64)
        return x.numel() * are_tokens
