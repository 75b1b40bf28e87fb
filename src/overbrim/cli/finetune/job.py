"""One run from start to end, with its checks made from the cheapest to the dearest."""

from __future__ import annotations

import signal
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import typer
from rich.console import Console

import overbrim
from overbrim.cli import terminal
from overbrim.cli.extras import require, require_transformers
from overbrim.cli.finetune.corpus import Corpus, Cutting, Outline
from overbrim.cli.finetune.data.reading import Reading
from overbrim.cli.finetune.data.sources import Data
from overbrim.cli.finetune.data.tokenizing import Tokenizing
from overbrim.cli.finetune.folder import claim_output
from overbrim.cli.finetune.lora import Lora
from overbrim.cli.finetune.progress import reading_ticker
from overbrim.cli.finetune.ranks import Ranks
from overbrim.cli.finetune.recipe import Recipe
from overbrim.cli.finetune.training import Training
from overbrim.errors import InvalidInput, OverbrimError
from overbrim.reporting.collector import check_report_path

if TYPE_CHECKING:
    from overbrim.cli.finetune.source import Source


@dataclass(frozen=True, kw_only=True)
class Job:
    model: str
    trust_remote_code: bool
    chat_template: str | None
    lora: Lora | None
    data: str | None
    split: str | None
    eval_data: str | None
    eval_split: str | None
    reading: Reading
    cutting: Cutting
    recipe: Recipe
    config: overbrim.Config
    output: Path | None
    resume: bool
    tensorboard: bool
    report: Path | None

    def run(self) -> None:
        require_transformers("finetune")
        if self.lora is not None:
            require("peft", "--lora", "finetune")
        if self.tensorboard:
            require("tensorboard", "--tensorboard", "finetune")
        ranks = Ranks(self.config._timeout_seconds())
        data: list[Data] = []
        ranks.ask_first(lambda: data.extend(self._find_data()))
        existed = self.output is not None and self.output.exists()
        folder = ranks.ask_first(lambda: claim_output(self.output, resume=self.resume))
        try:
            ranks.ask_first(self._check_report)
            with ExitStack() as cleanup:
                self._run(data, folder, ranks, cleanup)
        except torch.OutOfMemoryError as error:
            raise overbrim.DoesNotFit(
                "The GPU ran out of memory. Lower --batch-size and raise --accumulate, lower "
                "--seq-len, or give --activations offload."
            ) from error
        finally:
            if ranks.index == 0 and not existed:
                with suppress(OSError):
                    folder.rmdir()  # Succeeds only if the run wrote nothing.

    def _check_report(self) -> None:
        if self.report is not None:
            if self.report.suffix.lower() not in (".html", ".htm"):
                raise InvalidInput(f"--report {self.report} must name an .html file.")
            check_report_path(self.report)

    def _find_data(self) -> list[Data]:
        if self.data is None and (self.split or (self.eval_split and not self.eval_data)):
            raise InvalidInput("--split and --eval-split describe DATA, and none was given.")
        found = [Data(self.data, self.split, self.reading)]
        if self.eval_data is not None or self.eval_split is not None:
            name = self.data if self.eval_data is None else self.eval_data
            found.append(Data(name, self.eval_split, self.reading))
            if shared := sorted(found[0].files() & found[1].files()):
                raise InvalidInput(
                    f"{shared[0]} is both training and evaluation data. Move it, or choose the "
                    "training files with --split."
                )
        for option, subject in {
            "format": "data files",
            "encoding": "text, JSON or CSV files",
            "columns": "records with columns",
            "subset": "a data set with subsets",
        }.items():
            if getattr(self.reading, option) and not any(option in each.heeds() for each in found):
                raise InvalidInput(
                    f"--{option} is for {subject}, and none was given. Leave it out."
                )
        return found

    def _run(self, data: list[Data], folder: Path, ranks: Ranks, cleanup: ExitStack) -> None:
        from overbrim.cli.finetune.source import Source  # Imports transformers, which is slow.

        console = terminal.console(quiet=ranks.index > 0)
        source = Source(self.model, trust_remote_code=self.trust_remote_code)
        if self.lora is not None and source.from_scratch:
            raise InvalidInput(f"--lora adapts weights, and {self.model} has none. Leave it out.")
        usual_seq_len, most_tokens = source.sequence_lengths(self.cutting.seq_len)
        tokenizing = Tokenizing(
            source.tokenizer,
            self.reading.notes,
            templated=source.choose_template(self.chat_template),
            most_tokens=most_tokens,
            too_long=self.cutting.too_long,
        )
        corpus = Corpus(tokenizing, self.cutting, self.reading.notes, self.recipe.seed)

        def read() -> Outline:
            for each in data:
                corpus.read(each, folder, cleanup, reading_ticker(console, each.name, ranks))
            outline = corpus.pack(usual_seq_len, most_tokens)
            self._describe_data(corpus, outline, ranks, console)
            return replace(outline, fingerprint=f"{outline.fingerprint}-{self.lora}")

        outline = ranks.ask_first(read)
        source.check_vocabulary(outline.largest_token)
        model = self._build(source, ranks, console)
        training = Training(model, self.config, corpus, outline, self.recipe, ranks, console)
        with training.deferring_sigterm():
            if self.resume:
                training.resume(folder)
            else:
                training.begin()
            if not training.run(folder, folder / "logs" if self.tensorboard else None, self.report):
                raise typer.Exit(128 + signal.SIGTERM)
            overbrim.export(folder, training.model)
            ranks.ask_first(lambda: _write_tokenizer(source.tokenizer, folder))
        console.print(f"Wrote the {'adapter' if self.lora else 'model'} to {folder}")

    def _describe_data(
        self, corpus: Corpus, outline: Outline, ranks: Ranks, console: Console
    ) -> None:
        steps = self.recipe.total_steps(outline.training, ranks.count)
        size = self.recipe.step_sequences(ranks.count)
        console.print(
            f"Data: {corpus.describe()}\nSequences of up to {outline.seq_len} tokens: "
            f"{outline.training:,} to train on and {outline.held_out:,} held out; {steps:,} steps "
            f"of {size} make {steps * size / outline.training:.3g} epochs"
        )
        for line in self.reading.notes.lines():
            console.print(f"Note: {line}")

    def _build(self, source: Source, ranks: Ranks, console: Console) -> Any:
        torch.manual_seed(self.recipe.seed)
        model = source.build(ranks.device)
        console.print(
            f"Model: {self.model}, {model.num_parameters():,} parameters, "
            f"{'from scratch' if source.from_scratch else 'pretrained'}, on {ranks.count} x "
            f"{ranks.device.type}"
        )
        if source.reads_bytes:
            console.print("The model comes with no tokenizer, so each byte of text is a token.")
        if self.lora is not None:
            model = self.lora.apply(model, ranks.device)
            trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
            console.print(f"LoRA of rank {self.lora.rank} trains {trained:,} parameters.")
        return model


def _write_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # The tokenizers library reports a full disk as a bare Exception.
        raise OverbrimError(f"Cannot write the tokenizer to {folder}: {error}") from error
