"""Translate Transformers' description of a mask into sequence boundaries.

Transformers describes a mask as a function. One that is built only from "causal", "same sequence"
and "within a window" needs no dense tensor.
"""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from overbrim.ops.attention.sequences import Sequences
from overbrim.ops.decoding.step import NotReplayable, Step, StepMask

# Below this many tokens a row, a dense mask is small, and costs less than wider heads do.
LONG_ROW = 8192
_MASKLESS_FLAGS = ("_supports_flex_attn", "_supports_flash_attn")
# Code that names flex attention's mask reads the other masks. Code that tests for "sdpa" by name
# expects SDPA's mask.
_NEEDS_SDPA = re.compile(r'\bBlockMask\b|\._attn_implementation\b.*"sdpa"')
# Gemma 4 tests for "sdpa" only before it slices its mask, which ``Sequences`` allows.
_GEMMA_4 = ("gemma4", "gemma4_unified")
_CAUSAL, _PACKED = "causal_mask_function", "packed_sequence_mask_function"
_WINDOW = "sliding_window_overlay"


class Support(NamedTuple):
    """What the code of a config's models allows."""

    sdpa: bool = False
    takes_sequences: bool = False  # it passes its mask on unread, to SDPA or eager code with sinks
    needs_sdpa: bool = False  # it has SDPA, and would go wrong under another name
    file_with_sinks: str | None = None  # the module of its eager function, if it has only that
    at_any_length: bool = False  # stock code is slow and large even on short rows


@functools.cache
def support(config_class: Any) -> Support:
    if not (models := _model_classes(config_class)):
        return Support()
    module = sys.modules[file := models[0].__module__]
    if not hasattr(module, "ALL_ATTENTION_FUNCTIONS"):
        return Support()
    sdpa = all(c._supports_sdpa for c in models)
    # Flex and flash attention have no dense mask either.
    maskless = any(all(getattr(c, flag, False) for c in models) for flag in _MASKLESS_FLAGS)
    source = _source(module) if maskless else None
    passes_on = source is not None and not _NEEDS_SDPA.search(source)
    if not sdpa:
        # ``s_aux`` gives the sinks to flex and flash attention, so eager code must equal those.
        has_sinks = passes_on and "s_aux=" in str(source)
        return Support(False, True, False, file, True) if has_sinks else Support()
    is_gemma_4 = file.removeprefix("transformers.models.").partition(".")[0] in _GEMMA_4
    return Support(True, passes_on or is_gemma_4, not passes_on, None, is_gemma_4)


def _source(module: Any) -> str | None:
    try:
        return inspect.getsource(module)
    except (OSError, TypeError):  # A model that was defined in a notebook has no file.
        return None


def _model_classes(config_class: Any) -> list[Any]:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING

    # Some configurations have no code of their own, and some files also hold an audio model.
    if config_class in MODEL_FOR_CAUSAL_LM_MAPPING:
        return [MODEL_FOR_CAUSAL_LM_MAPPING[config_class]]
    name = config_class.__module__.replace(".configuration_", ".modeling_")
    members = vars(sys.modules[name]).values() if name in sys.modules else ()
    own = [c for c in members if isinstance(c, type) and c.__module__ == name]
    return [c for c in own if hasattr(c, "_supports_sdpa")]


def as_sequences(options: dict[str, Any], code: Support) -> Sequences | None:
    """Return the boundaries that a mask function's arguments describe.

    Return None if they describe another kind of mask, or if the stock mask costs no more.
    """
    # Transformers 5.6 asks for a causal mask here too, and then leaves it out where it can.
    if getattr(options.get("config"), "use_bidirectional_attention", None) == "all":
        return None
    conditions = list(_conditions(options["mask_function"]))
    named = dict(conditions)
    window = named.get(_WINDOW, {}).get("sliding_window")
    sequence_ids = named.get(_PACKED, {}).get("packed_sequence_mask")
    batch, length = options["batch_size"], options["kv_length"]
    unpadded = options.get("attention_mask")
    if not (
        len(named) == len(conditions)
        and {_CAUSAL} <= set(named) <= {_CAUSAL, _PACKED, _WINDOW}
        and options.get("q_length") == length  # Or a cache holds earlier tokens.
    ):
        return None
    if unpadded is not None and not unpadded.is_meta and unpadded.all():
        unpadded = None
    # Eager code keeps all the scores, and SDPA is slow on the large heads of Gemma's global layers.
    always = code.at_any_length and (window is None or not code.sdpa)
    if unpadded is None:
        # SDPA needs no mask either for whole rows within the window, if it may leave that out.
        may_skip = options.get("allow_is_causal_skip") or not code.at_any_length
        is_plain = sequence_ids is None and (window is None or window > length) and may_skip
        gains = always or not is_plain
    else:
        gains = sequence_ids is None and (always or length >= LONG_ROW)
    if not gains or any(
        x.shape != (batch, length) for x in (sequence_ids, unpadded) if x is not None
    ):
        return None
    device = options.get("device")
    if sequence_ids is None or sequence_ids.is_meta:
        starts, longest = torch.arange(batch + 1, device=device) * length, length
    else:
        # This copy is the only host sync: the count and the longest length both come from it.
        begins = F.pad(sequence_ids.diff() != 0, (1, 0), value=True).flatten().cpu()
        starts = F.pad(begins, (0, 1), value=True).nonzero().flatten()
        longest = int(starts.diff().max())
    starts = starts.to(device, non_blocking=True)
    return Sequences.of(starts, longest, window, unpadded, (batch, length))


def as_step_mask(step: Step, options: dict[str, Any]) -> StepMask:
    """Return the mask of a replayed decode step. Raise unless it is causal, within any window."""
    conditions = list(_conditions(options["mask_function"]))
    named = dict(conditions)
    if len(named) != len(conditions) or not {_CAUSAL} <= set(named) <= {_CAUSAL, _WINDOW}:
        raise NotReplayable("its mask is not plainly causal")
    return StepMask(step, named.get(_WINDOW, {}).get("sliding_window"))


def _conditions(function: Callable[..., Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name and the captured values of each function in a conjunction."""
    stock = getattr(function, "__module__", None) == "transformers.masking_utils"
    name = function.__qualname__.split(".")[0] if stock else ""
    captured = dict(inspect.getclosurevars(function).nonlocals) if stock else {}
    if name == "and_masks":
        for part in captured["mask_functions"]:
            yield from _conditions(part)
    elif name == "remap_positions_for_packed_sequence":  # It keeps distances within a sequence.
        yield from _conditions(captured["mask_function"])
    elif name == "or_masks" and all(map(_adds_nothing, captured["mask_functions"][1:])):
        yield from _conditions(captured["mask_functions"][0])
    else:
        yield name, captured


def _adds_nothing(function: Callable[..., Any]) -> bool:
    """Return whether this lets each image's tokens see each other, in a batch with no image."""
    (name, captured), *others = _conditions(function)
    images = captured.get("block_sequence_ids") if name == "blockwise_overlay" else None
    return not (others or images is None or images.is_meta) and bool((images < 0).all())
