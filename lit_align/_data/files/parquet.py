"""Rows of a Parquet file. A few bytes of one can stand for gigabytes, so sizes are known before values are made."""

import json
from collections.abc import Callable, Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lit_align._data.files.tables import Knows
from lit_align._data.files.text_files import BadFile, Lines, open_bytes
from lit_align._data.formats.cells import ArrowRow
from lit_align._data.formats.example import BadRow
from lit_align._data.formats.labels import word_meaning
from lit_align._data.formats.limits import MAX_CHARACTERS, MAX_LINE, TOO_LARGE, Unreadable, WrittenNumber

_LARGE_CHUNK, _MOST_COMPRESSION = 1 << 27, 500  # a column of a row group, in bytes
_MANY_NUMBERS, _LARGE_BLOB = 64, 50_000  # in a row, on average


def read_parquet(path: Path, needs: Knows) -> Lines:
    """Yield the rows, counted from 1. Bulky columns are read only if the caller `needs` them."""
    import pyarrow.parquet as pq

    with open_bytes(path) as stream:
        metadata = pq.read_metadata(stream)
        schema = pq.ParquetFile(stream, metadata=metadata, arrow_extensions_enabled=True).schema_arrow
        # `datasets` keeps the names of a ClassLabel here.
        info = json.loads((metadata.metadata or {}).get(b"huggingface", "{}")).get("info", {})
        features = info.get("features", {}).items()
        classes = {column: feature.get("names") for column, feature in features if isinstance(feature, dict)}
        unneeded = {name for name in schema.names if not needs(name)}

        def rows() -> Iterator[Any]:
            for at in range(metadata.num_row_groups):
                unread = _bulk(metadata, at, unneeded)
                count, repeating = _plan(metadata.row_group(at), unread)
                file = pq.ParquetFile(stream, metadata=metadata, read_dictionary=repeating)
                for batch in file.iter_batches(count, [at], [name for name in schema.names if name not in unread]):
                    for row in arrow_rows(_rows(batch), schema, classes):
                        yield row if isinstance(row, BadRow) else ArrowRow(row | unread)

        yield from enumerate(rows(), 1)


def _bulk(metadata: Any, at: int, names: set[str]) -> dict[str, str]:
    """Return a stand-in for each of these columns that holds only embeddings, recordings or the like in a group."""
    group = metadata.row_group(at)
    bulk: dict[str, str] = {}
    others: set[str] = set()
    for number, leaf in enumerate(metadata.schema):
        name, chunk = leaf.path.partition(".")[0], group.column(number)
        is_binary = leaf.physical_type == "BYTE_ARRAY" and leaf.converted_type == "NONE"
        if is_binary and chunk.total_uncompressed_size > _LARGE_BLOB * group.num_rows:
            bulk[name] = Unreadable("not read", f"the binary column {name!r} is read only if data.columns names it")
        elif leaf.physical_type != "BYTE_ARRAY" and chunk.num_values > _MANY_NUMBERS * group.num_rows:
            bulk[name] = "not read"
        elif leaf.name != "path":  # which `datasets` keeps beside a file's bytes
            others.add(name)
    return {name: value for name, value in bulk.items() if name in names and name not in others}


def _plan(group: Any, unread: Container[str]) -> tuple[int, list[str]]:
    """How many rows to read at once, and the columns whose repeated values must not be written out."""
    total, repeating = 0, []
    for chunk in map(group.column, range(group.num_columns)):
        path = chunk.path_in_schema
        if path.partition(".")[0] in unread:
            continue
        total += (size := max(chunk.total_uncompressed_size, 4 * chunk.num_values))
        inflates = chunk.total_uncompressed_size > _MOST_COMPRESSION * chunk.total_compressed_size
        if size > _LARGE_CHUNK and (inflates or size > MAX_CHARACTERS * group.num_rows):
            raise BadFile(None, f"{TOO_LARGE}: the column {path!r} unpacks to {size:,} bytes")
        is_delta = any(name.startswith("DELTA") for name in chunk.encodings)
        if chunk.physical_type == "BYTE_ARRAY" and chunk.has_dictionary_page and not is_delta:
            repeating.append(path)
    return min(max(MAX_LINE * group.num_rows // max(total, 1), 1), 256), repeating


def _rows(batch: pa.RecordBatch) -> Iterator[Any]:
    sizes = sum(map(_sizes, batch.columns), np.zeros(len(batch)))
    if sizes.sum() <= MAX_LINE:
        yield from batch.to_pylist()
    else:
        for at, size in enumerate(sizes):
            yield BadRow(TOO_LARGE) if size > MAX_LINE else batch.slice(at, 1).to_pylist()[0]


def _sizes(array: Any) -> np.ndarray:
    """About how many bytes each value holds."""
    if isinstance(array, pa.ExtensionArray):
        return _sizes(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return np.append(_sizes(array.dictionary), 0)[array.indices.cast(pa.int64()).fill_null(-1).to_numpy()]
    if isinstance(array, pa.StructArray):
        return sum(map(_sizes, array.flatten()), np.ones(len(array)))
    if isinstance(array, pa.ListArray | pa.LargeListArray):
        return np.diff(np.append(0, _sizes(array.values).cumsum())[array.offsets.to_numpy()])
    if isinstance(array, pa.StringArray | pa.LargeStringArray | pa.BinaryArray | pa.LargeBinaryArray):
        return pc.binary_length(array).fill_null(0).to_numpy()
    return np.ones(len(array))


def _converter(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """Return the function that makes a value of this Arrow type what its writer meant, or None if it is that."""
    if pa.types.is_float32(kind) or pa.types.is_float16(kind):
        short = kind.to_pandas_dtype()
        return lambda number: float(str(short(number)))  # 4.1, where a plain cast gives 4.0999999
    if isinstance(kind, pa.JsonType):
        return lambda text: json.loads(text, parse_float=WrittenNumber)
    if pa.types.is_dictionary(kind):
        return _converter(kind.value_type)
    if pa.types.is_map(kind):
        of_item = _converter(kind.item_type)
        return lambda pairs: {key: _converted(item, of_item) for key, item in pairs}
    if pa.types.is_struct(kind):
        of_field = {field.name: _converter(field.type) for field in kind}
        if any(of_field.values()):
            return lambda fields: {name: _converted(item, of_field.get(name)) for name, item in fields.items()}
    is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
    if is_list and (of_each := _converter(kind.value_type)):
        return lambda items: [_converted(item, of_each) for item in items]
    return None


def _converted(value: Any, convert: Callable[[Any], Any] | None) -> Any:
    return value if value is None or convert is None else convert(value)


def arrow_rows(rows: Iterable[Any], fields: Iterable[pa.Field], names: dict[str, Any]) -> Iterator[ArrowRow | BadRow]:
    """Yield the rows with plain values. Where the `names` of a ClassLabel have a meaning, they are the label."""
    converters = {field.name: _converter(field.type) for field in fields}
    for column, words in names.items():
        if words and None not in map(word_meaning, words):
            converters[column] = dict(enumerate(words)).get  # class 0 may be "good"; -1 is no class
    for row in rows:
        if isinstance(row, BadRow):
            yield row
            continue
        try:
            row = ArrowRow({column: _converted(value, converters.get(column)) for column, value in row.items()})
        except (ValueError, RecursionError) as error:
            row = BadRow(f"a column of the type JSON holds something else ({error})")
        yield row
