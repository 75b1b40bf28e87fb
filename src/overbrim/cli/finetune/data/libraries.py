"""Rows from pyarrow, for Parquet, and from datasets, for the Hub and its kinds of folder."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from overbrim.cli.finetune.data.reading import Reading
from overbrim.errors import InvalidInput

_BATCH_ROWS = 64
_BUFFER_BYTES = 1 << 20
_CHARACTER_BYTES = 4  # At most, in UTF-8.


def parquet_rows(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    number = 0
    try:
        # Buffered, or a row group would be read whole, and it may be the whole file.
        with pyarrow.parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            for group in range(file.num_row_groups):
                size = _batch_rows(file.metadata.row_group(group), path, number, reading)
                for batch in file.iter_batches(size, [group], use_threads=False):
                    # One at a time: as objects, rows take many times their size in Arrow.
                    for row in (batch.slice(index, 1) for index in range(len(batch))):
                        where = f"{path}, row {(number := number + 1)}"
                        if row.nbytes > _CHARACTER_BYTES * reading.record_characters:
                            raise reading.too_large(where)
                        yield where, _without_inner_nulls(row.to_pylist()[0])
    except MemoryError:
        raise reading.too_large(f"{path}, row {number + 1} or one soon after") from None
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        raise InvalidInput(
            f"{path}, row {number + 1}: this cannot be read as Parquet ({error}). Export or copy "
            "the file again."
        ) from error


def _batch_rows(group: Any, path: Path, rows_before: int, reading: Reading) -> int:
    """Return how many rows to decode at once. The metadata shows a huge row before it is read."""
    values = sum(group.column(index).num_values for index in range(group.num_columns))
    mean_characters = max(values, group.total_byte_size // _CHARACTER_BYTES) // (
        group.num_rows or 1
    )
    if mean_characters > reading.record_characters:
        more = f" or one of the next {group.num_rows - 1:,}" * (group.num_rows > 1)
        raise reading.too_large(f"{path}, row {rows_before + 1}{more}")
    return min(_BATCH_ROWS, reading.record_characters // (mean_characters or 1))


def _without_inner_nulls(value: Any, inner: bool = False) -> Any:
    """Arrow gives every object the keys of all, so a call would get other tools' arguments."""
    if isinstance(value, dict):
        kept = (pair for pair in value.items() if pair[1] is not None or not inner)
        return {key: _without_inner_nulls(each, True) for key, each in kept}
    return [_without_inner_nulls(each, True) for each in value] if type(value) is list else value


def is_saved_data_set(folder: Path) -> bool:
    marks = ("state.json", "dataset_info.json")
    return (folder / "dataset_dict.json").exists() or all((folder / n).exists() for n in marks)


def has_data_set_card(folder: Path) -> bool:
    """Return whether a README's front matter lays out the files, as on the Hub."""
    with contextlib.suppress(OSError), open(folder / "README.md", errors="replace") as card:
        if card.readline().strip() == "---":
            front = itertools.takewhile(lambda line: line.strip() != "---", card)
            return any(line.startswith(("configs:", "dataset_info:")) for line in front)
    return False


def data_set_rows(name: str, split: str | None, reading: Reading) -> Iterator[tuple[str, Any]]:
    rows, number = _open_split(name, split, reading), 0
    try:
        for number, row in enumerate(rows, 1):
            yield f"{name} ({split or 'train'}), row {number}", _without_inner_nulls(row)
    except Exception as error:  # The network's and each format's errors share no base.
        raise InvalidInput(
            f"{name}, row {number + 1}: the data set cannot be read from here on. Check its files "
            f"and the connection. Cause: {_cause(error)}"
        ) from error


def _open_split(name: str, split: str | None, reading: Reading) -> Any:
    import datasets

    local = Path(name).is_dir()
    saved = local and is_saved_data_set(Path(name))
    if saved and reading.subset:
        raise InvalidInput(f"{name} has no subsets. Leave --subset out.")
    try:
        if saved:
            found = datasets.load_from_disk(name)
        else:
            found = datasets.load_dataset(name, reading.subset, streaming=True)
    except Exception as error:  # As above.
        what = f"The data set in {name} cannot be opened. Check its files and --subset."
        if not local:
            what = (
                f"{name} is no file or folder here, and no data set of that name can be fetched "
                "from the Hugging Face Hub. Check the name, --subset and the connection, or "
                "download the files and give their folder."
            )
        raise InvalidInput(f"{what} Cause: {_cause(error)}") from error
    splits = found if isinstance(found, dict) else {"train": found}
    if (split or "train") not in splits:
        raise InvalidInput(
            f"{name} has no split {split or 'train'!r}. Give --split or --eval-split one of: "
            f"{', '.join(map(str, splits))}."
        )
    return splits[split or "train"]


def _cause(error: BaseException) -> str:
    return str(error).strip()[:400] or type(error).__name__
