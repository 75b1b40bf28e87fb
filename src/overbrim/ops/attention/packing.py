"""Makes Transformers find packed sequences in every call of a model that asked for ``varlen``.

Stock Transformers reads ``position_ids`` only where there is neither a cache nor a padding mask.
Otherwise it builds one causal mask over all the sequences. A mask function never gets the
positions, so this file wraps ``_preprocess_mask_arguments``, the one step that does.

Linear-attention layers that ``ops/linear_attention`` has fused get the same boundaries, as
``Restarts`` in place of their own mask.
"""

from __future__ import annotations

import functools
import inspect
import sys
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from overbrim.errors import Unsupported
from overbrim.ops.attention import sinks
from overbrim.ops.attention.sequences import Sequences

NAME = "varlen"
# Layers of any other type carry state along a row, or group its tokens by their place in it.
_SEPARABLE = {"full_attention", "sliding_attention", "attention", "mlp", "moe"}
_RECURRENT = {"linear_attention", "mamba", "hybrid"}
_RECURRENT_MASK = "create_recurrent_attention_mask"
# Configs that asked for varlen but whose layers need SDPA, by id, since configs are not hashable.
_moved_to_sdpa = weakref.WeakValueDictionary[int, Any]()
# Configs whose forward in progress has built its mask from ``position_ids``.
_masked = weakref.WeakValueDictionary[int, Any]()
# Configs whose recurrent layers all take ``Restarts``.
_restarting = weakref.WeakValueDictionary[int, Any]()
# Those of them whose forward in progress has looked for restarts in ``position_ids``.
_searched = weakref.WeakValueDictionary[int, Any]()


class Restarts(NamedTuple):
    """What recurrent layers are given as their mask, if the rows are packed."""

    positions: Tensor  # int32, rows x tokens: how many tokens of its sequence come before each
    padding: Tensor | None  # the stock mask


def mixes_tokens_outside_attention(config: Any, length: int) -> bool:
    """Return whether the config lists layers that mix sequences whatever the mask says."""
    text = config.get_text_config()
    kinds = getattr(text, "layer_types", None) or getattr(text, "layers_block_type", None)
    one_chunk = length <= (getattr(text, "attention_chunk_size", None) or length)
    others = set(kinds or ()) - _SEPARABLE - ({"chunked_attention"} if one_chunk else set())
    return bool(others - _RECURRENT if id(text) in _restarting else others)


def allow_restarts(decoder: Any, file: ModuleType) -> None:
    """Note that the decoder's recurrent layers take ``Restarts``, and make its file build them."""
    takes_positions = "position_ids" in inspect.signature(decoder.forward).parameters
    if takes_positions and hasattr(file, _RECURRENT_MASK):
        _wrap_recurrent_mask(file)
        _restarting[id(decoder.config)] = decoder.config


def restart_recurrent_layers(config: Any) -> None:
    """Make those layers restart as under varlen, if they can, though the model is on SDPA."""
    if id(text := config.get_text_config()) in _restarting:
        _moved_to_sdpa[id(text)] = text


def move_to_sdpa(config: Any) -> None:
    """Switch a config from varlen to SDPA. Its packed sequences still stay apart."""
    if config._attn_implementation == NAME:
        _moved_to_sdpa[id(config)] = config
    config._attn_implementation = "sdpa"


def install() -> None:
    from transformers import masking_utils

    stock = masking_utils._preprocess_mask_arguments
    masking_utils._preprocess_mask_arguments = _finding_sequences(stock)


def pretrained_parts(model: nn.Module) -> list[Any]:
    """Return the Transformers models in ``model``, outermost first, and import nothing."""
    pretrained = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [each for each in model.modules() if isinstance(each, pretrained)]


def guard(model: nn.Module) -> None:
    """Make a varlen model raise on packed sequences if it builds its mask without the positions."""
    parts = pretrained_parts(model)
    if parts and _asked_for_varlen(text := parts[0].config.get_text_config()):
        parts = [each for each in parts if each.config is text]
        # The innermost builds the mask. One that has no attention may not be given the positions.
        for each in parts if mixes_tokens_outside_attention(text, 1) else parts[-1:]:
            each.register_forward_hook(_check_masked, with_kwargs=True)


def _asked_for_varlen(config: Any) -> bool:
    if config._attn_implementation == NAME:
        return True
    return not torch.compiler.is_compiling() and id(config) in _moved_to_sdpa


