"""Read from a module's weights which matmuls each token goes through, and how wide they are."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from torch import nn

# Forward saves about this many tensors for each matmul, each as wide as its larger dimension.
SAVED = 2
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_CONVOLUTIONS = (nn.Conv1d, nn.ConvTranspose1d)  # Their weights are 3-D, like stacked experts.
# The names that image and video transformers give to modules which do not see the image's tokens.
# These see one row for each sample: a timestep's embedding, and the modulation made from it.
_FOR_SAMPLES = re.compile(r"norm\d*(_context|_out)?|\w+_mod|\w*modulation|time\w*_emb(ed\w*|_proj)")
# These see the text's tokens.
_FOR_TEXT = re.compile(r"add_[qkv]_proj|to_add_out|ff_context|context_\w+er|txt_\w+|caption_\w+")
# Fused attention over a text costs as if it had at most this many tokens.
_TEXT_KEYS = 512


class Attention(NamedTuple):
    width: int  # the number of heads times their size
    causal: bool
    most_keys: float  # under a sliding window, the longest sequence that costs in full


class Matmul(NamedTuple):
    """One weight matrix, or one stack of experts' matrices."""

    numel: int  # of one matrix
    wide: int  # its larger dimension; of a 2-D or 3-D convolution, the larger number of channels
    narrow: int
    # How many of its matrices a token meets: top-k of a stack, and on average top-k over the
    # number of experts for an expert that is a module of its own. 0 if it sees a row a sample.
    uses: float = 1
    stacked: int = 1
    is_adapter: bool = False
    after_attention: Attention | None = None  # set on one of an attention layer's projections
    sees_text: bool = False  # its rows are those of a text that conditions an image or a video
    is_spatial: bool = False  # it is a 2-D or 3-D convolution, whose rows are pixels


def adapter_modules(modules: Iterable[nn.Module]) -> Iterator[nn.Module]:
    """Yield the modules that peft has added to these modules."""
    for module in modules:
        for name in getattr(type(module), "adapter_layer_names", ()):
            if isinstance(holder := getattr(module, name, None), nn.Module):
                yield from holder.modules()


def _top_k(module: nn.Module) -> int | None:
    """Return how many experts a token is routed to, if the module or its router says so."""
    stated = [vars(each).get("top_k") for each in (module, *module.children())]
    config = vars(module).get("config")
    stated += [getattr(config, name, None) for name in ("num_experts_per_tok", "top_k_experts")]
    return next((count for count in stated if type(count) is int and count > 0), None)


def find_matmuls(root: nn.Module) -> dict[nn.Module, list[Matmul]]:
    """Return the matmuls of each module's own weights, for ``root`` and all modules below it."""
    # peft keeps the adapters of all the experts of a stack in one matrix.
    adapters = {
        adapter: vars(layer).get("num_experts", 1)
        for layer in root.modules()
        for adapter in adapter_modules([layer])
    }
    return _matmuls_below(root, adapters, None, 1)


def _matmuls_below(
    module: nn.Module, adapters: dict[nn.Module, int], top_k: int | None, share: float
) -> dict[nn.Module, list[Matmul]]:
    """``top_k`` is the nearest router's, and ``share`` of the tokens reach ``module``.

    ``adapters`` has the number of experts that each adapter's matrix serves.
    """
    top_k, found = _top_k(module) or top_k, {module: list[Matmul]()}
    for name, weight in module.named_parameters(recurse=False):
        if len(shape := weight.shape) > 1 and not (isinstance(module, _TABLES) or "bias" in name):
            count = shape[0] if len(shape) == 3 and not isinstance(module, _CONVOLUTIONS) else 1
            narrow, wide = sorted(shape[-2:])
            if is_spatial := len(shape) > 3:
                narrow, wide = sorted((shape[0], shape[1] * vars(module).get("groups", 1)))
            if adapters.get(module, 1) > 1:
                count, narrow, wide = adapters[module], 0, 0  # It runs inside the stack's matmul.
            numel, uses = shape.numel() // max(count, 1), share * min(top_k or 1, count)
            matmul = Matmul(numel, wide, narrow, uses, count, module in adapters)
            found[module].append(matmul._replace(is_spatial=is_spatial))
    is_cross = vars(module).get("is_cross_attention") is True
    for name, child in module.named_children():
        listed = name == "experts" and isinstance(child, nn.ModuleList | nn.ModuleDict)
        routed = top_k / max(top_k, len(child)) if listed and top_k else 1  # type: ignore[arg-type]
        reaching = 0 if _FOR_SAMPLES.fullmatch(name) else share * routed
        below = _matmuls_below(child, adapters, top_k, reaching)
        if _FOR_TEXT.fullmatch(name) or (is_cross and name in ("to_k", "to_v")):
            below = {at: [m._replace(sees_text=True) for m in own] for at, own in below.items()}
        elif name == "to_q":  # The attention layers of diffusers do not all have an output.
            for own in [own for at, own in below.items() if own and at not in adapters][:1]:
                heads = Attention(own[0].wide, False, _TEXT_KEYS if is_cross else math.inf)
                own[0] = own[0]._replace(after_attention=heads)
        found |= below
    # Transformers' attention layers say whether they are causal, and project their output last.
    if isinstance(causal := vars(module).get("is_causal"), bool) and not hasattr(module, "to_q"):
        for last in [m for m in module.modules() if found[m] and m not in adapters][-1:]:
            window = vars(module).get("sliding_window")
            heads = Attention(
                next(p for p in last.parameters(recurse=False) if p.dim() > 1).shape[-1],
                causal,
                2 * window if isinstance(window, int) else math.inf,
            )
            found[last][0] = found[last][0]._replace(after_attention=heads)
    return found


def matmuls_in(root: nn.Module) -> list[Matmul]:
    """Return all the matmuls of a module and the modules below it."""
    return [matmul for own in find_matmuls(root).values() for matmul in own]


def total_width(matmuls: Iterable[Matmul]) -> int:
    """Sum the widths that one token meets. An adapter shares its layer's input, and adds none."""
    return round(sum(each.wide * each.uses for each in matmuls if not each.is_adapter))


def token_width(matmuls: Iterable[Matmul]) -> int:
    """Return ``total_width`` for the tokens of a block's first input alone."""
    return total_width(each for each in matmuls if not (each.sees_text or each.is_spatial))


def saved_bytes_per_row(block: nn.Module, itemsize: int) -> int:
    """Estimate what a block's forward saves for backward, for each token."""
    return SAVED * token_width(matmuls_in(block)) * itemsize
