"""Reads the rows of a data file in bounded memory."""

import contextlib
import csv
import io
import itertools
import json
import lzma
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from lockstep._dataset.files import DataFile
from lockstep._errors import PreparationError, summary

Row = dict[str, Any]
# Each row comes with its place, such as "line 3".
Rows = Iterator[tuple[str, Row]]

_MOST_LINE_CHARACTERS = 64 << 20
_MOST_ARRAY_CHARACTERS = 256 << 20
# A longer text file is divided into documents of about this size.
_DOCUMENT_CHARACTERS = 1 << 20
_ROWS_PER_BATCH = 256
# Stands for the value of a table's column that is not read.
_UNREAD = True


def _open_bytes(file: DataFile) -> IO[bytes]:
    if file.compression == "xz":
        return lzma.open(file.path)
    if file.compression:
        return io.BufferedReader(pa.input_stream(file.path, compression=file.compression))
    return file.path.open("rb")


def _lines(file: DataFile) -> Iterator[str]:
    """Yields the lines without a byte-order mark, and with each CRLF and CR as LF."""
    with io.TextIOWrapper(_open_bytes(file), encoding="utf-8-sig") as text:
        for number in itertools.count(1):
            if not (line := text.readline(_MOST_LINE_CHARACTERS + 1)):
                return
            if len(line) > _MOST_LINE_CHARACTERS:
                raise PreparationError(f"line {number} is above the limit of 64 MiB; divide it")
            if "\0" in line:
                raise PreparationError(f"line {number} has a NUL; save the file as UTF-8")
            yield line


def _text_rows(file: DataFile) -> Rows:
    lines: list[str] = []
    size, first = 0, 1
    for number, line in enumerate(_lines(file), 1):
        lines.append(line)
        size += len(line)
        if size >= _DOCUMENT_CHARACTERS:
            yield f"line {first}", {"text": "".join(lines)}
            lines, size, first = [], 0, number + 1
    if lines:
        yield f"line {first}", {"text": "".join(lines)}


def _json_object(place: str, value: object) -> tuple[str, Row]:
    if not isinstance(value, dict):
        raise PreparationError(f'{place} is no JSON object, such as {{"text": "..."}}')
    return place, value