def _finding_sequences(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap the preprocessing of a mask, so that under varlen it always numbers packed sequences."""

    @functools.wraps(stock)
    def preprocess(config: Any, *args: Any, **kwargs: Any) -> Any:
        given = args[1] if len(args) > 1 else kwargs.get("attention_mask")
        # A multimodal parent may have built the mask already. Pass it on, as stock does a 4D mask.
        built = isinstance(given, Sequences)
        result: Any = (True, given, *[None] * 5) if built else stock(config, *args, **kwargs)
        if not _asked_for_varlen(config):
            return result
        ready, padding, numbers, q_length, kv_length, *offsets = result
        positions: Any = args[3] if len(args) > 3 else kwargs.get("position_ids")
        positions = sinks.withheld_positions(config) if positions is None else positions
        if (ready or positions is not None) and not torch.compiler.is_compiling():
            _masked[id(config)] = config
        if ready or not _could_restart(positions):
            return result
        if numbers is None:
            start = int(offsets[0])
            unpadded = None if padding is None else padding[:, start : start + q_length]
            embeddings = args[0] if args else kwargs["inputs_embeds"]
            numbers = _sequence_numbers(positions.expand(len(embeddings), -1), unpadded)
        if numbers is not None and mixes_tokens_outside_attention(config, q_length):
            raise _inseparable(config)
        if numbers is not None and q_length != kv_length:
            raise Unsupported(
                "position_ids start again within a row, but the cache is static or holds earlier "
                "tokens, so the sequences cannot be kept apart. Leave past_key_values out."
            )
        return ready, padding, numbers, q_length, kv_length, *offsets

    return preprocess


@functools.cache
def _wrap_recurrent_mask(file: ModuleType) -> None:
    stock = getattr(file, _RECURRENT_MASK)

    @functools.wraps(stock)
    def create(*args: Any, **kwargs: Any) -> Any:
        mask, config = stock(*args, **kwargs), kwargs.get("config")
        if config is None or not _could_restart(kwargs.get("position_ids")):
            return mask
        if not (_asked_for_varlen(config) and id(config) in _restarting):
            return mask
        _searched[id(config)] = config
        numbers = _numbers_in_call(**kwargs)
        return mask if numbers is None else Restarts(_positions_within(numbers), mask)

    setattr(file, _RECURRENT_MASK, create)


def _numbers_in_call(
    inputs_embeds: Tensor, attention_mask: Any, position_ids: Tensor, **others: Any
) -> Tensor | None:
    """Return the sequence numbers that attention's mask has for the same arguments."""
    from transformers.masking_utils import find_packed_sequence_indices

    positions = position_ids.expand(len(inputs_embeds), -1)
    if attention_mask is None:
        cached = any(others.get(name) is not None for name in ("cache", "past_key_values"))
        return (
            _sequence_numbers(positions, None)
            if cached
            else find_packed_sequence_indices(positions)
        )
    if attention_mask.ndim != 2:  # The program built the mask itself.
        return None
    return _sequence_numbers(
        positions, attention_mask[:, -positions.size(1) :].to(positions).bool()
    )


def _positions_within(numbers: Tensor) -> Tensor:
    places = torch.arange(numbers.size(1), device=numbers.device)
    starts = torch.where(F.pad(numbers.diff() != 0, (1, 0)), places, 0).cummax(1).values
    return (places - starts).int()


def _check_masked(module: Any, _: Any, kwargs: dict[str, Any], __: Any) -> None:
    """Forward hook: raise if the rows were packed, but no mask was built from their positions."""
    if torch.compiler.is_compiling():
        return
    key = id(module.config)
    searched = _searched.pop(key, None) is not None or key not in _restarting
    if _masked.pop(key, None) is not None and searched:
        return
    positions: Any = kwargs.get("position_ids")
    padding = kwargs.get("attention_mask")
    if not (_asked_for_varlen(module.config) and _could_restart(positions)):
        return
    if padding is not None and not (isinstance(padding, Tensor) and padding.ndim == 2):
        return  # The program built the mask itself.
    unpadded = None if padding is None else padding[:, -positions.size(1) :].bool()
    positions = positions if unpadded is None else positions.expand(len(unpadded), -1)
    if _sequence_numbers(positions, unpadded) is not None:
        raise _inseparable(module.config)


def _could_restart(positions: Any) -> bool:
    """Return whether ``positions`` has real rows that are long enough to hold two sequences."""
    is_rows = isinstance(positions, Tensor) and positions.ndim == 2
    return is_rows and positions.size(1) > 1 and not positions.is_meta


def _sequence_numbers(positions: Tensor, unpadded: Tensor | None) -> Tensor | None:
    """Return each token's sequence number, or None if no row is packed. Padding is ignored."""
    if unpadded is None or unpadded.shape != positions.shape:
        unpadded = torch.ones_like(positions, dtype=torch.bool)
    places = torch.arange(positions.size(1), device=positions.device)
    latest = torch.where(unpadded, places, -1).cummax(1).values
    previous = F.pad(latest[:, :-1], (1, 0), value=-1)
    restarts = unpadded & (previous >= 0) & (positions <= positions.gather(1, previous.clamp(0)))
    return restarts.cumsum(1) if restarts.any() else None


def _inseparable(config: Any) -> Unsupported:
    return Unsupported(
        f"position_ids start again within a row, but a {config.model_type} model would carry one "
        "sequence into the next: it has layers other than plain attention, or a mask that ignores "
        "positions. Give each sequence a row of its own."
    )
