"""The chunk search as ``colossalai.zero.gemini`` has it, where the result has three parts."""

from __future__ import annotations

from typing import Any

from torch import nn

from overbrim.compat.gemini import chunks
from overbrim.compat.gemini.data_parallel import is_ignored


def search_chunk_configuration(
    model: nn.Module, *args: Any, **kwargs: Any
) -> tuple[chunks.ChunkConfig, int, int]:
    """Return ``(config, elements of parameters, elements of padding)``.

    The arguments and errors are those of ``colossalai.gemini.chunk.search_chunk_configuration``.

        config, *_ = search_chunk_configuration(model, search_range_m=1, search_interval=100)
    """
    config, wasted = chunks.search_chunk_configuration(model, *args, **kwargs)
    return config, sum(p.numel() for p in model.parameters() if not is_ignored(p)), wasted
