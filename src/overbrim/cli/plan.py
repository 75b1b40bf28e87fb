"""``overbrim plan``."""

import json
from dataclasses import asdict, replace
from typing import Annotated, Any

import torch
import typer
from typer import Argument, Option

from overbrim.cli import terminal
from overbrim.cli.options import model_options, option, training_options, with_options
from overbrim.errors import DoesNotFit, InvalidInput
from overbrim.finetune.lora import Lora
from overbrim.finetune.settings import config_from
from overbrim.forecast.longest import Observer, longest_fitting
from overbrim.forecast.predict import plan_for_gpu
from overbrim.forecast.result import Forecast
from overbrim.platform.extras import require_transformers
from overbrim.platform.gpu_models import find_gpu_model


@with_options(model_options, training_options)
def plan(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hub name, a folder or a config.json.")],
    batch_size: Annotated[int, option("N", "Sequences in one rank's micro-batch.", min=1)],
    seq_len: Annotated[str, option("N", "Tokens a sequence, or max for the most that fit.")],
    gpu: Annotated[str | None, option("NAME", "A card that is not here, such as 4090.")] = None,
    ranks: Annotated[int, option("N", "GPUs in all.", min=1)] = 1,
    micro_batches: Annotated[int, option("N", "Accumulated for each step.", min=1)] = 1,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    **options: Any,
) -> None:
    """Predict the memory and speed of training a causal language model with AdamW."""
    length = _length(seq_len)
    if options["disk_dir"] is None and options["disk_space"]:
        options["disk_dir"] = "."  # To size a disk, its folder does not matter.
    adapters, config = Lora.from_options(options), config_from(options)
    card = None if gpu is None else find_gpu_model(gpu)
    require_transformers("plan")
    from overbrim.finetune.source import meta_model  # Imports transformers, which is slow.

    network = meta_model(model, options["trust_remote_code"], adapters)

    def forecast_for(length: int, observe: Observer | None = None) -> Forecast:
        tokens = torch.ones((), dtype=torch.long).expand(batch_size, length)
        return plan_for_gpu(
            card,
            network,
            torch.optim.AdamW(network.parameters()),
            config,
            example_inputs={"input_ids": tokens, "labels": tokens},
            ranks=ranks,
            micro_batches=micro_batches,
            observe=observe,
        )

    try:
        if length is None:
            length, found = longest_fitting(forecast_for, config.activations)
        else:
            found = forecast_for(length)
    except DoesNotFit as error:
        if as_json:
            typer.echo(json.dumps({"fits": False, "reason": str(error)}, indent=2))
        raise
    if adapters is not None:
        found = replace(found, notes=(*found.notes, adapters.describe(network)))
    limit = getattr(network.config.get_text_config(), "max_position_embeddings", None)
    if isinstance(limit, int) and 0 < limit < length:
        note = f"--seq-len {length} is more than the {limit} positions in the model's config."
        found = replace(found, notes=(*found.notes, note))
    speed = found.step_seconds and ranks * micro_batches * batch_size * length / found.step_seconds
    if as_json:
        figures = {"fits": True, "seq_len": length, **asdict(found), "tokens_per_second": speed}
        typer.echo(json.dumps(figures, indent=2))
        return
    heading = f"{model}: {micro_batches} x {batch_size} x {length} tokens a step on each rank"
    terminal.console().print(f"{heading}, {speed:,.0f} tokens/s in all\n{found}")


def _length(seq_len: str) -> int | None:
    if seq_len == "max":
        return None
    if not (seq_len.isdecimal() and int(seq_len)):
        raise InvalidInput(f"--seq-len {seq_len!r} is not a length. Give 1 or more, or max.")
    return int(seq_len)
