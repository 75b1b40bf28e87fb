"""Estimate the device memory of a call without gradients, from its arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from overbrim.ops.attention.masks import LONG_ROW
from overbrim.ops.decoding.cache_buffers import SPARE_TOKENS
from overbrim.planner.inference import Need
from overbrim.planner.profile.estimate import ActivationEstimator

_FP32_BYTES = 4
# Sampling holds this many fp32 tensors of a step's logits, when it sorts them for ``top_p``.
_LIVE_LOGITS = 8
# A dense mask takes a bool for each pair of tokens, and SDPA's additive copy of it.
_MASK_BYTES = 3
# While one layer attends, its cache is copied to grow, and again for each head of a group.
_LAYERS_IN_TRANSIT = 6
_PROMPTS = ("inputs", "input_ids", "inputs_embeds")
_TOKENS = (torch.int64, torch.int32)
_WHOLE_CACHES = (None, "dynamic", "static")
_DEFAULT_NEW_TOKENS = 20


@dataclass(frozen=True)
class CacheShape:
    """The key-value cache that a Transformers config describes."""

    windows: Sequence[int | None] = ()  # for each layer that has one, the most tokens it holds
    least_token_bytes: int = 0  # in one layer
    most_token_bytes: int = 0

    @staticmethod
    def of(config: Any, itemsize: int, stream_itemsize: int) -> CacheShape:
        """The cache may have the residual stream's dtype. An unknown config gives no layers."""
        text = config.get_text_config(decoder=True) if hasattr(config, "get_text_config") else None

        def number(name: str) -> int:
            value = vars(text).get(getattr(text, "attribute_map", {}).get(name, name))
            return value if isinstance(value, int) else 0

        if text is None or not (heads := number("num_attention_heads")):
            return CacheShape()
        size = number("head_dim") or number("hidden_size") // heads
        least = most = 2 * size * (number("num_key_value_heads") or heads)
        if rank := number("kv_lora_rank"):  # Some releases cache the latent, and some all heads.
            least, most = rank, heads * (number("qk_head_dim") + number("v_head_dim"))
        elif not number("num_key_value_heads"):  # It may have one key head, under another name.
            least = 2 * size
        window, count = number("sliding_window") or None, number("num_hidden_layers")
        kinds = getattr(text, "layer_types", None) or ["sliding_attention"] * count
        limits = {"full_attention": None, "sliding_attention": window}
        limits["chunked_attention"] = number("attention_chunk_size") or None
        kinds = kinds[: len(kinds) - number("num_kv_shared_layers")]
        windows = [limits[kind] for kind in kinds if kind in limits]
        return CacheShape(windows, least * itemsize, most * stream_itemsize)

    def _tokens(self, length: int, spare: int = 0) -> int:
        return sum(min(length, (window or length) + spare) for window in self.windows)

    def least_bytes(self, rows: int, length: int) -> int:
        return rows * self._tokens(length) * self.least_token_bytes

    def most_bytes(self, rows: int, length: int) -> int:
        tokens = self._tokens(length, SPARE_TOKENS) + _LAYERS_IN_TRANSIT * length
        return rows * tokens * self.most_token_bytes


