"""Reads Parquet files and ``datasets``' data sets, as the records that were written to Arrow.

Arrow needs one type a field. ``datasets`` therefore stores a field of mixed types as JSON text,
and pads objects with nulls for the keys that only other rows have. Both are undone here.
"""

from __future__ import annotations

import contextlib
import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from overbrim.errors import InvalidInput
from overbrim.finetune.data.jsonfile import Spelled
from overbrim.finetune.data.reading import Reading

# The names that lead to a nested field. Lists add no name, and the values of a map add "value".
FieldPath = tuple[str, ...]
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
            encoded = _json_fields(file.schema_arrow)
            for group in range(file.num_row_groups):
                size = _batch_rows(file.metadata.row_group(group), path, number, reading)
                for batch in file.iter_batches(size, [group], use_threads=False):
                    # One at a time: as objects, rows take many times their size in Arrow.
                    for row in (batch.slice(index, 1) for index in range(len(batch))):
                        where = f"{path}, row {(number := number + 1)}"
                        if row.nbytes > _CHARACTER_BYTES * reading.record_characters:
                            raise reading.too_large(where)
                        (values,) = row.to_pylist()
                        if reading.legacy:
                            yield where, _restored_as_in_0_2(values)
                        else:
                            yield where, _restored(values, encoded)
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
    characters = max(values, group.total_byte_size // _CHARACTER_BYTES)
    mean_characters = characters // (group.num_rows or 1)
    if mean_characters > reading.record_characters:
        more = f" or one of the next {group.num_rows - 1:,}" * (group.num_rows > 1)
        raise reading.too_large(f"{path}, row {rows_before + 1}{more}")
    return min(_BATCH_ROWS, reading.record_characters // (mean_characters or 1))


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


def data_set_rows(name: str, split: str, reading: Reading) -> Iterator[tuple[str, Any]]:
    data_set, number = _open_split(name, split, reading), 0
    rows = map(_restored_as_in_0_2, data_set) if reading.legacy else _restored_rows(data_set)
    try:
        for number, row in enumerate(rows, 1):
            yield f"{name} ({split}), row {number}", row
    except Exception as error:  # The network's and each format's errors share no base.
        raise InvalidInput(
            f"{name}, row {number + 1}: the data set cannot be read from here on. Check its files "
            f"and the connection. Cause: {_cause(error)}"
        ) from error


def _restored_rows(data_set: Any) -> Iterator[Any]:
    """Take the rows as Arrow: ``datasets`` would parse the reply "1.50" into the number 1.5."""
    for table in data_set.with_format("arrow").iter(_BATCH_ROWS):
        encoded = _json_fields(table.schema)
        for index in range(len(table)):
            yield _restored(table.slice(index, 1).to_pylist()[0], encoded)


def _open_split(name: str, split: str, reading: Reading) -> Any:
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
            if not reading.legacy:
                found = _with_csv_as_text(name, found, split, reading)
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
    if split not in splits:
        raise InvalidInput(
            f"{name} has no split {split!r}. Give --split or --eval-split one of: "
            f"{', '.join(map(str, splits))}."
        )
    return splits[split]


def _with_csv_as_text(name: str, splits: Any, split: str, reading: Reading) -> Any:
    """Open CSV again with every column as text: ``datasets`` reads 007 as 7, and NA as missing."""
    import datasets

    if split not in splits or splits[split].info.builder_name != "csv":
        return splits
    columns: dict[str, Any] = next(iter(splits[split]), {})
    features = datasets.Features(dict.fromkeys(columns, datasets.Value("string")))
    return datasets.load_dataset(
        name, reading.subset, streaming=True, features=features, na_filter=False
    )


def _cause(error: BaseException) -> str:
    return str(error).strip()[:400] or type(error).__name__


def _json_fields(schema: Any) -> frozenset[FieldPath]:
    """Return the fields that hold JSON, by their Arrow type or by the metadata of ``datasets``."""
    typed = (path for field in schema for path in _typed_as_json(field.type, (field.name,)))
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return frozenset([*typed, *_described_as_json(described.get("info", {}).get("features"), ())])


def _typed_as_json(kind: Any, path: FieldPath) -> Iterator[FieldPath]:
    import pyarrow

    if getattr(kind, "extension_name", None) == "arrow.json":
        yield path
    elif pyarrow.types.is_struct(kind):
        for field in kind:
            yield from _typed_as_json(field.type, (*path, field.name))
    elif pyarrow.types.is_map(kind):
        yield from _typed_as_json(kind.item_type, (*path, "value"))
    elif hasattr(kind, "value_type"):  # Every kind of list.
        yield from _typed_as_json(kind.value_type, path)


def _described_as_json(feature: Any, path: FieldPath) -> Iterator[FieldPath]:
    """A tool that rewrites a file may keep this description, and store plain strings."""
    if isinstance(feature, list):
        for each in feature:
            yield from _described_as_json(each, path)
    elif not isinstance(feature, dict):
        return
    elif feature.get("_type") == "Json":
        yield path
    elif isinstance(feature.get("_type"), str):
        yield from _described_as_json(feature.get("feature"), path)
    else:
        for name, each in feature.items():
            yield from _described_as_json(each, (*path, name))


def _restored(value: Any, encoded: frozenset[FieldPath], path: FieldPath = ()) -> Any:
    """Parse the ``encoded`` fields of a row, and drop the padding. Nulls within JSON are meant."""
    if isinstance(value, str):
        return _parsed(value) if path in encoded else value
    if isinstance(value, list):
        if value and isinstance(value[0], tuple):  # A map comes as pairs.
            return {key: _restored(each, encoded, (*path, "value")) for key, each in value}
        return [_restored(each, encoded, path) for each in value]
    if not isinstance(value, dict):
        return value
    kept = (pair for pair in value.items() if pair[1] is not None or not path)
    found = {key: _restored(each, encoded, (*path, key)) for key, each in kept}
    for role, content in (("role", "content"), ("from", "value")):
        stored = value.get(content)
        if role not in value or not isinstance(stored, str):
            continue
        # Beside a call, "[]" is an empty list of parts.
        if _was_text(stored, found[content]) and not (stored == "[]" and found.get("tool_calls")):
            found[content] = stored
    return found


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, parse_float=Spelled)
    except (ValueError, RecursionError):
        return text  # ``datasets`` checks only a column's first values, and stores the rest as is.


def _was_text(stored: str, parsed: Any) -> bool:
    """Return whether a message's content is a text that merely reads as JSON, such as ``[1, 2]``.

    ``datasets`` stores such a text without quotes.
    """
    if isinstance(parsed, str | None):
        return False
    if isinstance(parsed, list) and parsed and all(map(_is_part, parsed)):
        return False
    # Its own encoder writes no spaces, and escapes what a text would spell out.
    return '": ' in stored or not ("\\u" in stored or "\\/" in stored)


def _is_part(value: Any) -> bool:
    return isinstance(value, dict) and ("type" in value or value.keys() <= {"text", "thought"})


def _restored_as_in_0_2(value: Any, inner: bool = False) -> Any:
    """Drop every nested null, and parse nothing. Only a run that began then reads rows so."""
    if isinstance(value, dict):
        kept = (pair for pair in value.items() if pair[1] is not None or not inner)
        return {key: _restored_as_in_0_2(each, True) for key, each in kept}
    return [_restored_as_in_0_2(each, True) for each in value] if type(value) is list else value
