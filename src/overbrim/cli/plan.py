"""``overbrim plan``."""

import json
import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer import Argument, Option

from overbrim.cli import terminal
from overbrim.cli.arguments import (
    Compile,
    Fp8,
    check_model_name,
    option,
    refuse_untrusted,
    unbuildable_config,
    unreadable_config,
)
from overbrim.cli.extras import require, require_transformers
from overbrim.config import Config
from overbrim.errors import DoesNotFit, InvalidInput
from overbrim.finetune import architectures
from overbrim.finetune.inputs import TrustRemoteCode
from overbrim.finetune.lora import Lora, LoraRank, LoraTargets, Quantize, UseLora
from overbrim.forecast.longest import Observer, longest_fitting
from overbrim.forecast.predict import plan_for_gpu
from overbrim.forecast.result import Forecast
from overbrim.integrations.pretrained_quantized import declared_kind, take_quantization
from overbrim.platform.gpu_models import find_gpu_model


def plan(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hub name, a folder or a config.json.")],
    batch_size: Annotated[int, option("N", "Sequences in one rank's micro-batch.", min=1)],
    seq_len: Annotated[str, option("N", "Tokens a sequence, or max for the most that fit.")],
    gpu: Annotated[str | None, option("NAME", "A card that is not here, such as 4090.")] = None,
    device_memory: Annotated[str | None, option("SIZE", "Each rank's, such as 24GiB.")] = None,
    host_memory: Annotated[str | None, option("SIZE", "Each rank's, such as 64GiB.")] = None,
    disk_dir: Annotated[str | None, option("DIR", "Where state may spill.")] = None,
    disk_space: Annotated[str | None, option("SIZE", "Each rank's, such as 1TB.")] = None,
    ranks: Annotated[int, option("N", "GPUs in all.", min=1)] = 1,
    micro_batches: Annotated[int, option("N", "Accumulated for each step.", min=1)] = 1,
    lora: UseLora = False,
    lora_rank: LoraRank = None,
    lora_targets: LoraTargets = None,
    quantize: Quantize = None,
    precision: Annotated[str, option("KIND", "auto, bf16, fp16 or fp32.")] = "auto",
    activations: Annotated[str, option("HOW", "auto, keep, recompute or offload.")] = "auto",
    state: Annotated[str, option("WHERE", "auto, device, host or disk.")] = "auto",
    gradients: Annotated[str, option("KIND", "Their sum: auto, fp32 or working.")] = "auto",
    moments: Annotated[str, option("KIND", "AdamW's: fp32, or the lossy int8.")] = "fp32",
    weights: Annotated[str, option("HOW", "auto, resident or streamed.")] = "auto",
    compile: Compile = None,
    fp8: Fp8 = False,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Predict the memory and speed of training a causal language model with AdamW."""
    length = _length(seq_len)
    choices: dict[str, Any] = {"precision": precision, "activations": activations}
    choices |= {"state": state, "weights": weights, "moments": moments, "gradients": gradients}
    choices |= {"compile": "auto" if compile is None else compile, "fp8": fp8}
    # To size a disk, its folder does not matter.
    choices |= {
        "disk_dir": "." if disk_dir is None and disk_space else disk_dir,
        "disk_space": disk_space,
    }
    adapting = {"lora": lora, "lora_rank": lora_rank, "lora_targets": lora_targets}
    choices["quantize"] = quantize
    adapters = Lora.from_options(adapting | choices)
    config = Config(device_memory=device_memory, host_memory=host_memory, **choices)
    card = None if gpu is None else find_gpu_model(gpu)
    require_transformers("plan")
    network, stored_kind = _build(model, trust_remote_code)
    if stored_kind is not None:
        if adapters is None or quantize not in (None, stored_kind):
            raise InvalidInput(
                f"{model} is quantized already, so only adapters can be trained on it, as it is. "
                "Give --lora, and leave --quantize out."
            )
        config = replace(config, quantize=stored_kind)
    if adapters is not None:
        require("peft", "--lora", "finetune")
        network = adapters.apply(network, adapters.choose_targets(network), torch.device("meta"))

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
            length, found = longest_fitting(forecast_for, activations)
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
        typer.echo(
            json.dumps(
                {"fits": True, "seq_len": length, **asdict(found), "tokens_per_second": speed},
                indent=2,
            )
        )
        return
    heading = f"{model}: {micro_batches} x {batch_size} x {length} tokens a step on each rank"
    terminal.console().print(f"{heading}, {speed:,.0f} tokens/s in all\n{found}")


def _length(seq_len: str) -> int | None:
    if seq_len == "max":
        return None
    if not (seq_len.isdecimal() and int(seq_len)):
        raise InvalidInput(f"--seq-len {seq_len!r} is not a length. Give 1 or more, or max.")
    return int(seq_len)


def _build(name: str, trusted: bool) -> tuple[Any, Any]:
    """Return the model on the meta device, and its files' quantization. Only the config is read."""
    import transformers  # Slow, and the other commands may not need it.

    path = Path(os.path.expanduser(name))
    check_model_name(name)
    try:
        config = transformers.AutoConfig.from_pretrained(str(path), trust_remote_code=trusted)
    except Exception as error:  # The Hub's, JSON's and the config's own checks share no base.
        refuse_untrusted(name, error, trusted)
        raise unreadable_config(name, error) from error
    if obstacle := architectures.obstacle(config):
        raise InvalidInput(f"{name} {obstacle}. Plan it from Python, with overbrim.plan.")
    declared = take_quantization(name, config)
    config.get_text_config().use_cache = False
    try:
        with torch.device("meta"):
            auto = architectures.auto_class(config)
            network = auto.from_config(config, dtype=torch.float32, trust_remote_code=trusted)
    except Exception as error:  # A constructor may raise anything at sizes that do not agree.
        raise unbuildable_config(name, error) from error
    architectures.restrict_to_text(network)
    return network, None if declared is None else declared_kind(declared)