@dataclass(frozen=True)
class Sampling:
    """The size of one call of ``generate``."""

    rows: int
    prompt_length: int
    new_tokens: int  # at most
    cached_length: int  # of a cache that the caller gave, which is allocated already
    has_whole_cache: bool  # on the device, and not quantized
    is_static: bool  # its cache is allocated at once, and Transformers compiles its steps
    kept_logits: int  # how many fp32 copies of each step's logits it returns
    has_media: bool  # such as images, whose activations are not estimated
    takes_turns: bool = False  # its rows wait for room in the cache, as in continuous batching

    def __str__(self) -> str:
        return (
            f"generate() for {self.rows} rows of {self.prompt_length:,} tokens and "
            f"{self.new_tokens:,} new ones"
        )

    @staticmethod
    def of(model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Sampling:
        """Read the arguments of Transformers' ``generate``. It is left to refuse bad ones."""
        given = args[1] if len(args) > 1 else kwargs.get("generation_config")

        def option(name: str) -> Any:
            values = kwargs.get(name), *(getattr(c, name, None) for c in (given, defaults))
            return next((value for value in values if value is not None), None)

        def number(name: str) -> int:
            return value if isinstance(value := option(name), int) and value > 0 else 0

        defaults, prompts = model.generation_config, (*args[:1], *map(kwargs.get, _PROMPTS))
        prompt = next((x for x in prompts if isinstance(x, Tensor) and x.dim() > 1), None)
        rows, length = (1, 1) if prompt is None else prompt.shape[:2]
        # An encoder's input, such as sound, is no part of the decoder's sequence.
        is_text = prompt is None or prompt.dtype in _TOKENS or prompt is kwargs.get("inputs_embeds")
        is_encoded = not is_text or bool(getattr(model.config, "is_encoder_decoder", False))
        length = 1 if is_encoded else length
        by_length = max(1, number("max_length") - length) if number("max_length") else 0
        cache, kind = kwargs.get("cache", kwargs.get("past_key_values")), "cache_implementation"
        is_cache = hasattr(cache, "get_seq_length")
        return Sampling(
            rows=rows * max(1, number("num_beams"), number("num_return_sequences")),
            prompt_length=length,
            new_tokens=number("max_new_tokens") or by_length or _DEFAULT_NEW_TOKENS,
            cached_length=int(cache.get_seq_length()) if is_cache else 0,  # type: ignore[union-attr]
            has_whole_cache=option("use_cache") is not False
            and option(kind) in _WHOLE_CACHES
            and (not is_cache or type(cache).__name__ == "DynamicCache"),
            is_static="static" in str(option(kind)) or getattr(cache, "is_compileable", False),
            kept_logits=bool(option("output_scores")) + bool(option("output_logits")),
            has_media=is_encoded or _has_media(kwargs),
        )


def _has_media(kwargs: dict[str, Any]) -> bool:
    """Is there a floating-point input other than embeddings, masks and labels?"""
    floats = (name for name, x in kwargs.items() if isinstance(x, Tensor) and x.is_floating_point())
    return any(not name.endswith(("embeds", "mask", "labels")) for name in floats)


@dataclass(frozen=True)
class Needs:
    """One model's estimates."""

    estimator: ActivationEstimator
    cache: CacheShape
    itemsize: int
    untiled_limit_bytes: Callable[[], float]  # the most that a block may save without being tiled

    def _of_batch(self, rows: int, length: int) -> tuple[int, int]:
        """Return a low and a high estimate for a forward on ``rows`` tokens in all."""
        least_bytes, most_bytes = self.estimator.without_gradients(rows, self.untiled_limit_bytes())
        return least_bytes, most_bytes + _MASK_BYTES * rows * length * (length < LONG_ROW)

    def of_forward(self, inputs: Sequence[Tensor], kwargs: dict[str, Any]) -> Need | None:
        """Return None unless the batch is tokens alone, which all blocks see."""
        rows, length = self.estimator.batch_shape(inputs)
        has_media = _has_media(kwargs) or any(x.dim() > 3 for x in inputs)
        if has_media or not (rows and self.estimator.sees_all_tokens):
            return None
        least_bytes, wanted_bytes = self._of_batch(rows, length)
        kept, head = kwargs.get("logits_to_keep"), self.estimator.head
        scored = min(rows, rows // length * kept) if isinstance(kept, int) and kept else rows
        # Lazy logits hold a copy of the head. Without labels, the program may read them whole.
        wanted_bytes += min(scored * _FP32_BYTES, head.narrow) * head.wide * self.itemsize
        scored = scored if kwargs.get("labels") is None else min(scored, head.narrow)
        wanted_bytes += scored * head.wide * (self.itemsize + _FP32_BYTES)
        if kwargs.get("use_cache") is not False:
            wanted_bytes += self.cache.most_bytes(rows // length, length)
        return Need(least_bytes, wanted_bytes)

    def of_sampling(self, call: Sampling, done: int, until: int) -> Need:
        """Return the need for new tokens ``done`` to ``until``. Its least covers them all."""
        rows, prompt, cache = call.rows, call.prompt_length, self.cache
        held = prompt + done if done else call.cached_length
        fresh = max(1, prompt - held) if call.has_whole_cache else prompt + until
        least_bytes, wanted_bytes = self._of_batch(rows * fresh, fresh)
        logits = _LIVE_LOGITS + call.kept_logits * (until - done)
        wanted_bytes += logits * rows * self.estimator.head.wide * _FP32_BYTES
        if call.has_whole_cache:
            held_bytes = cache.least_bytes(rows, held)
            whole_bytes = cache.least_bytes(rows, prompt + call.new_tokens)
            least_bytes = max(least_bytes, whole_bytes - held_bytes)
            reserved = prompt + min(until + SPARE_TOKENS, call.new_tokens)
            wanted_bytes += cache.most_bytes(rows, reserved) - held_bytes
        else:
            least_bytes = self._of_batch(rows * prompt, prompt)[0]
        return Need(least_bytes // (rows if call.takes_turns else 1), wanted_bytes, until - done)
