"""Plug attention without a dense mask into Transformers, by name or in place of stock code.

Note [The mask carries the choice]
The mask function chooses once for each forward: it returns ``Sequences`` or the stock mask. The
attention function follows the type of the mask that it gets, and the model keeps its config.
A recomputed layer is given its forward's mask again, so it takes the same path, whatever other
forwards have run since.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.errors import Unsupported
from overbrim.ops.attention import masks, observers, packing, sinks
from overbrim.ops.attention.sequences import Sequences, additive, attend, dense_mask, is_traceable
from overbrim.ops.decoding.step import Step, StepMask
from overbrim.platform.torch_private import compiler, internals

# An attribute of each model that may leave SDPA's mask out: whether it may for short rows too.
# Copies of the model, such as a forecast's, keep the attribute and so choose alike.
_AT_ANY_LENGTH = "_overbrim_varlen_at_any_length"
# Arguments of an attention function that only the model's eager function applies.
_EAGER_ONLY = ("s_aux", "sinks", "softcap")
# Transformers' own functions, saved once: the user may later patch in a caller of ours.
_stock: dict[str, Any] = {}


@functools.cache
def register() -> None:
    """Make ``attn_implementation="varlen"`` valid."""
    from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    _stock.update(attention=sdpa_attention_forward, mask=masking_utils.sdpa_mask)
    _stock.update(eager_mask=masking_utils.eager_mask)
    for each in (_has_sdpa, _has_sinks):  # As a decorator it would load Dynamo early.
        torch.compiler.assume_constant_result(each)
    AttentionInterface.register(packing.NAME, _named_attention)
    AttentionMaskInterface.register(packing.NAME, _named_mask)
    packing.install()


def use_where_possible(model: nn.Module, *, any_length: bool = True) -> None:
    """Let the model's Transformers parts skip the dense mask where no user code can tell.

    Without ``any_length``, most models do so only for long rows. Results stay those of stock code.
    """
    for part in packing.pretrained_parts(model):
        vars(part)[_AT_ANY_LENGTH] = any_length or vars(part).get(_AT_ANY_LENGTH, False)
        _wrap_sdpa()
        if sinks.wrap_eager(part):
            _wrap_eager_mask()


def use_for_packing(model: Any) -> None:
    """As ``use_where_possible``, but separate packed sequences even if stock gpt-oss would not."""
    use_where_possible(model)
    if _has_sinks(model.config.__class__) and model.config._attn_implementation == "eager":
        model.set_attn_implementation(packing.NAME)


def _wrap_sdpa() -> None:
    """Put our two functions in front of the stock "sdpa" ones, unless the user replaced either."""
    from transformers import AttentionInterface, AttentionMaskInterface

    register()
    registered = AttentionInterface()["sdpa"], AttentionMaskInterface()["sdpa"]
    stock = _stock["attention"], _stock["mask"]
    if registered == stock and all(map(observers.is_stock, stock)):
        AttentionInterface.register("sdpa", _sdpa_attention)
        AttentionMaskInterface.register("sdpa", _sdpa_mask)


def _wrap_eager_mask() -> None:
    from transformers import AttentionMaskInterface

    registered = AttentionMaskInterface()["eager"]
    if registered is _stock["eager_mask"] and observers.is_stock(registered):
        AttentionMaskInterface.register("eager", _eager_mask)


def _eager_mask(*args: Any, **options: Any) -> Any:
    """Stock eager code's mask function, unless a model with sinks may have ``Sequences``."""
    stock = _stock["eager_mask"]
    if args or torch.compiler.is_compiling() or not _has_sinks(options.get("config").__class__):
        return stock(*args, **options)
    if isinstance(step := options.get("attention_mask"), Step):
        return masks.as_step_mask(step, options)
    caller = observers.forward_variables(sys._getframe(1))
    return _unobserved_sequences(caller, options, sinks.wrappers) or stock(**options)


def _sdpa_mask(*args: Any, **options: Any) -> Any:
    """Stock SDPA's mask function, unless the calling model may have ``Sequences`` in this call."""
    if args or torch.compiler.is_compiling():
        return _stock["mask"](*args, **options)
    if isinstance(step := options.get("attention_mask"), Step):
        return masks.as_step_mask(step, options)
    caller = observers.forward_variables(sys._getframe(1))
    return _unobserved_sequences(caller, options, [_sdpa_attention]) or _stock["mask"](**options)


