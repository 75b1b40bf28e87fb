"""The options of ``overbrim finetune``."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import overbrim
from overbrim.cli.arguments import option
from overbrim.cli.finetune.corpus import Cutting
from overbrim.cli.finetune.data.decoding import check_encoding
from overbrim.cli.finetune.data.reading import RECORD_CHARACTERS, Reading
from overbrim.cli.finetune.job import Job
from overbrim.cli.finetune.lora import Lora
from overbrim.cli.finetune.recipe import Recipe
from overbrim.errors import InvalidInput

_LORA_RANK = 16


def _count(text: str) -> Any:
    return option("N", text, min=1)


def finetune(
    model: Annotated[
        str,
        Argument(metavar="MODEL", help="A Hub name, a folder, or a config to start from scratch."),
    ] = "HuggingFaceTB/SmolLM2-135M",
    data: Annotated[
        str | None,
        Argument(metavar="DATA", help="A file, a folder or a Hub name. Default: Python's manual."),
    ] = None,
    output: Annotated[
        Path | None, option("DIR", "A new or empty folder. Default: overbrim-output[-N].")
    ] = None,
    steps: Annotated[int | None, _count("Optimizer steps in all. Default: 30.")] = None,
    epochs: Annotated[float | None, option("X", "Passes over the data, for --steps.")] = None,
    batch_size: Annotated[int, _count("Sequences in one rank's micro-batch.")] = 2,
    accumulate: Annotated[int, _count("Micro-batches a step.")] = 1,
    seq_len: Annotated[
        int | None, option("N", "Tokens a sequence. Default: 128, or what replies need.", min=2)
    ] = None,
    lr: Annotated[float, option("X", "AdamW's highest rate.")] = 1e-4,
    warmup: Annotated[int, option("N", "Steps over which the rate rises.", min=0)] = 10,
    schedule: Annotated[str, option("KIND", "Then: constant, linear or cosine.")] = "constant",
    weight_decay: Annotated[float, option("X", "Of matrices, not of biases and norms.")] = 0.0,
    clip: Annotated[float, option("X", "The largest gradient norm; 0 for none.")] = 1.0,
    seed: Annotated[int, option("N", "For weights, order and dropout.", min=0, max=2**32)] = 0,
    lora: Annotated[bool, Option("--lora", help="Train low-rank adapters only.")] = False,
    lora_rank: Annotated[int | None, _count("Default: 16.")] = None,
    lora_alpha: Annotated[int | None, _count("Default: twice the rank.")] = None,
    lora_targets: Annotated[str | None, option("A,B", "Default: every linear layer.")] = None,
    eval_data: Annotated[str | None, option("DATA", "Default: the end of DATA.")] = None,
    eval_split: Annotated[str | None, option("NAME", "Of --eval-data, or of DATA.")] = None,
    eval_every: Annotated[int | None, _count("Steps between evaluations.")] = None,
    held_out: Annotated[int | None, _count("Sequences to evaluate on.")] = None,
    split: Annotated[str | None, option("NAME", "Of a folder or data set: train.")] = None,
    subset: Annotated[str | None, option("NAME", "Of a data set that has several.")] = None,
    columns: Annotated[str | None, option("A[,B]", "The text, or prompt,completion.")] = None,
    format: Annotated[str | None, option("KIND", "text, json, csv or parquet.")] = None,
    encoding: Annotated[str | None, option("NAME", "If the detected one is wrong.")] = None,
    chat_template: Annotated[str | None, option("FILE", "A Jinja file, or none.")] = None,
    packing: Annotated[bool, Option(help="Put several records in a sequence.")] = True,
    too_long: Annotated[
        str, option("WHAT", "For a reply beyond --seq-len: refuse, cut or skip.")
    ] = "refuse",
    max_records: Annotated[int | None, _count("Read only the first records.")] = None,
    max_record_chars: Annotated[
        int, option("N", "A larger record is refused.", min=1, max=2**31 - 1)
    ] = RECORD_CHARACTERS,
    save_every: Annotated[int | None, _count("Steps between checkpoints.")] = None,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint.")] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Log to OUTPUT/logs.")] = False,
    report: Annotated[Path | None, option("FILE.html", "Write a picture of the run.")] = None,
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the code that comes with MODEL.")
    ] = False,
    precision: Annotated[str, option("KIND", "auto, bf16, fp16 or fp32.")] = "auto",
    device_memory: Annotated[str | None, option("SIZE", "Budget, such as 24GiB.")] = None,
    host_memory: Annotated[str | None, option("SIZE", "Budget, such as 64GiB.")] = None,
    disk_dir: Annotated[str | None, option("DIR", "Where state may spill.")] = None,
    disk_space: Annotated[str | None, option("SIZE", "Budget there, such as 1TB.")] = None,
    state: Annotated[str, option("WHERE", "Optimizer state: auto, device, host or disk.")] = "auto",
    moments: Annotated[str, option("KIND", "AdamW's: fp32, or the lossy int8.")] = "fp32",
    weights: Annotated[str, option("HOW", "auto, resident or streamed.")] = "auto",
    activations: Annotated[str, option("HOW", "auto, keep, recompute or offload.")] = "auto",
    chunk_size: Annotated[str | None, option("SIZE", "Default: searched.")] = None,
    timeout: Annotated[float, option("SECONDS", "How long ranks wait for each other.")] = 600,
) -> None:
    """Fine-tune a Hugging Face causal language model on text, prompts or conversations."""
    _check_choice("--schedule", schedule, "constant", "linear", "cosine")
    _check_choice("--format", format, "text", "json", "csv", "parquet")
    _check_choice("--too-long", too_long, "refuse", "cut", "skip")
    if encoding is not None:
        check_encoding(encoding)
    names = _names("--columns", columns) or ()
    if len(names) > 2:
        raise InvalidInput(f"--columns {columns} names too many. Give TEXT or PROMPT,COMPLETION.")
    if not lora and (lora_rank, lora_alpha, lora_targets) != (None, None, None):
        raise InvalidInput("--lora-rank, --lora-alpha and --lora-targets need --lora. Add it.")
    rank, targets = lora_rank or _LORA_RANK, _names("--lora-targets", lora_targets)
    choices: dict[str, Any] = {"precision": precision, "state": state, "weights": weights}
    choices |= {"device_memory": device_memory, "host_memory": host_memory}
    choices |= {"disk_dir": disk_dir, "disk_space": disk_space, "moments": moments}
    choices |= {"activations": activations, "chunk_size": chunk_size, "timeout": timeout}
    Job(
        model=model,
        trust_remote_code=trust_remote_code,
        chat_template=chat_template,
        lora=Lora(rank=rank, alpha=lora_alpha or 2 * rank, targets=targets) if lora else None,
        data=data,
        split=split,
        eval_data=eval_data,
        eval_split=eval_split,
        reading=Reading(
            format=format,
            encoding=encoding,
            columns=names,
            subset=subset,
            record_characters=max_record_chars,
        ),
        cutting=Cutting(
            seq_len=seq_len,
            packing=packing,
            held_out=held_out,
            max_records=max_records,
            too_long=too_long,
        ),
        recipe=Recipe(
            steps=steps,
            epochs=epochs,
            batch_size=batch_size,
            accumulate=accumulate,
            lr=lr,
            warmup=warmup,
            schedule=schedule,
            weight_decay=weight_decay,
            clip=clip,
            seed=seed,
            save_every=save_every,
            eval_every=eval_every,
        ),
        config=overbrim.Config(**choices),
        output=output,
        resume=resume,
        tensorboard=tensorboard,
        report=report,
    ).run()


def _check_choice(flag: str, value: str | None, *choices: str) -> None:
    if value is not None and value not in choices:
        raise InvalidInput(f"{flag} {value} is unknown. Choose one of: {', '.join(choices)}.")


def _names(flag: str, text: str | None) -> tuple[str, ...] | None:
    if text is None:
        return None
    names = tuple(name.strip() for name in text.split(","))
    if not all(names) or len(set(names)) < len(names):
        raise InvalidInput(f"{flag} {text!r} must be different names, with commas between them.")
    return names
