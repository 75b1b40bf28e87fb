"""``overbrim data``."""

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console
from typer import Argument, Option

from overbrim.cli import terminal
from overbrim.cli.arguments import count_option
from overbrim.cli.extras import require_transformers
from overbrim.errors import InvalidInput
from overbrim.finetune import inputs, preview, settings
from overbrim.finetune.corpus import Corpus, TooShort
from overbrim.finetune.data.reading import RECORD_CHARACTERS, Notes
from overbrim.finetune.data.store import Store
from overbrim.finetune.progress import reading_ticker

_SHOWN = 3


def data(
    context: typer.Context,
    model: Annotated[
        str, Argument(metavar="MODEL", help="Only its tokenizer and config are read.")
    ],
    data: Annotated[str, Argument(metavar="DATA", help="A file, a folder or a Hub name.")],
    config: settings.ConfigFile = None,
    show: Annotated[int | None, count_option("Records to print. Default: 3.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print each record as a line of JSON.")] = False,
    seq_len: inputs.SeqLen = None,
    eval_data: inputs.EvalData = None,
    eval_split: inputs.EvalSplit = None,
    held_out: inputs.HeldOut = None,
    split: inputs.Split = None,
    subset: inputs.Subset = None,
    columns: inputs.Columns = None,
    ignore_columns: inputs.IgnoreColumns = None,
    format: inputs.Format = None,
    encoding: inputs.Encoding = None,
    chat_template: inputs.ChatTemplate = None,
    packing: inputs.Packing = True,
    too_long: inputs.TooLong = "refuse",
    max_records: inputs.MaxRecords = None,
    max_record_chars: inputs.MaxRecordChars = RECORD_CHARACTERS,
    trust_remote_code: inputs.TrustRemoteCode = False,
) -> None:
    """Show what finetune would see and learn, without loading any weights."""
    if as_json and show is not None:
        raise InvalidInput("--json prints every record. For fewer, give --max-records, not --show.")
    given = inputs.Inputs.from_options(context.params)
    require_transformers("data")
    found, source = given.find_data(), given.open_source()
    # With --json, standard output holds the records alone.
    console, notes = terminal.console(stderr=as_json), given.reading.notes
    corpus = Corpus(given.tokenizing(source), given.sequencing, notes, seed=0)
    with ExitStack() as cleanup:
        for each in found:
            tick = reading_ticker(console, each.name, lambda: None)
            corpus.read(each, Path(tempfile.gettempdir()), cleanup, tick)
        source.check_vocabulary(max(store.largest_token for store in corpus.stores))
        try:
            outline = corpus.pack(*source.sequence_lengths(seq_len))
            sequences = outline.describe()
        except TooShort as error:
            sequences = f"Note: finetune would stop, since {error}"
        for number, tokens in enumerate(corpus.stores[0].records(), 1):
            if as_json:
                runs = list(preview.decoded_runs(source.tokenizer, tokens))
                seen = "".join(text for text, _ in runs)
                learned = "".join(text for text, is_learned in runs if is_learned)
                print(json.dumps({"seen": seen, "learned": learned}))
            elif number <= (show or _SHOWN):
                preview.print_record(console, f"Record {number}", source.tokenizer, tokens)
                console.print()
            else:
                break
        if not as_json:
            _print_counts(console, corpus, notes)
            console.print(sequences)
    for line in notes.lines():
        console.print(f"Note: {line}")


def _print_counts(console: Console, corpus: Corpus, notes: Notes) -> None:
    for index, title in enumerate(("Data", "Evaluation data")[: len(corpus.stores)]):
        console.print(f"{title}: {corpus.describe(index)}\n{_lengths(corpus.stores[index])}")
    console.print(
        f"Records skipped: {notes.count('skipped a record', 'skipped a conversation'):,}; "
        f"cut: {notes.count('cut a record'):,}"
    )


def _lengths(store: Store) -> str:
    lengths = np.fromiter((end - start for start, end, _ in store.spans()), np.int64)
    shares = {"least": 0, "median": 50, "90%": 90, "99%": 99, "most": 100}
    found = np.percentile(lengths, list(shares.values()), method="inverted_cdf")
    return "Tokens a record: " + ", ".join(
        f"{name} {length:,}" for name, length in zip(shares, found.tolist(), strict=True)
    )
