"""Plug attention without a dense mask into Transformers, by name or in place of SDPA.

Note [The mask carries the choice]
The mask function chooses once for each forward: it returns ``Sequences`` or the stock mask. The
attention function follows the type of the mask that it gets, and a model on SDPA keeps its config.
A recomputed layer is given its forward's mask again, so it takes the same path, whatever other
forwards have run since.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.errors import Unsupported
from overbrim.ops.attention import masks, observers, packing
from overbrim.ops.attention.sequences import Sequences, attend, dense_mask
from overbrim.platform.torch_private import internals

# An attribute of each model that may leave SDPA's mask out: whether it may for short rows too.
# Copies of the model, such as a forecast's, keep the attribute and so choose alike.
_AT_ANY_LENGTH = "_overbrim_varlen_at_any_length"
# Arguments of an attention function that only the model's eager function applies.
_EAGER_ONLY = ("s_aux", "sinks", "softcap")
# Transformers' own SDPA functions, saved once: the user may later patch in a caller of ours.
_stock: dict[str, Any] = {}


@functools.cache
def register() -> None:
    """Make ``attn_implementation="varlen"`` valid."""
    from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    _stock.update(attention=sdpa_attention_forward, mask=masking_utils.sdpa_mask)
    torch.compiler.assume_constant_result(_has_sdpa)  # As a decorator it would load Dynamo early.
    AttentionInterface.register(packing.NAME, _named_attention)
    AttentionMaskInterface.register(packing.NAME, _named_mask)
    packing.install()


def use_where_possible(model: nn.Module, *, any_length: bool = True) -> None:
    """Let the model's Transformers parts skip SDPA's mask in calls where no user code can tell.

    Without ``any_length`` that applies only to long rows. Results stay those of stock SDPA.
    """
    for part in packing.pretrained_parts(model):
        vars(part)[_AT_ANY_LENGTH] = any_length or vars(part).get(_AT_ANY_LENGTH, False)
        _wrap_sdpa()


def _wrap_sdpa() -> None:
    """Put our two functions in front of the stock "sdpa" ones, unless the user replaced either."""
    from transformers import AttentionInterface, AttentionMaskInterface

    register()
    registered = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]
    if registered == tuple(_stock.values()) and all(map(observers.is_stock, registered)):
        AttentionInterface.register("sdpa", _sdpa_attention)
        AttentionMaskInterface.register("sdpa", _sdpa_mask)


def _sdpa_mask(*args: Any, **options: Any) -> Any:
    """Stock SDPA's mask function, unless the calling model may have ``Sequences`` in this call."""
    if args or torch.compiler.is_compiling():
        return _stock["mask"](*args, **options)
    model = observers.calling_module(sys._getframe(1))
    return _unobserved_sequences(model, options) or _stock["mask"](**options)


def _unobserved_sequences(model: Any, options: dict[str, Any]) -> Sequences | None:
    """Return what can replace the mask that ``model`` asks for, if no user code would see it."""
    any_length = getattr(model, _AT_ANY_LENGTH, None)
    if any_length is None or not (any_length or options.get("q_length", 0) >= masks.LONG_ROW):
        return None
    # The two configs differ where a multimodal model builds its language model's mask.
    if not all(masks.support(each.__class__)[1] for each in (model.config, options["config"])):
        return None
    if (sequences := masks.as_sequences(options)) is None:
        return None
    receivers = list(observers.mask_receivers(model))
    # Without the kernel, sequences are cut on the host. That would break a graph of the user's.
    in_one_graph = sequences.has_kernel and options["dtype"].itemsize == 2
    if not (in_one_graph or sequences.unpadded is not None) and any(
        internals.compiled_call(each) or internals.has_compiled_forward(each) for each in receivers
    ):
        return None
    return sequences if observers.are_unobserved(receivers, _sdpa_attention) else None


def _sdpa_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """Stock SDPA that also takes ``Sequences``. See Note [The mask carries the choice]."""
    if isinstance(attention_mask, Sequences):
        needs_stock = args or options.get("dropout") or options.get("output_attentions")
        if not (needs_stock or _has_any(options, (*_EAGER_ONLY, "position_bias"))):
            query, key, value = (x.transpose(1, 2) for x in (query, key, value))
            output = attend(attention_mask, query, key, value, options.get("scaling"))
            return output.contiguous(), None
        attention_mask = dense_mask(attention_mask, query.size(0), query.size(2))
    return _stock["attention"](module, query, key, value, attention_mask, *args, **options)


def _named_mask(*, config: Any = None, **options: Any) -> Any:
    """The mask function of "varlen": ``Sequences`` where the model takes them, or a stock mask."""
    from transformers.masking_utils import eager_mask

    sdpa, passes_on = masks.support(config.__class__)
    if sdpa and not passes_on:
        packing.move_to_sdpa(config)  # Before any layer reads the setting.
    sequences = masks.as_sequences(options) if passes_on else None
    return sequences or (_stock["mask"] if sdpa else eager_mask)(config=config, **options)


def _named_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The attention function of "varlen". What SDPA would drop goes to the model's eager code."""
    mask, length = attention_mask, query.size(2)
    sdpa = isinstance(mask, Sequences) or _has_sdpa(getattr(module, "config", None).__class__)
    if sdpa and not _has_any(options, _EAGER_ONLY):
        return _sdpa_attention(module, query, key, value, mask, **options)
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if isinstance(mask, Sequences):
        mask = dense_mask(mask, query.size(0), length)
    elif mask is None and sdpa and causal and length > 1:  # SDPA's way to say "causal".
        mask = query.new_ones(1, 1, length, key.size(2), dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:  # Eager code adds its mask to the scores.
        mask = torch.where(mask, query.new_zeros(()), torch.finfo(query.dtype).min)
    for cls in type(module).__mro__:
        if eager := getattr(sys.modules.get(cls.__module__), "eager_attention_forward", None):
            return eager(module, query, key, value, mask, **options)
    raise Unsupported(
        f'{type(module).__name__} needs eager attention, whose function "varlen" cannot find. '
        'Load the model with attn_implementation="eager".'
    )


def _has_sdpa(config_class: type) -> bool:
    """Compiled blocks take this as a constant, since Dynamo cannot trace the look-up."""
    return masks.support(config_class)[0]


def _has_any(options: dict[str, Any], names: tuple[str, ...]) -> bool:
    return any(options.get(name) is not None for name in names)
