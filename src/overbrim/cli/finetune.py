"""The options of ``overbrim finetune``."""

import signal
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from overbrim.cli import terminal
from overbrim.cli.config_file import ConfigFile, resolve_conflicts
from overbrim.cli.options import (
    count_option,
    data_options,
    model_options,
    option,
    training_options,
    with_options,
)
from overbrim.finetune.job import Job


@with_options(data_options, model_options, training_options)
def finetune(
    context: Context,
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A Hub name, a folder, or a config to start from scratch."),
    ] = "HuggingFaceTB/SmolLM2-135M",
    data: Annotated[
        str | None,
        Argument(metavar="DATA", help="A file, a folder or a Hub name. Default: Python's manual."),
    ] = None,
    config: ConfigFile = None,
    output: Annotated[
        Path | None, option("DIR", "A new or empty folder. Default: overbrim-output[-N].")
    ] = None,
    steps: Annotated[int | None, count_option("Optimizer steps in all. Default: 30.")] = None,
    epochs: Annotated[float | None, option("X", "Passes over the data, for --steps.")] = None,
    batch_size: Annotated[int, count_option("Sequences in one rank's micro-batch.")] = 2,
    accumulate: Annotated[int, count_option("Micro-batches a step.")] = 1,
    lr: Annotated[float, option("X", "AdamW's highest rate.")] = 1e-4,
    warmup: Annotated[int, option("N", "Steps over which the rate rises.", min=0)] = 10,
    schedule: Annotated[str, option("KIND", "Then: constant, linear or cosine.")] = "constant",
    weight_decay: Annotated[float, option("X", "Of matrices, not of biases and norms.")] = 0.0,
    clip: Annotated[float, option("X", "The largest gradient norm; 0 for none.")] = 1.0,
    seed: Annotated[int, option("N", "For weights, order and dropout.", min=0, max=2**32)] = 0,
    lora_alpha: Annotated[int | None, count_option("Default: twice the rank.")] = None,
    merge: Annotated[bool, Option(help="With --lora, write the merged model.")] = False,
    eval_every: Annotated[int | None, count_option("Steps between evaluations.")] = None,
    sample: Annotated[
        list[str] | None, option("PROMPT", "Print the model's reply before and after. Repeatable.")
    ] = None,
    save_every: Annotated[int | None, count_option("Steps between checkpoints.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint.")] = False,
    tensorboard: Annotated[bool, Option(help="Log to OUTPUT/logs.")] = False,
    report: Annotated[Path | None, option("FILE.html", "Write a picture of the run.")] = None,
    chunk_size: Annotated[str | None, option("SIZE", "Default: searched.")] = None,
    timeout: Annotated[float, option("SECONDS", "How long ranks wait for each other.")] = 600,
    **_: Any,
) -> None:
    """Fine-tune a Hugging Face causal language model on text, prompts or conversations."""
    # The context holds paths as text.
    options = resolve_conflicts(context) | {"output": output, "report": report}
    if not Job(options, terminal.console()).run():
        raise Exit(128 + signal.SIGTERM)
