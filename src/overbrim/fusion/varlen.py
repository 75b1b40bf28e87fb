"""``attn_implementation="varlen"``: causal attention over packed records, with no mask.

Transformers describes a mask as a function. If that is built only from "causal", "same record" and
"within a window", the layers get the records' boundaries. Any other gets the stock mask and code.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAME = "varlen"
_LEAST_BAND = 64
_CHANGES_SCORES = ("position_bias", "s_aux")


class Records(NamedTuple):
    """What the layers are given as their mask."""

    starts: Tensor  # int32: where each record begins in the flattened batch, and where all end
    window: int | None


@functools.cache
def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, mask)


@functools.cache
def _support(config_class: Any) -> tuple[bool, bool]:
    """Return whether its models can use SDPA, and whether they hand on a mask without a look."""
    module = sys.modules.get(config_class.__module__.replace(".configuration_", ".modeling_"))
    classes = vars(module).values() if module else ()
    own = [c for c in classes if isinstance(c, type) and c.__module__ == module.__name__]  # type: ignore[union-attr]
    models = [c for c in own if hasattr(c, "_supports_sdpa")]
    uses_interface = hasattr(module, "ALL_ATTENTION_FUNCTIONS")
    sdpa = uses_interface and bool(models) and all(c._supports_sdpa for c in models)  # type: ignore[attr-defined]
    return sdpa, sdpa and all(getattr(c, "_supports_flex_attn", False) for c in models)


def takes_records(config: Any) -> bool:
    return _support(config.__class__)[1]


def use_where_possible(model: Any) -> None:
    """Give it to a model that has SDPA, and whose layers take their mask without a look."""
    config = getattr(model, "config", None)
    if not (hasattr(model, "set_attn_implementation") and attention_setting(config) == "sdpa"):
        return
    if not model.config.sub_configs and takes_records(config):
        register()
        model.set_attn_implementation(NAME)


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
    conditions = list(_conditions(mask_function))
    named = dict(conditions)
    window = named.get("sliding_window_overlay", {}).get("sliding_window")
    known = {"causal_mask_function", "packed_sequence_mask_function", "sliding_window_overlay"}
    numbers = named.get("packed_sequence_mask_function", {}).get("packed_sequence_mask")
    batch, length = options["batch_size"], options["kv_length"]
    if (
        passes_on
        and len(named) == len(conditions)
        and {"causal_mask_function"} <= set(named) <= known
        and (numbers is not None or (window or length) < length)  # Else SDPA needs no mask.
        and options.get("q_length") == length
        and (numbers is None or numbers.shape == (batch, length))
        and _hides_nothing(options.get("attention_mask"))
    ):
        if numbers is None or numbers.is_meta:
            starts = torch.arange(batch + 1, device=options.get("device")) * length
        else:
            begins = F.pad(numbers.diff() != 0, (1, 0), value=True).flatten()
            starts = F.pad(begins, (0, 1), value=True).nonzero().flatten()
        return Records(starts.int(), window)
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

    from overbrim.fusion import varlen_kernel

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
        return sdpa_attention_forward(
            module, query, key, value, _dense(records, batch, length), **options
        )
    query, key, value = (x.transpose(1, 2).flatten(0, 1) for x in (query, key, value))
    if key.dtype != value.dtype or query.dtype != value.dtype:  # As autocast does for SDPA.
        query, key = query.to(value.dtype), key.to(value.dtype)
    if query.is_meta:  # A forecast: the kernel takes what causal attention over a window does.
        seen = min(length, 2 * (records.window or length))
        q, k, v = (x.unflatten(0, (batch, length)).transpose(1, 2) for x in (query, key, value))
        output = F.scaled_dot_product_attention(
            q, k[:, :, :seen], v[:, :, :seen], is_causal=True, enable_gqa=True
        )
        return output.transpose(1, 2), None
    scale, (starts, window) = options.get("scaling"), records
    if varlen_kernel.takes(query, value):
        # The row's length bounds each record's, and unlike the true maximum needs no new graph.
        output = varlen_kernel.attend(
            query, key, value, starts=starts, longest=length, window=window, scale=scale
        )
    else:
        output = _one_at_a_time(records, query, key, value, scale)
    return output.unflatten(0, (batch, length)), None


def _within(places: Tensor, window: int | None) -> Tensor:
    distance = places[:, None] - places
    return (distance >= 0) & (distance < (window or len(places)))


def _dense(records: Records, batch: int, length: int) -> Tensor:
    places = torch.arange(batch * length, device=records.starts.device)
    numbers = torch.bucketize(places, records.starts, right=True).view(batch, 1, length)
    return (numbers[..., None] == numbers[:, :, None]) & _within(places[:length], records.window)


def _one_at_a_time(
    records: Records, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor:
    attend = functools.partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    lengths, outputs = [b - a for a, b in pairwise(records.starts.tolist())], []
    for parts in zip(*(x.split(lengths) for x in (query, key, value)), strict=True):
        q, k, v = (part.transpose(0, 1)[None] for part in parts)
        length, window = q.size(2), records.window
        if window is None or window >= length:
            outputs.append(attend(q, k, v, is_causal=True))
            continue
        # A band of queries at a time, so that no mask is as long as the record.
        height = min(length, max(window, _LEAST_BAND))
        allowed = _within(torch.arange(height + window, device=query.device), window)
        for start in range(0, length, height):
            first, stop = max(0, start - window), min(length, start + height)
            band = allowed[start - first : stop - first, : stop - first]
            outputs.append(
                attend(q[:, :, start:stop], k[:, :, first:stop], v[:, :, first:stop], band)
            )
    return torch.cat(outputs, 2)[0].transpose(0, 1)
