"""Give fused attention to models with sinks, which SDPA lacks and which so default to eager code.

Transformers has no registry entry for "eager": each model's file passes a function of its own. That
function is wrapped, and only in files whose attention has sinks. The wrapper follows the type of
its mask, so it changes nothing for a model that was not prepared.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from overbrim.ops.attention import masks, observers
from overbrim.ops.attention.sequences import Sequences, additive, attend, dense_mask
from overbrim.ops.decoding.step import StepMask

wrappers: set[Callable[..., Any]] = set()


def wrap_eager(model: Any) -> bool:
    """Wrap the model's eager function if it has sinks and is stock. Return if it is wrapped."""
    file = masks.support(model.config.__class__).file_with_sinks
    names = vars(sys.modules[file]) if file else {}
    if observers.is_stock(stock := names.get(observers.EAGER)):
        names[observers.EAGER] = _taking_sequences(stock)
        wrappers.add(names[observers.EAGER])
    return names.get(observers.EAGER) in wrappers


def is_fused(module: nn.Module) -> bool:
    """Return whether this is an eager attention module whose function is wrapped."""
    name = getattr(getattr(module, "config", None), "_attn_implementation", None)
    return name == "eager" and observers.attention_function(module) in wrappers


def withheld_positions(config: Any) -> Tensor | None:
    """Return the positions of the forward whose mask the caller preprocesses, for gpt-oss.

    Under Transformers 5.17 it does not give them to its masks, which so join packed sequences.
    """
    if torch.compiler.is_compiling() or config.model_type != "gpt_oss":
        return None
    return observers.forward_variables(sys._getframe(2)).get("position_ids")


def _taking_sequences(stock: Any) -> Callable[..., Any]:
    @functools.wraps(stock)
    def eager(
        module: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Any,
        *args: Any,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if isinstance(attention_mask, Sequences):
            if not args and can_fuse(module, attention_mask, options):
                return attend_with_sinks(attention_mask, query, key, value, options), None
            mask = dense_mask(attention_mask, query.size(0), query.size(2))
            attention_mask = additive(mask, query.dtype)
        elif attention_mask.__class__ is StepMask and not (args or module.config.output_attentions):
            return attention_mask.attend(query, key, value, options, sinks=True)
        return stock(module, query, key, value, attention_mask, *args, **options)

    return eager


def has_any(options: dict[str, Any], names: tuple[str, ...]) -> bool:
    """Return whether any of these options is given."""
    # If a generator captured ``options``, torch 2.11 would guard on all, such as the window.
    given = list(map(options.get, names))
    return any(value is not None for value in given)


def can_fuse(module: Any, sequences: Sequences, options: dict[str, Any]) -> bool:
    """Return whether a call needs nothing that only the model's eager function gives."""
    return not (
        options.get("dropout")
        or options.get("output_attentions")
        or module.config.output_attentions
        or has_any(options, ("sinks", "softcap", "position_bias"))
        # With no sink, eager code spreads a query that has no key over its whole row.
        or (options.get("s_aux") is None and sequences.unpadded is not None)
    )


def attend_with_sinks(
    sequences: Sequences, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]
) -> Tensor:
    """The tensors and ``options`` are as Transformers gives them to an attention function."""
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    scale, sinks = options.get("scaling"), options.get("s_aux")
    return attend(sequences, query, key, value, scale, sinks, eager=True).contiguous()
