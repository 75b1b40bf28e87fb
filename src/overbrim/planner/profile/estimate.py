"""Estimate the ``Profile`` of a batch from the dimensions of the model's weight matrices.

Training uses it before any step has been traced, and for a batch far longer than the traced one,
where a meta run would run the user's code twice. The memory leans high, which only slows one step.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from overbrim.placement import TERMS_IN_A_SUM
from overbrim.planner.activation_profile import Block, Profile
from overbrim.planner.block_plan import is_long
from overbrim.planner.profile.costs import BACKWARD_RATIO, CostModel
from overbrim.planner.profile.media import (
    Patches,
    Place,
    find_patches,
    find_places,
    find_stems,
    stride_of,
)
from overbrim.planner.profile.widths import (
    SAVED,
    Matmul,
    find_matmuls,
    matmuls_in,
    token_width,
    total_width,
)

# At the peak of a block's backward, this many tensors as wide as each of its matmuls are alive.
_LIVE_IN_BACKWARD = 5
# For a tiled block, counted in tensors of its input's size: those saved, and those at that peak.
_TILED_SAVED, _TILED_LIVE_IN_BACKWARD = 8, 14
# A fused loss holds this many tensors of the output layer's size, and of its input's size.
_FUSED_WEIGHTS, _FUSED_INPUTS = 5, 8
# Without gradients, a block holds this many tensors as wide as its widest matmul, and as its input.
_LIVE_WIDE, _LIVE_INPUTS = 3, 8


class Media(NamedTuple):
    """What a batch holds beside its largest input of tokens or feature vectors."""

    patches: Patches | None = None
    text_rows: int | None = None  # of a text that conditions them; None if it is that input


NO_MEDIA = Media()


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
        self._widths = [token_width(matmuls) for matmuls in self._blocks]
        self._input_widths = [max([0, *(m.narrow for m in each)]) for each in self._blocks]
        inside = {module for block in blocks for module in block.modules()}
        places = find_places(model)
        self._block_places = [places[block] for block in blocks]
        self._outside = [(places[at], m) for at in found if at not in inside for m in found[at]]
        layers = [m for own in found.values() for m in own if not (m.is_adapter or m.is_spatial)]
        self._features = {size for each in layers for size in (each.wide, each.narrow)}
        heads = (m for _, m in self._outside if m.uses and not (m.is_adapter or m.is_spatial))
        self._head = max(heads, key=lambda each: each.wide, default=Matmul(0, 0, 0))

        outer_tables = (table for table in tables if table not in inside)
        table = max(outer_tables, key=lambda each: each.num_embeddings, default=None)
        self._table_place = None if table is None else places[table]
        # Beside tokens, a 4-D input that no convolution takes is an attention mask.
        plain = {at for at, own in found.items() if own and not (own[0].is_adapter or at in inside)}
        self._stems = find_stems(places, plain if table is None else ())
        is_conditioned = any(each.sees_text or not each.uses for each in layers)
        self._mixes_inputs = is_conditioned or any(stem.channels for stem in self._stems)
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

    def _rows_of(self, matmul: Matmul, place: Place, rows: int, media: Media) -> float:
        """Return the rows that reach a matmul, before any routing among experts.

        A layer that is nearer to the stem than to the tokens' embedding is in a vision tower, and
        one that is nearer to the embedding is in a language model. Any other sees both inputs.
        """
        patches, text_rows = media
        if matmul.sees_text:
            return rows if text_rows is None else text_rows
        if patches is None:
            return rows + (text_rows or 0)
        to_table = place.common_depth(self._table_place) if self._table_place else 0
        to_stem = place.common_depth(patches.stem.place)
        seen = patches.rows_at(place, matmul) if to_stem >= to_table else 0
        return seen + (rows if to_stem <= to_table else 0)

    def _numel(self, matmuls: Iterable[Matmul], place: Place, rows: int, media: Media) -> int:
        """Sum each matmul's width times its rows."""
        return total_width(
            each._replace(uses=each.uses * self._rows_of(each, place, rows, media))
            for each in matmuls
        )

    def _numels(self, rows: int, media: Media) -> tuple[list[int], int]:
        """Return that sum for each block, and for all other layers but the head."""
        pairs = zip(self._blocks, self._block_places, strict=True)
        others = ((place, each) for place, each in self._outside if each is not self._head)
        return (
            [self._numel(matmuls, place, rows, media) for matmuls, place in pairs],
            sum(self._numel([each], place, rows, media) for place, each in others),
        )

    def _input_numels(self, rows: int, media: Media) -> list[int]:
        """Return the size of each block's input: that of its widest matmul's narrower side."""
        return [
            int(max([0, *(m.narrow * self._rows_of(m, place, rows, media) for m in matmuls)]))
            for matmuls, place in zip(self._blocks, self._block_places, strict=True)
        ]

    def for_rows(
        self, rows: int, *, labelled: bool, tiled: bool = False, media: Media = NO_MEDIA
    ) -> Profile:
        """Return a batch's memory, with no times. ``labelled``: the model computes its own loss."""
        numels, other_numel = self._numels(rows, media)
        inputs = [numel * self.stream_itemsize for numel in self._input_numels(rows, media)]
        saved = [SAVED * numel * self._itemsize for numel in numels]
        input_bytes = max(inputs, default=0)
        block_bytes = _LIVE_IN_BACKWARD * max(numels, default=0) * self._itemsize
        if tiled and self._tiles_well:
            saved = [_TILED_SAVED * nbytes for nbytes in inputs]
            block_bytes = _TILED_LIVE_IN_BACKWARD * input_bytes + block_bytes // TERMS_IN_A_SUM
        loss_bytes = self._head.wide * rows * self._bytes_per_logit
        if labelled and self._fuses_loss:
            weights_bytes = _FUSED_WEIGHTS * self._head.numel * self._itemsize
            loss_bytes = min(loss_bytes, weights_bytes + _FUSED_INPUTS * input_bytes)
        # Whatever is offloaded, one block's backward or the loss must fit.
        floor_bytes = max(block_bytes, loss_bytes)
        return Profile(
            base_bytes=sum(inputs) + SAVED * other_numel * self._itemsize + floor_bytes,
            floor_bytes=floor_bytes,
            blocks=tuple(Block(*sizes, 0) for sizes in zip(saved, inputs, strict=True)),
        )

    def timed(self, profile: Profile, costs: CostModel, rows: int, length: int) -> Profile:
        """Add times to a result of ``for_rows``, for sequences of ``length`` tokens."""
        times = [
            costs.forward_seconds(matmuls, rows, length, self._itemsize)
            for matmuls in (*self._blocks, [each for _, each in self._outside])
        ]
        pairs = zip(profile.blocks, times, strict=False)
        return replace(
            profile,
            blocks=tuple(replace(block, forward_seconds=seconds) for block, seconds in pairs),
            forward_seconds=sum(times),
            backward_seconds=BACKWARD_RATIO * sum(times),
        )

    def call_seconds(
        self,
        module: nn.Module,
        x: Tensor,
        costs: CostModel,
        *,
        whole: bool,
        longest: float,
        text_rows: int,
        frozen_share: float,
    ) -> tuple[float, float]:
        """Return the time of a module's forward on ``x``, and of its backward.

        Args:
            whole: Count its submodules' work too.
            longest: The most tokens that attention spans, since rows may be packed.
            text_rows: The batch's text, for submodules that see it in place of ``x``.
            frozen_share: The share of the model's weights that get no gradient.
        """
        if not whole:  # An expert that is a module is given only the rows routed to it.
            matmuls = [m._replace(uses=max(1, m.uses)) for m in self._own.get(module, ())]
        elif module in self._whole:
            matmuls = self._whole[module]
        else:
            matmuls = self._whole[module] = matmuls_in(module)
        rows, length = x.numel() // x.size(-1), min(x.size(-2), longest) if x.dim() > 2 else 0
        if x.dim() > 3 and any(each.is_spatial for each in matmuls):
            rows = max(1, x.numel() // x.size(1) // stride_of(module))
            length = rows // len(x)
        if whole and text_rows:
            matmuls = [
                m._replace(uses=m.uses * text_rows / rows) if m.sees_text else m for m in matmuls
            ]
        forward = costs.forward_seconds(matmuls, rows, length, self._itemsize)
        # Without weight gradients, all but attention takes as long in backward as in forward.
        frozen = (m._replace(after_attention=None) for m in matmuls if not m.is_adapter)
        spared = frozen_share and costs.forward_seconds(frozen, rows, length, self._itemsize)
        return forward, BACKWARD_RATIO * forward - frozen_share * spared

    def media(self, inputs: Sequence[Tensor]) -> Media:
        """Find the images, video or latents among the model's inputs, and the text beside them."""
        if patches := find_patches(self._stems, inputs):
            return Media(patches)
        # Packed latents are the longest sequence of feature vectors, and their text is the next.
        sequences = (x for x in inputs if not x.is_nested and x.numel() and x.dim() == 3)
        counts = sorted(map(self._rows, sequences)) if self._mixes_inputs else []
        return Media(text_rows=counts[-2]) if counts[1:] and counts[-2] else NO_MEDIA

    def batch_size(self, inputs: Sequence[Tensor], rows: int, media: Media) -> int:
        """Return a number that grows with the batch as its activations do.

        The inputs' elements alone would mislead for images with text: Flux's text has eight times
        the elements of its latents, and an eighth of their activations.
        """
        size = sum(x.numel() for x in inputs)
        if not self._mixes_inputs:
            return size
        numels, other_numel = self._numels(rows, media)
        return size + sum(numels) + other_numel

    def batch_shape(self, inputs: Sequence[Tensor]) -> tuple[int, int]:
        """Return the number of rows in the model's inputs, and the length of a sequence."""
        dense = (x for x in inputs if not x.is_nested and x.numel() and 1 <= x.dim() <= 3)
        rows, length = max(((self._rows(x), x.size(-1)) for x in dense), default=(0, 1))
        return rows, length if rows % length == 0 else rows

    def _rows(self, x: Tensor) -> int:
        """Count the tokens or feature vectors in one input. Masks and images count none."""
        if x.is_floating_point():
            return x.numel() // x.size(-1) * (x.size(-1) in self._features)
        are_tokens = self._takes_tokens and x.dim() < 3 and x.dtype in (torch.int32, torch.int64)
        return x.numel() * are_tokens
