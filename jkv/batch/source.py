"""A job's input: it reads the table into an index, and at the end joins it with the answers."""

import itertools
import logging
from collections.abc import Collection, Iterator

import pyarrow as pa

from jkv.batch.columns import AnswerColumns
from jkv.batch.destination import Destination
from jkv.batch.index import Index
from jkv.batch.journal import Journal
from jkv.batch.outputs import OPENAI_KEYS, OWN_KEYS
from jkv.batch.requests import has_bodies
from jkv.batch.rows import Row, RowReader
from jkv.errors import InvalidConfig
from jkv.params import SamplingParams
from jkv.tables.reader import TableReader
from jkv.tables.writer import write_csv, write_parquet

log = logging.getLogger(__name__)


class Source:
    def __init__(self, location: str, reader: RowReader, to: Destination, params: SamplingParams) -> None:
        self._reader, self._to, self._params = reader, to, params
        self._table = TableReader(location, expected=reader.expected, skip=list(map(str, to.paths)))
        self._columns = dict.fromkeys(self._table.columns or ())

    @property
    def local_paths(self) -> list[str]:
        return [file.path for file in self._table.files if file.is_local]

    @property
    def is_plain_jsonl(self) -> bool:
        """Whether release 0.1.0 could read it."""
        table = self._table
        return table.format == "JSONL" and table.is_local_file and not table.files[0].compression()

    def fill(self, index: Index) -> None:
        """Refuses a table whose columns do not suit the job."""
        table, reader = self._table, self._reader
        if self._columns:
            reader.check_columns(table.name, self._columns)
            reader.refuse_unknown(table.name, self._columns)
            self._refuse_clashes()
        index.fill(self._rows())
        if table.columns is None:  # Only now are JSON's columns known.
            if self._columns and (reader.settings or not self.is_plain_jsonl):
                reader.check_columns(table.name, self._columns)
            self._refuse_clashes()

    def write_with_answers(self, journal: Journal) -> None:
        """Every row must have its output."""
        self._refuse_if_changed()
        whole = self._table.schema()
        names = self._reader.in_tables(whole.names)
        carried = pa.schema([field for field in whole if field.name in names])
        # No column showed whether the model reasons, or what the body of a row in OpenAI's format asks for.
        answers = self._answer_columns(journal.tally.most_samples, journal.tally.parts.difference(names))
        for name in sorted(journal.tally.parts.intersection(names)):
            log.warning("the input has a column %r, so the model's is only in %s", name, self._to.record)
        schema = pa.schema([*carried, *answers.fields], self._table.pandas_metadata(carried) or None)
        outputs = journal.in_input_order()

        def batches() -> Iterator[pa.RecordBatch]:
            for rows, arrays in self._table.batches(carried):
                if len(some := list(itertools.islice(outputs, rows))) == rows:
                    yield pa.record_batch(arrays + answers.arrays(some), schema=schema)
            self._refuse_if_changed()

        with self._to.replacing(self._to.target) as file:
            if self._to.format == "parquet":
                write_parquet(file, schema, batches())
            else:
                write_csv(file, schema, batches(), "\t" if self._to.suffix == ".tsv" else ",")
        journal.note_table_written()

    def _rows(self) -> Iterator[tuple[Row, str]]:
        carry, reads = not self._to.is_table, self._reader.reads
        if carry and reads is not None:
            reads |= set(self._reader.in_jsonl(self._columns))
        for record in self._table.records(reads):
            if isinstance(record.value, dict) and not record.value.keys() <= self._columns.keys():
                self._columns |= dict.fromkeys(record.value)
            yield self._reader.read(record, carry=carry), record.text

    def _answer_columns(self, samples: int = 1, parts: Collection[str] = ()) -> AnswerColumns:
        return AnswerColumns(self._params, () if self._reader.template else self._columns, samples, parts)

    def _refuse_clashes(self) -> None:
        table, reader = self._table.name, self._reader
        cure = ", or name the columns to carry with --keep" if reader.template else ""
        if self._to.is_table:
            self._answer_columns().refuse_clash(table, reader.in_tables(self._columns), cure)
            return
        openai = not reader.template and has_bodies(self._columns) and "custom_id" in self._columns
        for name in reader.in_jsonl(self._columns):
            if name in OWN_KEYS or (openai and name in OPENAI_KEYS):
                raise InvalidConfig(f"{table} has a column {name!r}, which output rows need; rename it{cure}")

    def _refuse_if_changed(self) -> None:
        for file in self._table.files:
            if file.has_changed():
                raise InvalidConfig(
                    f"{file.name} changed while the job ran; the answers are kept, "
                    "so run the command again, with --changed-input"
                )
