"""The options that several commands share, in groups."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from typer import Option

from overbrim.finetune.data.reading import RECORD_CHARACTERS
from overbrim.finetune.lora import DEFAULT_RANK

Function = Callable[..., None]


def option(metavar: str, text: str, **limits: Any) -> Any:
    return Option(metavar=metavar, help=text, **limits)


def count_option(text: str, **limits: Any) -> Any:
    return option("N", text, min=1, **limits)


def set_parameters(command: Function, parameters: Sequence[inspect.Parameter]) -> None:
    """Replace the signature from which typer makes a command's arguments and options."""
    named = [each.replace(kind=each.KEYWORD_ONLY) for each in parameters]
    vars(command)["__signature__"] = inspect.Signature(named)
    command.__annotations__ = {each.name: each.annotation for each in named}


def with_options(*groups: Function) -> Callable[[Function], Function]:
    """Add each group's parameters to a command, which receives them in its ``**options``."""

    def decorate(command: Function) -> Function:
        signatures = (inspect.signature(each, eval_str=True) for each in (command, *groups))
        found = (each for signature in signatures for each in signature.parameters.values())
        set_parameters(command, [each for each in found if each.kind is not each.VAR_KEYWORD])
        return command

    return decorate


def data_options(
    seq_len: Annotated[
        int | None, option("N", "Tokens a sequence. Default: 128, or what replies need.", min=2)
    ] = None,
    eval_data: Annotated[str | None, option("DATA", "Default: the end of DATA.")] = None,
    eval_split: Annotated[str | None, option("NAME", "Of --eval-data, or of DATA.")] = None,
    held_out: Annotated[int | None, count_option("Sequences to evaluate on.")] = None,
    split: Annotated[str | None, option("NAME", "Of a folder or data set: train.")] = None,
    subset: Annotated[str | None, option("NAME", "Of a data set that has several.")] = None,
    columns: Annotated[str | None, option("A[,B]", "The text, or prompt,completion.")] = None,
    ignore_columns: Annotated[
        str | None, option("A,B", "Columns and message keys to leave out.")
    ] = None,
    format: Annotated[str | None, option("KIND", "text, json, csv or parquet.")] = None,
    encoding: Annotated[str | None, option("NAME", "If the detected one is wrong.")] = None,
    chat_template: Annotated[str | None, option("FILE", "A Jinja file, or none.")] = None,
    packing: Annotated[bool, Option(help="Put several records in a sequence.")] = True,
    too_long: Annotated[
        str, option("WHAT", "For a reply beyond --seq-len: refuse, cut or skip.")
    ] = "refuse",
    max_records: Annotated[int | None, count_option("Read only the first records.")] = None,
    max_record_chars: Annotated[
        int, count_option("A larger record is refused.", max=2**31 - 1)
    ] = RECORD_CHARACTERS,
) -> None:
    """The options that decide which tokens a run sees."""


def model_options(
    trust_remote_code: Annotated[
        bool, Option("--trust-remote-code", help="Run the code that comes with MODEL.")
    ] = False,
) -> None:
    """The options for reading MODEL."""


def training_options(
    lora: Annotated[bool, Option(help="Train low-rank adapters only.")] = False,
    lora_rank: Annotated[int | None, count_option(f"Default: {DEFAULT_RANK}.")] = None,
    lora_targets: Annotated[
        str | None, option("A,B", "Default: the projections of every block.")
    ] = None,
    quantize: Annotated[
        str | None, option("KIND", "With --lora, the lossy nf4, mxfp4, int8 or fp8.")
    ] = None,
    precision: Annotated[str, option("KIND", "auto, bf16, fp16 or fp32.")] = "auto",
    device_memory: Annotated[str | None, option("SIZE", "Each rank's, such as 24GiB.")] = None,
    host_memory: Annotated[str | None, option("SIZE", "Each rank's, such as 64GiB.")] = None,
    disk_dir: Annotated[str | None, option("DIR", "Where state may spill.")] = None,
    disk_space: Annotated[str | None, option("SIZE", "Each rank's, such as 1TB.")] = None,
    state: Annotated[str, option("WHERE", "Optimizer state: auto, device, host or disk.")] = "auto",
    gradients: Annotated[str, option("KIND", "Their sum: auto, fp32 or working.")] = "auto",
    moments: Annotated[str, option("KIND", "AdamW's: fp32, or the lossy int8.")] = "fp32",
    weights: Annotated[str, option("HOW", "auto, resident or streamed.")] = "auto",
    activations: Annotated[str, option("HOW", "auto, keep, recompute or offload.")] = "auto",
    compile: Annotated[
        bool | None, Option(help="Compile the blocks. Default: where it pays.")
    ] = None,
    fp8: Annotated[bool, Option(help="Lossy: the blocks' large matmuls run in fp8.")] = False,
) -> None:
    """The adapters, and the fields of ``Config`` that decide memory and speed."""
