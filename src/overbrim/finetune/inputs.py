"""The options that decide which tokens a run sees. ``finetune`` and ``data`` share them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from overbrim.errors import InvalidInput
from overbrim.finetune.corpus import Sequencing
from overbrim.finetune.data.reading import Reading, column_key
from overbrim.finetune.data.sources import Data
from overbrim.finetune.data.tokenizing import Tokenizing
from overbrim.finetune.settings import check_choice, fields_of, split_names

if TYPE_CHECKING:
    from overbrim.finetune.source import Source


class Inputs:
    def __init__(self, options: Mapping[str, Any]) -> None:
        check_choice("--format", options["format"], "text", "json", "csv", "parquet")
        check_choice("--too-long", options["too_long"], "refuse", "cut", "skip")
        columns = split_names("--columns", options["columns"]) or ()
        if len(columns) > 2:
            raise InvalidInput(
                f"--columns {options['columns']} names too many. Give TEXT or PROMPT,COMPLETION."
            )
        ignored = split_names("--ignore-columns", options["ignore_columns"]) or ()
        self.reading = Reading(
            **{name: options[name] for name in ("format", "encoding", "subset")},
            columns=columns,
            ignore_columns=frozenset(map(column_key, ignored)),
            record_characters=options["max_record_chars"],
        )
        self.sequencing = Sequencing(**fields_of(Sequencing, options))
        self.model: str = options["model"]
        self._options = options

    def find_data(self) -> list[Data]:
        """Return the training data, and then any evaluation data."""
        data, split = self._options["data"], self._options["split"]
        eval_data, eval_split = self._options["eval_data"], self._options["eval_split"]
        if data is None and (split or (eval_split and not eval_data)):
            raise InvalidInput("--split and --eval-split describe DATA, and none was given.")
        found = [Data(data, split, self.reading)]
        if eval_data is not None or eval_split is not None:
            found.append(Data(data if eval_data is None else eval_data, eval_split, self.reading))
            if shared := sorted(found[0].files() & found[1].files()):
                raise InvalidInput(
                    f"{shared[0]} is both training and evaluation data. Move it, or choose the "
                    "training files with --split."
                )
        applicable = {name for each in found for name in each.applicable_options()}
        for name, subject in {
            "format": "data files",
            "encoding": "text, JSON or CSV files",
            "columns": "records with columns",
            "ignore_columns": "records with columns",
            "subset": "a data set with subsets",
        }.items():
            if getattr(self.reading, name) and name not in applicable:
                flag = name.replace("_", "-")
                raise InvalidInput(f"--{flag} is for {subject}, and none was given. Leave it out.")
        return found

    def open_source(self) -> Source:
        from overbrim.finetune.source import Source  # Imports transformers, which is slow.

        return Source(self.model, trust_remote_code=self._options["trust_remote_code"])

    def tokenizing(self, source: Source) -> Tokenizing:
        return Tokenizing(
            source.tokenizer,
            self.reading,
            template_name=source.choose_template(self._options["chat_template"]),
            most_tokens=source.sequence_lengths(self.sequencing.seq_len)[1],
            too_long=self.sequencing.too_long,
        )