def _parse_json(text: str, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + min(error.lineno - 1, text.rstrip().count("\n"))
        raise PreparationError(
            f"line {line} is not valid JSON ({error.msg}); the file must have an object on each "
            "line, or be one list of objects"
        ) from error
    except RecursionError as error:
        raise PreparationError(f"line {first_line} is nested too deeply") from error


def _json_rows(file: DataFile) -> Rows:
    numbered = enumerate(_lines(file), 1)
    is_first = True
    for number, line in numbered:
        if not line.strip():
            continue
        if is_first and line.lstrip().startswith("["):
            whole = io.StringIO()
            for part in itertools.chain([line], (later for _, later in numbered)):
                if whole.write(part) and whole.tell() > _MOST_ARRAY_CHARACTERS:
                    raise PreparationError("it is above the limit of 256 MiB; use JSON Lines")
            for index, value in enumerate(_parse_json(whole.getvalue(), number), 1):
                yield _json_object(f"row {index}", value)
            return
        is_first = False
        # Files that were joined with `cat` have a byte-order mark where each began.
        yield _json_object(f"line {number}", _parse_json(line.removeprefix("\ufeff"), number))


def _delimiter(file: DataFile) -> str:
    """Spreadsheets also write semicolons or tabs under the name .csv, and the header shows that."""
    header = next((line for line in _lines(file) if line.strip()), "")
    choices = ",\t;" if file.format == "csv" else "\t,;"
    return next((one for one in choices if one in header), choices[0])


def _csv_rows(file: DataFile) -> Rows:
    csv.field_size_limit(_MOST_LINE_CHARACTERS)
    reader = csv.reader(_lines(file), delimiter=_delimiter(file), strict=True)
    names: list[str] = []
    line = 1
    try:
        for cells in reader:
            place, line = f"line {line}", reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if not names:
                names = [cell.strip() for cell in cells]
                if repeated := {name for name in names if name and names.count(name) > 1}:
                    raise PreparationError(f"it has two columns named {min(repeated)}; rename one")
            elif len(cells) < len(names) or any(cells[len(names) :]):
                raise PreparationError(
                    f"{place} has {len(cells)} cells, but the header has {len(names)} "
                    f"({', '.join(names)[:200]}); put quotes around a cell that holds the delimiter"
                )
            else:
                yield place, dict(zip(names, cells, strict=False))
    except csv.Error as error:
        raise PreparationError(
            f"line {line} is not valid CSV ({error}); a cell in quotes must end with one, and "
            "have each quote within it doubled"
        ) from error


def _open_table(file: DataFile, wanted: set[str]) -> tuple[Any, Iterator[Any]]:
    """Returns the schema and the batches of a Parquet or Arrow file."""
    source = pa.OSFile(str(file.path))
    if file.compression:
        # These formats need random access, and compress their columns themselves.
        source = pa.BufferReader(_open_bytes(file).read())
    if file.format == "parquet":
        table = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
        names = [name for name in table.schema_arrow.names if name.lower() in wanted]
        return table.schema_arrow, table.iter_batches(
            _ROWS_PER_BATCH, columns=names or None, use_threads=False
        )
    if source.read_at(6, 0) == b"ARROW1":
        reader = pa.ipc.open_file(source)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    source.seek(0)
    stream = pa.ipc.open_stream(source)
    return stream.schema, iter(stream)


def _class_names(schema: Any) -> dict[str, list[str]]:
    """Returns the names of the classes that the `datasets` library has noted for each column."""
    noted = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = noted.get("info", {}).get("features", {})
    return {
        column: feature["names"]
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }


def _converter(kind: Any) -> Callable[[Any], Any] | None:
    """Returns what turns a value of this Arrow type into the JSON it came from, if anything must.

    A struct has the keys of all rows, and is null for those that its own row lacks. A template
    would print them, as in the arguments of a call.
    """
    if getattr(kind, "extension_name", "") == "arrow.json":
        return json.loads
    if pa.types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda struct: {
            key: _convert(fields[key], value) for key, value in struct.items() if value is not None
        }
    if pa.types.is_map(kind):
        of_item = _converter(kind.item_type)
        return lambda pairs: {key: _convert(of_item, value) for key, value in pairs}
    if hasattr(kind, "value_field") and (of_element := _converter(kind.value_type)):
        return lambda elements: [_convert(of_element, element) for element in elements]
    return None


def _convert(converter: Callable[[Any], Any] | None, value: Any) -> Any:
    return converter(value) if converter and value is not None else value


def count_rows(files: list[DataFile]) -> int | None:
    """Returns the number of rows, if the files state it."""
    if all(file.format == "parquet" and not file.compression for file in files):
        with contextlib.suppress(pa.ArrowException, OSError):
            return sum(int(pq.read_metadata(file.path).num_rows) for file in files)
    return None


class RowReader:
    """Reads one file. Of a table, only the `wanted` columns, in any case, have their values."""

    def __init__(self, file: DataFile, wanted: set[str]) -> None:
        self._file = file
        self._wanted = {name.lower() for name in wanted}
        # By column. It is known once the first row has been read.
        self.class_names: dict[str, list[str]] = {}

    def _table_rows(self, file: DataFile) -> Rows:
        schema, batches = _open_table(file, self._wanted)
        self.class_names = _class_names(schema)
        others = dict.fromkeys(schema.names, _UNREAD)
        numbers = itertools.count(1)
        for batch in batches:
            chosen = batch.select(
                [name for name in batch.schema.names if name.lower() in self._wanted]
            )
            converters = {field.name: _converter(field.type) for field in chosen.schema}
            for start in range(0, batch.num_rows, _ROWS_PER_BATCH):
                for row in chosen.slice(start, _ROWS_PER_BATCH).to_pylist():
                    place = f"row {next(numbers)}"
                    try:
                        values = {key: _convert(converters[key], row[key]) for key in row}
                    except json.JSONDecodeError as error:
                        raise PreparationError(
                            f"{place} is not valid JSON ({error.msg})"
                        ) from error
                    yield place, others | values

    def __iter__(self) -> Rows:
        """Its errors name the file."""
        readers = {"text": _text_rows, "json": _json_rows, "csv": _csv_rows, "tsv": _csv_rows}
        path = self._file.path
        try:
            yield from readers.get(self._file.format, self._table_rows)(self._file)
        except PreparationError as error:
            raise PreparationError(f"{path}: {error}") from error
        except UnicodeDecodeError as error:
            raise PreparationError(f"{path} is not UTF-8 text; save it as UTF-8") from error
        except (pa.ArrowException, OSError, EOFError, lzma.LZMAError) as error:
            raise PreparationError(
                f"{path} cannot be read as {self._file.format}: {summary(error)}"
            ) from error
