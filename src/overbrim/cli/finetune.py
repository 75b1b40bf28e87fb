"""The options of ``overbrim finetune``."""

from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

import overbrim
from overbrim.cli.arguments import Compile, Fp8, check_choice, count_option, option
from overbrim.finetune import inputs, settings
from overbrim.finetune.data.reading import RECORD_CHARACTERS
from overbrim.finetune.job import Job
from overbrim.finetune.lora import Lora, LoraRank, LoraTargets, Quantize, UseLora
from overbrim.finetune.recipe import Recipe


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
    config: settings.ConfigFile = None,
    output: Annotated[
        Path | None, option("DIR", "A new or empty folder. Default: overbrim-output[-N].")
    ] = None,
    steps: Annotated[int | None, count_option("Optimizer steps in all. Default: 30.")] = None,
    epochs: Annotated[float | None, option("X", "Passes over the data, for --steps.")] = None,
    batch_size: Annotated[int, count_option("Sequences in one rank's micro-batch.")] = 2,
    accumulate: Annotated[int, count_option("Micro-batches a step.")] = 1,
    seq_len: inputs.SeqLen = None,
    lr: Annotated[float, option("X", "AdamW's highest rate.")] = 1e-4,
    warmup: Annotated[int, option("N", "Steps over which the rate rises.", min=0)] = 10,
    schedule: Annotated[str, option("KIND", "Then: constant, linear or cosine.")] = "constant",
    weight_decay: Annotated[float, option("X", "Of matrices, not of biases and norms.")] = 0.0,
    clip: Annotated[float, option("X", "The largest gradient norm; 0 for none.")] = 1.0,
    seed: Annotated[int, option("N", "For weights, order and dropout.", min=0, max=2**32)] = 0,
    lora: UseLora = False,
    lora_rank: LoraRank = None,
    lora_alpha: Annotated[int | None, count_option("Default: twice the rank.")] = None,
    lora_targets: LoraTargets = None,
    quantize: Quantize = None,
    merge: Annotated[bool, Option(help="With --lora, write the merged model.")] = False,
    eval_data: inputs.EvalData = None,
    eval_split: inputs.EvalSplit = None,
    eval_every: Annotated[int | None, count_option("Steps between evaluations.")] = None,
    held_out: inputs.HeldOut = None,
    sample: Annotated[
        list[str] | None, option("PROMPT", "Print the model's reply before and after. Repeatable.")
    ] = None,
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
    save_every: Annotated[int | None, count_option("Steps between checkpoints.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint.")] = False,
    tensorboard: Annotated[bool, Option(help="Log to OUTPUT/logs.")] = False,
    report: Annotated[Path | None, option("FILE.html", "Write a picture of the run.")] = None,
    trust_remote_code: inputs.TrustRemoteCode = False,
    precision: Annotated[str, option("KIND", "auto, bf16, fp16 or fp32.")] = "auto",
    device_memory: Annotated[str | None, option("SIZE", "Budget, such as 24GiB.")] = None,
    host_memory: Annotated[str | None, option("SIZE", "Budget, such as 64GiB.")] = None,
    disk_dir: Annotated[str | None, option("DIR", "Where state may spill.")] = None,
    disk_space: Annotated[str | None, option("SIZE", "Budget there, such as 1TB.")] = None,
    state: Annotated[str, option("WHERE", "Optimizer state: auto, device, host or disk.")] = "auto",
    gradients: Annotated[str, option("KIND", "Their sum: auto, fp32 or working.")] = "auto",
    moments: Annotated[str, option("KIND", "AdamW's: fp32, or the lossy int8.")] = "fp32",
    weights: Annotated[str, option("HOW", "auto, resident or streamed.")] = "auto",
    activations: Annotated[str, option("HOW", "auto, keep, recompute or offload.")] = "auto",
    compile: Compile = None,
    fp8: Fp8 = False,
    chunk_size: Annotated[str | None, option("SIZE", "Default: searched.")] = None,
    timeout: Annotated[float, option("SECONDS", "How long ranks wait for each other.")] = 600,
) -> None:
    """Fine-tune a Hugging Face causal language model on text, prompts or conversations."""
    options = settings.resolve_conflicts(context)
    check_choice("--schedule", schedule, "constant", "linear", "cosine")
    given = inputs.Inputs.from_options(options)
    adapters = Lora.from_options(options)
    if adapters is not None:
        options |= {"lora_rank": adapters.rank, "lora_alpha": adapters.alpha}
    compiling: dict[str, Any] = {
        "compile": "auto" if options["compile"] is None else options["compile"]
    }
    Job(
        inputs=given,
        lora=adapters,
        merge=bool(options["merge"]),
        recipe=Recipe(**_fields_of(Recipe, options)),
        config=overbrim.Config(**_fields_of(overbrim.Config, options) | compiling),
        output=output,
        resume=resume,
        tensorboard=tensorboard,
        report=report,
        samples=sample or (),
        options=options,
    ).run()


def _fields_of(kind: Any, options: dict[str, Any]) -> dict[str, Any]:
    """An option goes to the field of its name."""
    return {each.name: options[each.name] for each in fields(kind) if each.name in options}
