"""Single changes of ``Config`` that make the chunks smaller, for ``DoesNotFit`` to try."""

from __future__ import annotations

from dataclasses import replace

import torch

from overbrim.chunks.storage_format import StorageFormat
from overbrim.engine.preparation.inspection import Setup, with_codecs
from overbrim.engine.preparation.prequantized import find_prequantized
from overbrim.optim.support import has_fused_kernel


def other_settings(setup: Setup) -> dict[str, Setup]:
    """Map each change, in words, to the setup that it would give."""
    infos, config, found = setup.infos, setup.config, dict[str, Setup]()
    adams = [each for each in setup.optimizers if isinstance(each, torch.optim.Adam)]
    tuned = config.precision != "fp16" and all(has_fused_kernel(a, torch.float32) for a in adams)
    if adams and tuned and config.moments != "int8":
        int8 = replace(config, moments="int8")
        found["set moments='int8', which is lossy"] = replace(setup, config=int8)
    if not any(find_prequantized(info.param) for info in infos):
        smaller = {None: ("int8", "nf4"), "int8": ("nf4",), "fp8": ("nf4",)}
        for kind in smaller.get(config.quantize, ()):
            quantized = with_codecs(setup.model, infos, kind)
            if any(info.format.codec for info in quantized):
                found[f"set quantize={kind!r}, which is lossy"] = replace(setup, infos=quantized)
    if config.chunk_size is not None:
        found["leave chunk_size unset"] = replace(setup, config=replace(config, chunk_size=None))
    if dtype := {"fp32": torch.float32, "fp16": torch.float16}.get(config.precision):
        halved = [
            replace(m, format=StorageFormat.dense(torch.bfloat16, trainable=m.format.trainable))
            if m.format.stored_dtype == dtype
            else m
            for m in infos
        ]
        found["set precision='bf16'"] = replace(setup, infos=halved)
    return found
