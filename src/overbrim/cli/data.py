"""``overbrim data``."""

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from rich.console import Console
from typer import Argument, Option

from overbrim.cli import terminal
from overbrim.cli.config_file import ConfigFile
from overbrim.cli.options import count_option, data_options, model_options, with_options
from overbrim.errors import InvalidInput
from overbrim.finetune import inputs, preview
from overbrim.finetune.corpus import Corpus, TooShort
from overbrim.finetune.data.reading import Notes
from overbrim.finetune.data.store import Store
from overbrim.finetune.progress import reading_ticker
from overbrim.platform.extras import require_transformers

_SHOWN = 3


@with_options(data_options, model_options)
def data(
    context: typer.Context,
    model: Annotated[
        str, Argument(metavar="MODEL", help="Only its tokenizer and config are read.")
    ],
    data: Annotated[str, Argument(metavar="DATA", help="A file, a folder or a Hub name.")],
    config: ConfigFile = None,
    show: Annotated[int | None, count_option("Records to print. Default: 3.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print each record as a line of JSON.")] = False,
    **options: Any,
) -> None:
    """Show what finetune would see and learn, without loading any weights."""
    if as_json and show is not None:
        raise InvalidInput("--json prints every record. For fewer, give --max-records, not --show.")
    given = inputs.Inputs(context.params)
    require_transformers("data")
    found, source = given.find_data(), given.open_source()
    # With --json, standard output holds the records alone.
    console, notes = terminal.console(stderr=as_json), given.reading.notes
    corpus = Corpus(given.tokenizing(source), given.sequencing, seed=0)
    with ExitStack() as cleanup:
        for each in found:
            tick = reading_ticker(console, each.name, lambda: None)
            corpus.read(each, Path(tempfile.gettempdir()), cleanup, tick)
        source.check_vocabulary(max(store.largest_token for store in corpus.stores))
        try:
            outline = corpus.pack(*source.sequence_lengths(options["seq_len"]))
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
