"""The training loop: an ordinary one, with a position that a checkpoint can hold."""

from __future__ import annotations

import math
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from rich.console import Console
from torch import Tensor

import overbrim
from overbrim.errors import InvalidInput, OverbrimError
from overbrim.finetune.batches import count_targets, model_inputs, scatter_batches, unpacked
from overbrim.finetune.corpus import Corpus, Outline
from overbrim.finetune.folder import CHECKPOINT
from overbrim.finetune.probes import keeps_records_apart, looks_ahead
from overbrim.finetune.progress import Log, Utilization, open_tensorboard, show_progress
from overbrim.finetune.ranks import Ranks
from overbrim.finetune.recipe import Recipe
from overbrim.reporting.collector import Report


@dataclass(kw_only=True)
class _Position:
    step: int = 0
    sequences: int = 0
    first_held_out_loss: float = math.nan


class Training:
    def __init__(
        self,
        model: Any,
        config: overbrim.Config,
        corpus: Corpus,
        outline: Outline,
        recipe: Recipe,
        ranks: Ranks,
        console: Console,
    ) -> None:
        self._corpus, self._outline, self._recipe = corpus, outline, recipe
        self._ranks, self._console = ranks, console
        self._scales_loss = config.precision == "fp16"
        self._utilization = Utilization(model, config.precision, ranks.device, ranks.count)
        # The caller's own entries of a checkpoint, and what it writes beside one.
        self.extra: dict[str, Any] = {}
        self.after_save: Callable[[], None] = lambda: None
        self._last_held_out_loss = math.nan
        self.model, optimizer = overbrim.prepare(model, _adamw(model, recipe), config=config)
        self._optimizer: Any = optimizer
        if looks_ahead(self.model.eval(), ranks.device, outline.largest_token):
            raise InvalidInput(
                f"In this {model.config.model_type} model, a token sees those after it, so it "
                "would learn to copy them. If the model is meant to be causal, check its config "
                "and update Transformers."
            )
        self._unpacks = outline.shared_sequences and not self._can_pack()
        torch.manual_seed(recipe.seed + ranks.index)  # Each rank draws its own dropout.
        self._step_sequences = recipe.step_sequences(ranks.count)
        self._steps = recipe.total_steps(outline.training, ranks.count)
        self._at = _Position()
        self._told_to_stop = False

    def _can_pack(self) -> bool:
        sizes = self._outline.largest_token, self._outline.seq_len
        apart = keeps_records_apart(self.model, self._ranks.device, *sizes)
        if not apart:
            self._console.print("This model would mix records in one row, so each gets its own.")
        return apart

    def _passes(self, batches: list[list[np.ndarray]]) -> list[list[np.ndarray]]:
        """Return the rows of each forward pass."""
        return [each for rows in batches for each in unpacked(rows)] if self._unpacks else batches

    @contextmanager
    def deferring_sigterm(self) -> Iterator[None]:
        """Inside, SIGTERM lets the step, the save or the export in progress finish."""

        def note(*_: object) -> None:
            self._told_to_stop = True

        previous = signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous)

    def begin(self) -> None:
        self._at.first_held_out_loss = self._held_out_loss()
        self._console.print(f"Held-out loss before: {self._at.first_held_out_loss:.4f}")

    def resume(self, folder: Path) -> None:
        extra = overbrim.load(folder / CHECKPOINT, self.model, self._optimizer)
        if not isinstance(extra, dict) or extra.get("corpus") != self._outline.fingerprint:
            raise InvalidInput(
                f"The checkpoint in {folder} comes from other data or adapters. Resume with the "
                "same data, tokenizer, --seq-len, packing, --held-out, --seed and LoRA options."
            )
        self._at = _Position(**extra["position"])
        if self._at.step > self._steps:
            raise InvalidInput(
                f"The checkpoint in {folder} is at step {self._at.step}, which is past --steps "
                f"{self._steps}. Raise --steps or --epochs: they count from the start of the run."
            )
        self._optimizer.param_groups[0]["weight_decay"] = self._recipe.weight_decay
        self._console.print(f"Resuming after step {self._at.step}.")
        for name, value in self._hyperparameters().items():
            if extra["pace"][name] != value:
                self._console.print(f"The {name} changes from {extra['pace'][name]} to {value}.")

    def run(self, folder: Path, logs: Path | None, report: Path | None) -> bool:
        """Return whether the last step was reached; if not, a checkpoint holds the rest."""
        with open_tensorboard(logs if self._ranks.index == 0 else None, self._at.step) as log:
            if self._at.step == 0:
                log(0, {"held_out/loss": self._at.first_held_out_loss})
            with overbrim.report(self.model, report) if report else nullcontext() as collector:
                finished = self._train(folder, log, collector)
            if finished:
                self._conclude(log)
        return finished

    def _train(self, folder: Path, log: Log, collector: Report | None) -> bool:
        recipe, at, stop = self._recipe, self._at, False

        def due(every: int | None) -> bool:
            return every is not None and at.step % every == 0

        with show_progress(
            self._console, self.model, at.step, self._steps, self._utilization
        ) as show:
            while at.step < self._steps and not stop:
                share, tokens, figures = self._step()
                # The signal reaches ranks at different times, or only one: they stop together.
                loss, signals = self._ranks.sum(share, self._told_to_stop)
                self._check_finite(loss, f"The loss of step {at.step}")
                figures |= {"train/loss": loss, "train/tokens_per_second": show(loss, tokens)}
                stop, last = signals > 0, at.step == self._steps
                if due(recipe.eval_every) and not (stop or last):
                    figures["held_out/loss"] = held_out = self._held_out_loss()
                    self._console.print(f"Held-out loss at step {at.step}: {held_out:.4f}")
                log(at.step, figures)
                if collector is not None:
                    collector.log(loss)
                if stop or due(recipe.save_every) or (last and recipe.save_every):
                    self._save(folder)
        if stop:
            self._console.print(
                f"Stopped by SIGTERM and saved after step {at.step}. To go on, run the same "
                f"command with --output {folder} --resume."
            )
        return not stop

    def _conclude(self, log: Log) -> None:
        before, after = self._at.first_held_out_loss, self._held_out_loss()
        self._check_finite(after, "The held-out loss")
        self._last_held_out_loss = after
        log(self._at.step, {"held_out/loss": after})
        self._console.print(f"Held-out loss after: {after:.4f} (before: {before:.4f})")
        if after >= before:
            self._console.print("It did not fall. Try a lower --lr, or more data.")

    def summary(self) -> dict[str, str]:
        before, after = self._at.first_held_out_loss, self._last_held_out_loss
        return {
            "Steps": f"{self._at.step:,} of {self._step_sequences} sequences, at a learning rate "
            f"of up to {self._recipe.lr:g}",
            "Held-out loss": f"{before:.4f} before, {after:.4f} after",
        }

    def _step(self) -> tuple[float, int, dict[str, float]]:
        """Return this rank's share of the loss, the tokens of all ranks, and figures to log."""
        recipe, at = self._recipe, self._at
        rate = recipe.rate(at.step, self._steps)
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        fetch = partial(self._corpus.training, at.sequences, self._step_sequences)
        local = scatter_batches(self._ranks, fetch, recipe.batch_size)
        self.model.train()
        shares = []
        for rows in self._passes(local.batches):
            # Every learned token of the step weighs the same, whichever batch or rank it is in.
            share = self._loss(rows) * (count_targets(rows) / local.targets)
            if self._scales_loss:
                self._optimizer.backward(share * self._ranks.count)
            else:
                (share * self._ranks.count).backward()
            shares.append(share.detach())
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), recipe.clip or math.inf)
        self._optimizer.step()
        self._optimizer.zero_grad()
        at.step += 1
        at.sequences += self._step_sequences
        figures = {"train/learning_rate": rate, "train/gradient_norm": norm.item()}
        return torch.stack(shares).sum().item(), local.tokens, figures

    def _loss(self, rows: Sequence[np.ndarray]) -> Tensor:
        return self.model(**model_inputs(rows, self._ranks.device), use_cache=False).loss

    @torch.no_grad()
    def _held_out_loss(self) -> float:
        self.model.eval()
        size = self._recipe.batch_size * self._ranks.count
        mine, targets = 0.0, 0
        for start in range(0, self._outline.held_out, size):
            fetch = partial(self._corpus.held_out, start, size)
            local = scatter_batches(self._ranks, fetch, self._recipe.batch_size)
            passes = self._passes(local.batches)
            mine += sum(self._loss(rows).item() * count_targets(rows) for rows in passes)
            targets += local.targets
        return self._ranks.sum(mine)[0] / targets

    def _save(self, folder: Path) -> None:
        extra = {
            "position": asdict(self._at),
            "corpus": self._outline.fingerprint,
            "pace": self._hyperparameters(),
        }
        overbrim.save(folder / CHECKPOINT, self.model, self._optimizer, extra=extra | self.extra)
        self.after_save()

    def _hyperparameters(self) -> dict[str, object]:
        recipe = self._recipe
        decay = "" if recipe.schedule == "constant" else f" over {self._steps} steps"
        return {
            "learning rate": recipe.lr,
            "whole batch size": self._step_sequences,
            "warm-up": recipe.warmup,
            "schedule": recipe.schedule + decay,
            "weight decay": recipe.weight_decay,
            "clipping norm": recipe.clip,
        }

    def _check_finite(self, loss: float, what: str) -> None:
        if not math.isfinite(loss):
            hint = ", or leave fp16 for bf16" if self._scales_loss else ""
            raise OverbrimError(f"{what} is {loss}: the training diverged. Lower --lr{hint}.")


def _adamw(model: Any, recipe: Recipe) -> torch.optim.AdamW:
    trained = [param for param in model.parameters() if param.requires_grad]
    # Biases and the scales of norms do not decay.
    groups = [
        {"params": [p for p in trained if p.ndim > 1], "weight_decay": recipe.weight_decay},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW([group for group in groups if group["params"]], recipe.lr)
