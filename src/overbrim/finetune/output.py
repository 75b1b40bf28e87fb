"""Writes the output folder, so that whatever loads the source model loads it too."""

from __future__ import annotations

import copy
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

import overbrim
from overbrim.checkpoints import adapter_keys, huggingface
from overbrim.checkpoints.exporting import export_with
from overbrim.config import format_size
from overbrim.engine import find_prequantized, quantizable_ids
from overbrim.errors import InvalidInput, OverbrimError
from overbrim.finetune import merge_check
from overbrim.finetune.folder import CHECKPOINT
from overbrim.finetune.ranks import Ranks
from overbrim.finetune.settings import SETTINGS, first_paragraph
from overbrim.integrations import stock_files

if TYPE_CHECKING:
    from overbrim.finetune.source import Source

ADAPTER = "adapter"
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
# The weights' headers, and the metadata of a checkpoint.
_SLACK_BYTES = 1 << 20
_MARK = "<!-- Written by overbrim finetune. Remove this line to keep your changes. -->"


def add_stop_tokens(model: Any, tokens: Sequence[int]) -> list[int]:
    """Make generation stop at these tokens too, and return those that are new."""
    given = model.generation_config.eos_token_id
    stops = [given] if isinstance(given, int) else list(given or ())
    if added := [token for token in tokens if token not in stops]:
        model.generation_config.eos_token_id = stops + added
    return added


