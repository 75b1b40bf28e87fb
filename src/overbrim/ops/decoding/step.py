"""Stand-ins for the cache and the mask of a decode step, whose kernels a graph can replay.

Note [A step knows no length]
A graph bakes in every Python number and every address that its kernels were given. So the model's
code gets stand-ins that hold neither. Attention reads the cache's addresses and lengths from a
table on the device, which is rewritten before each replay. Code that wants more of a stand-in than
it offers fails in a trial run, and from then on runs as written.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from overbrim.kernels import decode_attention
from overbrim.kernels.cache_table import LENGTH


class NotReplayable(Exception):
    """The model's code does something that a replay would get wrong."""


class _Layer:
    """Stands for a layer of the cache. ``update`` stores nothing: attention appends the token."""

    is_compileable = False

    def __init__(self, real: Any, entry: Tensor) -> None:
        self.is_sliding, self.entry = real.is_sliding, entry
        self.window: int | None = real.sliding_window if real.is_sliding else None
        self.shapes = [(x.size(0), x.size(1), 1, x.size(3)) for x in (real.keys, real.values)]
        self.dtypes = real.keys.dtype, real.values.dtype
        self.token: tuple[Tensor, Tensor] | None = None
        self.is_appended = False

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        joined = tuple(map(torch.promote_types, (keys.dtype, values.dtype), self.dtypes))
        fits = [keys.shape, values.shape] == self.shapes and joined == self.dtypes
        if self.token is not None or not fits:
            raise NotReplayable("a layer's cache is not given one token like those that it holds")
        self.token = keys.to(self.dtypes[0]), values.to(self.dtypes[1])
        return self.token

    def get_seq_length(self) -> Tensor:
        return self.entry[LENGTH]

    def get_mask_sizes(self, *_: Any) -> tuple[None, None]:
        return None, None


class Step:
    """Stands for the padding mask, and owns the stand-in ``cache``. See the Note above.

    ``table`` has a line for each of ``layers``, the layers of ``real`` that hold keys.
    """

    ndim = 2

    def __init__(self, real: Any, layers: Sequence[Any], table: Tensor) -> None:
        # The cache checks its layers' class. A true subclass would inherit methods that mislead.
        sys.modules["transformers.cache_utils"].CacheLayerMixin.register(_Layer)
        stand_ins = {id(each): _Layer(each, line) for each, line in zip(layers, table, strict=True)}
        self._layers, self._table = list(stand_ins.values()), table
        self.cache = copy.copy(real)
        self.cache.layers = [stand_ins.get(id(each), each) for each in real.layers]

    def to(self, *_: Any, **__: Any) -> Step:
        return self

    view = to

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Attend to the cache that ``key`` and ``value`` came from. The result has heads third."""
        if torch.is_autocast_enabled(kind := query.device.type):
            query = query.to(torch.get_autocast_dtype(kind))
        elif not query.dtype == key.dtype == value.dtype:
            raise NotReplayable("attention is given several dtypes")
        for layer in self._layers:
            if layer.token is not None and layer.token[0] is key and layer.token[1] is value:
                layer.is_appended = True
                window = min(filter(None, (window, layer.window)), default=0)
                scale = query.size(-1) ** -0.5 if scale is None else scale
                query, key, value = (x.contiguous() for x in (query, key, value))
                places = self._table, layer.entry
                return decode_attention(query, key, value, sinks, *places, window, scale)
        raise NotReplayable("attention is given other keys than the cache returned")

    def check(self, outputs: Sequence[Any]) -> None:
        """Raise unless each layer's token was appended, and the outputs are safe to copy."""
        if not all(layer.is_appended for layer in self._layers):
            raise NotReplayable("a layer's cache does not reach attention")
        tokens = {id(each) for layer in self._layers for each in layer.token or ()}
        for output in outputs:
            is_tensor = isinstance(output, Tensor) and id(output) not in tokens
            if not (is_tensor or output is None or output is self.cache):
                raise NotReplayable(f"the decoder returns a {type(output).__name__}")


class StepMask:
    """What the layers of a ``Step`` are given as their mask."""

    def __init__(self, step: Step, window: int | None) -> None:
        self._step, self._window = step, window

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any], *, sinks: bool
    ) -> tuple[Tensor, None]:
        """Act as an attention function of Transformers: SDPA, or eager code with ``sinks``."""
        unknown = "sinks", "softcap", "position_bias", *(() if sinks else ("s_aux",))
        if options.get("dropout") or options.get("output_attentions"):
            raise NotReplayable("attention has dropout, or returns its weights")
        if any(options.get(name) is not None for name in unknown):
            raise NotReplayable("attention has a bias or a soft cap")
        scale, aux = options.get("scaling"), options.get("s_aux")
        return self._step.attend(query, key, value, self._window, scale, aux), None
