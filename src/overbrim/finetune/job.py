"""One run from start to end, with its checks made from the cheapest to the dearest."""

from __future__ import annotations

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from rich.console import Console

import overbrim
from overbrim.errors import InvalidInput
from overbrim.finetune.corpus import Corpus, Outline
from overbrim.finetune.data.sources import Data
from overbrim.finetune.folder import choose_output, saved_extra
from overbrim.finetune.inputs import Inputs
from overbrim.finetune.lora import Lora
from overbrim.finetune.output import ADAPTER, Output, add_stop_tokens, writing
from overbrim.finetune.preview import Sampler, print_record
from overbrim.finetune.progress import reading_ticker
from overbrim.finetune.ranks import Ranks
from overbrim.finetune.recipe import Recipe
from overbrim.finetune.settings import check_choice, config_from, fields_of, write_settings
from overbrim.finetune.training import Training
from overbrim.platform.extras import require, require_transformers
from overbrim.reporting.collector import check_report_path

if TYPE_CHECKING:
    from overbrim.finetune.source import Source


class Job:
    """``options`` holds every option of the command by name. The output folder records them."""

    def __init__(self, options: dict[str, Any], console: Console) -> None:
        check_choice("--schedule", options["schedule"], "constant", "linear", "cosine")
        self.inputs, self.lora = Inputs(options), Lora.from_options(options)
        if self.lora is not None:
            options = options | {"lora_rank": self.lora.rank, "lora_alpha": self.lora.alpha}
        self.recipe, self.config = Recipe(**fields_of(Recipe, options)), config_from(options)
        self.merge, self.resume = bool(options["merge"]), bool(options["resume"])
        self.output: Path | None = options["output"]
        self.report: Path | None = options["report"]
        self.options, self.console = options, console

    def run(self) -> bool:
        """Return False if SIGTERM stopped the run, which a checkpoint then holds."""
        require_transformers("finetune")
        if self.lora is not None:
            require("peft", "--lora", "finetune")
        if self.options["tensorboard"]:
            require("tensorboard", "--tensorboard", "finetune")
        ranks = Ranks(self.config._timeout_seconds())
        self.console.quiet = ranks.index > 0
        data: list[Data] = []
        ranks.on_first_rank(lambda: data.extend(self.inputs.find_data()))
        existed = self.output is not None and self.output.exists()
        folder = ranks.on_first_rank(lambda: choose_output(self.output, resume=self.resume))
        try:
            ranks.on_first_rank(self._check_report)
            with ExitStack() as cleanup:
                return self._run(data, folder, ranks, cleanup)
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

    def _run(self, data: list[Data], folder: Path, ranks: Ranks, cleanup: ExitStack) -> bool:
        console, inputs = self.console, self.inputs
        source = inputs.open_source()
        if self.lora is not None and source.from_scratch:
            raise InvalidInput(f"--lora adapts weights, and {inputs.model} has none. Leave it out.")
        lengths = source.sequence_lengths(inputs.sequencing.seq_len)
        # How the run began, which its checkpoints record. One of an earlier release lacks some.
        began: dict[str, Any] = {"legacy_chats": False, "text_only": False}
        if self.resume:
            saved = ranks.on_first_rank(lambda: saved_extra(folder))
            began = {key: saved.get(key, True) for key in began}
            began["lora_targets"] = saved.get("lora_targets")
        inputs.reading.legacy = began["legacy_chats"]
        tokenizing = inputs.tokenizing(source)
        corpus = Corpus(tokenizing, inputs.sequencing, self.recipe.seed)

        def read() -> Outline:
            for each in data:
                tick = reading_ticker(console, each.name, ranks.keep_waiting)
                corpus.read(each, folder, cleanup, tick)
            outline = corpus.pack(*lengths)
            self._describe_data(corpus, outline, ranks)
            print_record(console, "Record 1", source.tokenizer, next(corpus.stores[0].records()))
            return replace(outline, fingerprint=f"{outline.fingerprint}-{self.lora}")

        outline = ranks.on_first_rank(read)
        source.check_vocabulary(outline.largest_token)
        prompts = self.options["sample"] or ()
        sampler = Sampler(prompts, tokenizing, outline.kinds, source.positions(lengths[1]))
        model, output = self._build(source, outline, folder, ranks, began)
        steps = self.recipe.total_steps(outline.training, ranks.count)

        def record_settings() -> None:
            resolved = {"seq_len": outline.seq_len, "steps": None if self.recipe.epochs else steps}
            with writing(folder):
                write_settings(folder, {**self.options, **resolved})

        training = Training(model, self.config, corpus, outline, self.recipe, ranks, console)
        training.extra |= began
        training.after_save = lambda: ranks.on_first_rank(record_settings)
        with training.deferring_sigterm():
            if self.resume:
                training.resume(folder)
            else:
                training.begin()
            sampler.print(training.model, ranks.device, console, "before")
            logs = folder / "logs" if self.options["tensorboard"] else None
            if not training.run(folder, logs, self.report):
                return False
            output.write(training.model, ranks)
            if self.merge:
                tokens = ranks.on_first_rank(lambda: corpus.held_out(0, 1)[0])
                console.print(output.verify_merged(training.model, self.config, tokens, ranks))

            def write_notes() -> None:
                record_settings()
                facts = {"Data": corpus.describe(), **training.summary()}
                output.write_model_card(inputs.model, facts)

            ranks.on_first_rank(write_notes)
        sampler.print(training.model, ranks.device, console, "after")
        if self.merge:
            console.print(f"Wrote the adapter to {folder / ADAPTER}")
        what = "merged model" if self.merge else "adapter" if self.lora else "model"
        console.print(f"Wrote the {what} to {folder}")
        return True

    def _describe_data(self, corpus: Corpus, outline: Outline, ranks: Ranks) -> None:
        steps = self.recipe.total_steps(outline.training, ranks.count)
        size = self.recipe.step_sequences(ranks.count)
        self.console.print(
            f"Data: {corpus.describe()}\n{outline.describe()}; {steps:,} steps of {size} make "
            f"{steps * size / outline.training:.3g} epochs"
        )
        for line in self.inputs.reading.notes.lines():
            self.console.print(f"Note: {line}")

    def _build(
        self, source: Source, outline: Outline, folder: Path, ranks: Ranks, began: dict[str, Any]
    ) -> tuple[Any, Output]:
        """Build the model as the run began, and add to ``began`` the targets of its adapters."""
        torch.manual_seed(self.recipe.seed)
        # Release 0.1 took the language model out of a multimodal one, and its runs go on so.
        model = source.build(ranks.device, text_only=began["text_only"], in_full=self.lora is None)
        self.console.print(
            f"Model: {self.inputs.model}, {model.num_parameters():,} parameters, "
            f"{'from scratch' if source.from_scratch else 'pretrained'}, on {ranks.count} x "
            f"{ranks.device.type}"
        )
        for remark in source.remarks(model):
            self.console.print(remark)
        if added := add_stop_tokens(model, outline.stop_tokens):
            names = " and ".join(source.tokenizer.convert_ids_to_tokens(added))
            self.console.print(f"The tuned model will also stop at {names}, as the data does.")
            if self.lora is not None and not self.merge:
                self.console.print(
                    "Note: with an adapter, Transformers uses the base's generation config. Give "
                    "generate the one in the output folder, or add --merge."
                )
        output = Output(folder, source, model, lora=self.lora is not None, merge=self.merge)
        if self.lora is not None:
            if not self.resume:
                began["lora_targets"] = self.lora.choose_targets(model)
            targets = began["lora_targets"] or self.lora.unrecorded_targets(model)
            model = self.lora.apply(model, targets, ranks.device)
            self.console.print(self.lora.describe(model))
            # Before 0.3, a checkpoint held frozen weights rounded to the working dtype.
            if self.merge and began["lora_targets"] is None and self.config.quantize is None:
                output.merge_into_source_weights(model)
        checkpoints = self.recipe.save_every is not None
        ranks.on_first_rank(lambda: output.check(model, self.config, checkpoints=checkpoints))
        return model, output