class Output:
    """Made from the lazy model, before it gets adapters."""

    def __init__(
        self, folder: Path, source: Source, model: Any, *, lora: bool, merge: bool
    ) -> None:
        self._folder, self._source, self._lora, self._merge = folder, source, lora, merge
        self._base = model
        self._base_bytes = sum(each.nbytes for each in (*model.parameters(), *model.buffers()))
        self._generation = copy.deepcopy(model.generation_config)
        self._companions = source.companion_files()
        self._source_weights: dict[str, torch.Tensor] = {}

    def merge_into_source_weights(self, model: Any) -> None:
        """Set aside, still lazy, the frozen weights that a checkpoint is about to replace."""
        self._source_weights = {
            name: param.detach().clone()
            for name, param in model.named_parameters()
            if not param.requires_grad and not find_prequantized(param)
        }

    def check(self, model: Any, config: overbrim.Config, *, checkpoints: bool) -> None:
        """Rehearse the small files, and measure the room for the large ones."""
        if self._lora and not self._merge and any(self._folder.glob("model*.safetensors")):
            raise InvalidInput(
                f"{self._folder} holds a merged model, to which Transformers would apply the "
                "adapter a second time. Add --merge."
            )
        if self._lora:  # Raises if PEFT could not load the adapter.
            adapter_keys.respellings(model, "default", huggingface.adapter_shapes(model, "default"))
        with writing(self._folder), tempfile.TemporaryDirectory(dir=self._folder) as name:
            huggingface.write_configs(self._base, [], Path(name))
            self._write_small_files(Path(name))
            needed = _SLACK_BYTES + _folder_bytes(Path(name))
        trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
        needed += 4 * trained * self._lora
        if self._merge or not self._lora:
            unloaded = self._source.unloaded_tensors(self._base).values()
            needed += self._base_bytes + sum(tensor.nbytes for tensor in unloaded)
        if checkpoints:
            unsaved = quantizable_ids(model) if config.quantize else set()
            dense = (
                p for p in model.parameters() if id(p) not in unsaved and not find_prequantized(p)
            )
            frozen = sum(p.numel() for p in dense if not p.requires_grad)
            half = config.precision in ("bf16", "fp16") or (
                config.precision == "auto" and torch.cuda.is_available()
            )
            # A checkpoint holds the master and both moments in fp32, also with 8-bit moments.
            one = trained * 12 + frozen * (2 if half else 4)
            # A checkpoint is complete before the one that it replaces is removed.
            needed = (
                max(needed, one) + one + _SLACK_BYTES - _folder_bytes(self._folder / CHECKPOINT)
            )
        if needed > (free := shutil.disk_usage(self._folder).free):
            raise InvalidInput(
                f"The output{' with its checkpoints' * checkpoints} needs {format_size(needed)}, "
                f"and {self._folder} has {format_size(free)} free. Make room, or choose another "
                f"--output{', or leave --save-every out' * checkpoints}."
            )

    def write(self, model: Any, ranks: Ranks) -> None:
        """Call it on every rank, with the prepared model."""
        if self._lora:
            overbrim.export(self._folder / ADAPTER if self._merge else self._folder, model)
        if self._merge:
            ranks.on_first_rank(self._remove_earlier_adapter)
        if self._source_weights:
            stock_files.load_weights(model, self._source_weights)
        if self._merge or not self._lora:
            unloaded = self._source.unloaded_tensors(self._base)
            export_with(self._folder, model, None, unloaded, merge=self._merge)
        ranks.on_first_rank(lambda: self._write_small_files(self._folder))

    def _remove_earlier_adapter(self) -> None:
        with writing(self._folder):
            for name in _ADAPTER_FILES:
                (self._folder / name).unlink(missing_ok=True)

    def verify_merged(
        self, model: Any, config: overbrim.Config, tokens: np.ndarray, ranks: Ranks
    ) -> str:
        """Compare the written model with the trained one, and remove it if they differ.

        Call it on every rank. It returns a line to print.
        """
        ids = merge_check.first_record(tokens)
        expected = merge_check.log_probabilities(model.eval(), ids.to(ranks.device))
        limit = merge_check.most_divergence(model, config, ranks.device)

        def compare() -> str:
            merged = self._source.load_written(self._folder)
            merge_check.stream_weights(merged, ranks.keep_waiting)
            found = merge_check.divergence(expected, merge_check.log_probabilities(merged, ids))
            figure = f"on {ids.numel()} held-out tokens, the KL divergence is {found:.1e} a token"
            if found <= limit:
                return f"The merged model agrees with the trained one: {figure}."
            with writing(self._folder):
                for path in self._folder.glob("model*.safetensors*"):
                    path.unlink()
            raise OverbrimError(
                f"The merged model is not the one that was trained: {figure}, and rounding "
                f"explains {limit:g}. Its weights were removed. The adapter is whole: load "
                f"{self._folder / ADAPTER} with peft.PeftModel.from_pretrained."
            )

        return ranks.on_first_rank(compare)

    def write_model_card(self, base: str, facts: Mapping[str, str]) -> None:
        """Write a README in the Hub's layout, unless the user has made the last one their own."""
        import yaml

        path, is_adapter = self._folder / "README.md", self._lora and not self._merge
        front = {
            "library_name": "peft" if is_adapter else "transformers",
            "pipeline_tag": "text-generation",
            "tags": ["overbrim"],
        }
        if not os.path.exists(os.path.expanduser(base)):  # The Hub takes only its own names.
            front["base_model"] = base
        rows = {"Base model": base, **facts}
        lines = [
            f"---\n{yaml.safe_dump(front)}---\n{_MARK}\n",
            f"# {_escaped(self._folder.resolve().name)}\n",
            f"{'A LoRA adapter' if is_adapter else 'A causal language model'}, trained with "
            f"Overbrim {overbrim.__version__}. `{SETTINGS}` has every setting.\n",
            *(f"- {name}: {_escaped(value)}" for name, value in rows.items()),
        ]
        with writing(self._folder):
            if not path.exists() or _MARK.encode() in path.read_bytes():
                path.write_text("\n".join(lines) + "\n", "utf-8", errors="backslashreplace")

    def _write_small_files(self, folder: Path) -> None:
        with writing(self._folder):
            # First, so that the tokenizer's own files replace any that it has too.
            for path in self._companions:
                shutil.copyfile(path, folder / path.name)
            self._source.tokenizer.save_pretrained(folder)
            huggingface.write_generation_config(self._generation, folder)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OverbrimError:
        raise
    except Exception as error:  # The tokenizers library reports a full disk as a bare Exception.
        raise OverbrimError(
            f"Cannot write the output to {folder}: {first_paragraph(error)}"
        ) from error


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def _escaped(text: str) -> str:
    """Names of files stay text in Markdown."""
    text = " ".join(text.split()).replace("&", "&amp;").replace("<", "&lt;")
    return re.sub(r"[\\`*_\[\]]", r"\\\g<0>", text)
