"""``attn_implementation="varlen"``: causal attention over packed or padded records, with no mask.

Transformers describes a mask as a function. If that is built only from "causal", "same record" and
"within a window", the layers get the records' boundaries. Any other gets the stock mask and code.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overbrim.ops.attention import packing
from overbrim.ops.attention.sequences import Records, attend, dense_mask

# Where Overbrim chooses this attention, the result must stay SDPA's. So under this name, records
# end only where Transformers itself finds that they do.
IN_PLACE_OF_SDPA = "varlen_like_stock"
# Below this length a mask is small, and costs less than wider heads do.
_LEAST_PADDED = 8192
_MASKLESS_FLAGS = ("_supports_flex_attn", "_supports_flash_attn")
# Code that names flex attention's mask reads the others. Code that asks for SDPA by name would
# take another branch under ours.
_NEEDS_SDPA = re.compile(r'\bBlockMask\b|\._attn_implementation\b.*"sdpa"')
_CHANGES_SCORES = ("position_bias", "s_aux")


@functools.cache
def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for name in (packing.NAME, IN_PLACE_OF_SDPA):
        AttentionInterface.register(name, attention)
        AttentionMaskInterface.register(name, mask)
    packing.install()


@functools.cache
def _support(config_class: Any) -> tuple[bool, bool]:
    """Return whether its models can use SDPA, and whether they hand on a mask without a look."""
    if not (models := _model_classes(config_class)):
        return False, False
    module = sys.modules[models[0].__module__]
    sdpa = hasattr(module, "ALL_ATTENTION_FUNCTIONS") and all(c._supports_sdpa for c in models)
    # Flex and flash attention have no dense mask either.
    maskless = any(all(getattr(c, flag, False) for c in models) for flag in _MASKLESS_FLAGS)
    return sdpa, sdpa and maskless and not _NEEDS_SDPA.search(inspect.getsource(module))


def _model_classes(config_class: Any) -> list[Any]:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    # Some configurations have no code of their own, and some files also hold an audio model.
    if config_class in MODEL_FOR_CAUSAL_LM_MAPPING:
        return [MODEL_FOR_CAUSAL_LM_MAPPING[config_class]]
    name = config_class.__module__.replace(".configuration_", ".modeling_")
    members = vars(sys.modules[name]).values() if name in sys.modules else ()
    own = [c for c in members if isinstance(c, type) and c.__module__ == name]
    return [c for c in own if hasattr(c, "_supports_sdpa")]


def takes_records(config: Any) -> bool:
    return _support(config.__class__)[1]


def use_where_possible(model: Any) -> None:
    """Give it to a model that has SDPA, and whose layers take their mask without a look."""
    config = getattr(model, "config", None)
    if not (hasattr(model, "set_attn_implementation") and attention_setting(config) == "sdpa"):
        return
    if model.config.sub_configs or not takes_records(config):
        return
    if not any(map(_may_read_mask, {type(module) for module in model.modules()})):
        register()
        model.set_attn_implementation(IN_PLACE_OF_SDPA)


def _may_read_mask(module_class: type[nn.Module]) -> bool:
    """The flags of Transformers' classes say nothing of a forward that the program wrote."""
    forward = module_class.forward
    stock = getattr(forward, "__module__", "").startswith("transformers.")
    return not stock and "attention_mask" in inspect.signature(forward).parameters


def use_in_all_parts(model: nn.Module) -> None:
    """Also give it to the language model inside a wrapper or a multimodal model."""
    for module in model.modules():
        use_where_possible(module)


def attention_setting(config: Any) -> str | None:
    return getattr(config, "_attn_implementation", None)


def _conditions(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the captured values of each function in a conjunction."""
    stock = getattr(function, "__module__", None) == "transformers.masking_utils"
    name = function.__qualname__.split(".")[0] if stock else ""
    captured = dict(inspect.getclosurevars(function).nonlocals) if stock else {}
    if name == "and_masks":
        for part in captured["mask_functions"]:
            yield from _conditions(part)
    elif name == "remap_positions_for_packed_sequence":  # It keeps distances within a record.
        yield from _conditions(captured["mask_function"])
    else:
        yield name, captured


def mask(*, mask_function: Callable[..., Any], config: Any = None, **options: Any) -> Any:
    from transformers.masking_utils import eager_mask, sdpa_mask

    sdpa, passes_on = _support(config.__class__)
    if sdpa and not passes_on:
        packing.move_to_sdpa(config)  # Before any layer reads it.
    conditions = list(_conditions(mask_function))
    named = dict(conditions)
    window = named.get("sliding_window_overlay", {}).get("sliding_window")
    known = {"causal_mask_function", "packed_sequence_mask_function", "sliding_window_overlay"}
    numbers = named.get("packed_sequence_mask_function", {}).get("packed_sequence_mask")
    batch, length = options["batch_size"], options["kv_length"]
    unpadded = options.get("attention_mask")
    unpadded = None if _hides_nothing(unpadded) else unpadded
    if unpadded is None:
        # Whole rows with no window need no mask in SDPA either.
        gains = numbers is not None or (window or length) < length
    else:
        gains = numbers is None and length >= _LEAST_PADDED
    if (
        passes_on
        and gains
        and len(named) == len(conditions)
        and {"causal_mask_function"} <= set(named) <= known
        and options.get("q_length") == length
        and all(x is None or x.shape == (batch, length) for x in (numbers, unpadded))
    ):
        if numbers is None or numbers.is_meta:
            starts = torch.arange(batch + 1, device=options.get("device")) * length
        else:
            begins = F.pad(numbers.diff() != 0, (1, 0), value=True).flatten()
            starts = F.pad(begins, (0, 1), value=True).nonzero().flatten()
        # A copy, since the program may fill its mask again before a recomputation.
        unpadded = None if unpadded is None else unpadded.to(starts.device, torch.bool, copy=True)
        return Records(starts.int(), window, unpadded)
    return (sdpa_mask if sdpa else eager_mask)(
        mask_function=mask_function, config=config, **options
    )


def _hides_nothing(padding: Tensor | None) -> bool:
    return padding is None or (not padding.is_meta and bool(padding.all()))


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    records = attention_mask
    config: Any = getattr(module, "config", None)
    if not isinstance(records, Records):
        stock = sdpa_attention_forward
        # Only the stock eager mask is a bias, and it is never left out.
        if (
            records is not None
            and records.is_floating_point()
            and not _support(config.__class__)[0]
        ):
            stock = sys.modules[type(module).__module__].eager_attention_forward
        return stock(module, query, key, value, attention_mask, **options)
    batch, _, length, _ = query.shape
    if options.get("dropout") or any(options.get(name) is not None for name in _CHANGES_SCORES):
        dense = dense_mask(records, batch, length)
        return sdpa_attention_forward(module, query, key, value, dense, **options)
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return attend(records, query, key, value, options.get("scaling")).contiguous(), None