def _unobserved_sequences(
    caller: dict[str, Any], options: dict[str, Any], ours: Container[Any]
) -> Sequences | None:
    """Return what can replace a mask, if no user code would see it.

    ``caller`` has the variables of the ``forward`` that asks for the mask.
    """
    model: Any = caller.get("self")
    if (any_length := getattr(model, _AT_ANY_LENGTH, None)) is None or compiler.is_transformed():
        return None
    # The two configs differ where a multimodal model builds its language model's mask.
    outer, code = (masks.support(each.__class__) for each in (model.config, options["config"]))
    if code.sdpa and _depends_on_no_mask(caller):
        code = code._replace(at_any_length=False)
    is_wanted = any_length or code.at_any_length or options.get("q_length", 0) >= masks.LONG_ROW
    if not (is_wanted and outer.takes_sequences and code.takes_sequences):
        return None
    if (sequences := masks.as_sequences(options, code)) is None:
        return None
    receivers = list(observers.mask_receivers(model))
    if not is_traceable(sequences) and any(map(internals.is_compiled, receivers)):
        return None  # It would break a graph of the user's.
    return sequences if observers.are_unobserved(receivers, ours) else None


def _depends_on_no_mask(caller: dict[str, Any]) -> bool:
    """Return whether Gemma 4 would act otherwise if a mask that SDPA leaves out were not None.

    It would drop the tokens before ``logits_to_keep``, or meet the user's keys of another length.
    """
    given = {**caller.get("kwargs", {}), **caller}
    kept = given.get("logits_to_keep")
    return (isinstance(kept, int) and kept > 0) or given.get("shared_kv_states") is not None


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
        if not (needs_stock or sinks.has_any(options, (*_EAGER_ONLY, "position_bias"))):
            query, key, value = (x.transpose(1, 2) for x in (query, key, value))
            output = attend(attention_mask, query, key, value, options.get("scaling"))
            return output.contiguous(), None
        attention_mask = dense_mask(attention_mask, query.size(0), query.size(2))
    elif attention_mask.__class__ is StepMask and not args:
        return attention_mask.attend(query, key, value, options, sinks=False)
    return _stock["attention"](module, query, key, value, attention_mask, *args, **options)


def _named_mask(*, config: Any = None, **options: Any) -> Any:
    """The mask function of "varlen": ``Sequences`` where the model takes them, or a stock mask."""
    code, options = masks.support(config.__class__), options | {"config": config}
    if isinstance(step := options.get("attention_mask"), Step):
        return masks.as_step_mask(step, options)
    if code.needs_sdpa:
        packing.move_to_sdpa(config)  # Before any layer reads the setting.
        caller = observers.forward_variables(sys._getframe(1))
        sequences = _unobserved_sequences(caller, options, [_sdpa_attention])
    else:
        sequences = masks.as_sequences(options, code) if code.takes_sequences else None
    return sequences or _stock["mask" if code.sdpa else "eager_mask"](**options)


def _named_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """The attention function of "varlen". What SDPA would drop goes to the model's eager code."""
    mask, length = attention_mask, query.size(2)
    config_class = getattr(module, "config", None).__class__
    has_sinks, is_maskless = _has_sinks(config_class), isinstance(mask, Sequences)
    if mask.__class__ is StepMask and (has_sinks or _has_sdpa(config_class)):
        return mask.attend(query, key, value, options, sinks=has_sinks)
    if has_sinks and is_maskless and sinks.can_fuse(module, mask, options):
        return sinks.attend_with_sinks(mask, query, key, value, options), None
    sdpa = not has_sinks and (is_maskless or _has_sdpa(config_class))
    if sdpa and not sinks.has_any(options, _EAGER_ONLY):
        return _sdpa_attention(module, query, key, value, mask, **options)
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if is_maskless:
        mask = dense_mask(mask, query.size(0), length)
    elif mask is None and sdpa and causal and length > 1:  # SDPA's way to say "causal".
        mask = query.new_ones(1, 1, length, key.size(2), dtype=torch.bool).tril()
    if mask is not None and mask.dtype == torch.bool:
        mask = additive(mask, query.dtype)
    for cls in type(module).__mro__:
        if eager := getattr(sys.modules.get(cls.__module__), observers.EAGER, None):
            return eager(module, query, key, value, mask, **options)
    raise Unsupported(
        f'{type(module).__name__} needs eager attention, whose function "varlen" cannot find. '
        'Load the model with attn_implementation="eager".'
    )


def _has_sdpa(config_class: type) -> bool:
    """Compiled blocks take this as a constant, since Dynamo cannot trace the look-up."""
    return masks.support(config_class).sdpa


def _has_sinks(config_class: type) -> bool:
    return masks.support(config_class).file_with_sinks is not None
