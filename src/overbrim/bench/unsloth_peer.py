"""A workload's model as Unsloth trains it, through Unsloth's documented calls alone."""

from __future__ import annotations

import functools
import importlib
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

from overbrim import lazy
from overbrim.bench.workloads import Workload
from overbrim.checkpoints.tensorfile import TensorEntry, with_header, write_blocks

_OFFLINE = {"UNSLOTH_DISABLE_STATISTICS": "1", "UNSLOTH_AUTO_INSTALL": "0", "HF_HUB_OFFLINE": "1"}


@functools.cache
def _scratch_folder() -> tempfile.TemporaryDirectory[str]:
    """Return a folder that lasts until the process exits."""
    return tempfile.TemporaryDirectory(prefix="overbrim-bench-")


def import_unsloth() -> Any:
    """Import Unsloth, which must come before Transformers. Only for a process of its own.

    It patches other libraries, and writes generated code to the working directory.
    """
    os.environ.update(_OFFLINE)
    os.chdir(_scratch_folder().name)
    return importlib.import_module("unsloth")


def load_with_adapters(workload: Workload, device: torch.device) -> nn.Module:
    """Return Unsloth's model, with the other contenders' base weights and adapters' shapes."""
    loader = import_unsloth().FastLanguageModel
    from overbrim.bench import models  # It imports Transformers.

    dtype, folder = models.working_dtype(device), Path(_scratch_folder().name, "model")
    with lazy.lazy_init(), device:
        source = models.stock_model(workload, dtype)
    save_with_zeros(source, folder)
    models.word_tokenizer(workload.shape.vocabulary).save_pretrained(folder)
    model, _ = loader.from_pretrained(
        str(folder), max_seq_length=workload.seq_len, dtype=dtype, load_in_4bit=False
    )
    with torch.no_grad():
        for name, param in source.named_parameters():
            model.get_parameter(name).copy_(lazy.compute(param))
    model = loader.get_peft_model(
        model,
        **models.lora_settings(workload),
        use_gradient_checkpointing="unsloth" if workload.recompute else False,
    )
    return model.train()


def save_with_zeros(model: Any, folder: Path) -> None:
    """Write a Transformers folder whose weights are all zero.

    Unsloth loads only from files. This one is sparse, so it takes no time and no disk space.
    """
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    entries = [TensorEntry.of(name, param) for name, param in model.named_parameters()]
    header, *_ = with_header(entries, {})
    with (folder / "model.safetensors").open("wb") as file:
        write_blocks((file, block) for block in header.blocks())
        file.truncate(header.nbytes + sum(entry.nbytes for entry in entries))
