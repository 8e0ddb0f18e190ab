import bz2
import csv
import datetime
import decimal
import gzip
import io
import json
import lzma
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jkv import InvalidConfig
from jkv.tables.files import without_secrets
from jkv.tables.reader import TableReader

ROWS = [
    {"id": "007", "text": 'He said "no", twice; é'},
    {"id": "1e3", "text": "two\nlines\twith {{ braces }}"},
    {"id": "NA", "text": None},
]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def delimited(delimiter=",", rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **{"lineterminator": "\n"} | options).writerows(
        [list(rows[0]), *(row.values() for row in rows)]
    )
    return text.getvalue()


def parquet(rows=ROWS):
    pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def save(folder, name, content):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def values(location):
    records = list(TableReader(location, expected=["text"]).records())
    assert not any(record.error for record in records)
    return [record.value for record in records]


SAVED = {
    "a.parquet": parquet(),
    "parquet-with-no-suffix": parquet(),
    "a.jsonl": JSONL,
    "jsonl.csv": JSONL,
    "a.jsonl.gz": gzip.compress(JSONL[:20].encode()) + gzip.compress(JSONL[20:].encode()),
    "gzip.jsonl": gzip.compress(JSONL.encode("utf-16")),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "a.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "a-row-a-line.json": "[\n" + ",\n".join(map(json.dumps, ROWS)) + "\n]\n",
    "as-jq-prints.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "a.csv": delimited(),
    "A.CSV.GZ": gzip.compress(delimited().encode()),
    "excel.csv": delimited(lineterminator="\r\n").encode("utf-8-sig"),
    "semicolons.csv": delimited(";"),
    "quoted.csv": delimited("|", quoting=csv.QUOTE_ALL),
    "hint.csv": "sep=;\n" + delimited(";"),
    "titled.csv": "Reviews, 2024, all\n,\n" + delimited() + ",\n\n",
    "padded.csv": delimited(lineterminator=",,\n"),
    "spaced.csv": delimited(",", quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "joined.csv": delimited(rows=ROWS[:1]) + "\ufeff" + delimited(rows=ROWS[1:]),
    "a.tsv": delimited("\t"),
    "unicode-text.txt": delimited("\t").encode("utf-16"),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_to_save_a_table_gives_its_rows(name, tmp_path):
    path = save(tmp_path, name, SAVED[name])
    assert values(path) == ROWS
    table = TableReader(path.as_uri(), expected=["text"])
    [(count, arrays)] = table.batches(schema := table.schema())
    assert count == 3 and pa.table(arrays, schema=schema).to_pylist() == ROWS


REFUSED = {
    "a.xlsx": (b"PK\x03\x04rest", "save the sheet as CSV"),
    "noise.jsonl": (random.Random(0).randbytes(5000), "is not JSONL, a JSON array or Parquet"),
    "csv.dat": (delimited(), "ends in .csv"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "cut.parquet": (parquet()[:-9], "cannot read cut.parquet"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode() * 9999)[:-40], "cannot read cut.jsonl.gz"),
    "cut.jsonl.xz": (lzma.compress(JSONL.encode())[:-40], "cannot read cut.jsonl.xz"),
    "cut.json": (json.dumps(ROWS, indent=1)[:-2], "line 13: not valid JSON: the array has no end"),
    "comma.json": ('[{"a": 1}\n{"a": 2}]', "line 2: not valid JSON: expected ','"),
    "fenced.json": (f"```json\n{json.dumps(ROWS)}\n```", "starts with '```json'"),
    "nul.csv": (delimited() * 200 + "1,a\0\n", "a NUL character"),
    "deep.json": ('[{"a": ' + "[" * 100_000, "nested too deeply"),
    "windows.csv": (delimited().encode("cp1252"), "line 2: it is not valid UTF-8"),
    "quote.csv": ('id,text\n1,fine\n2,"open\n3,swallowed\n', "line 3: unexpected end of data"),
    "twice.csv": ("text,text\n1,2\n", "2 columns named 'text'"),
    "blank.csv": (",,\n,,\n", "no header"),
    "by-column.json": ('{"text": {"0": "a", "1": "b"}}', 'orient="records"'),
    "filtered.json": ('{"text": {"1": "a", "3": "b"}}', 'orient="records"'),
    "lists.json": ('{"text": ["a", "b"], "id": [1, 2]}', "a list for each column"),
    "prompts.json": ('{"id": [1, 2], "prompt": ["a", "b"]}', "a list for each column"),
    "wrapped.json": (json.dumps({"count": 3, "data": ROWS}, indent=1), "under 'data'"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_cause(name, tmp_path):
    content, cause = REFUSED[name]
    with pytest.raises(InvalidConfig, match=cause):
        values(save(tmp_path, name, content))


@pytest.mark.parametrize(
    "row",
    [
        {"logit_bias": {"5": -1}, "prompt": "x"},
        {"stop_token_ids": [2], "prompt": [5, 6]},
        {"choices": ["yes", "no"], "messages": [{"role": "user", "content": "x"}]},
    ],
)
def test_a_lone_request_is_not_taken_for_a_table(row, tmp_path):
    assert values(save(tmp_path, "one.json", json.dumps(row))) == [row]


def test_a_row_with_too_many_cells_fails_alone(tmp_path):
    first, second = TableReader(save(tmp_path, "a.csv", "id,text\n1,red, green\n2,blue\n")).records()
    assert first.value["id"] == "1" and "3 cells and the header has 2" in first.error
    assert (second.place, second.error) == ("a.csv, row 2", None)


def test_a_stray_quote_that_joins_rows_of_a_tsv_is_reported(tmp_path, caplog):
    values(save(tmp_path, "a.tsv", 'id\ttext\n1\t"one\nlong cell"\n'))
    assert not caplog.text
    values(save(tmp_path, "a.tsv", 'id\ttext\n1\t"Best ever\n2\tdull\n3\tit is 15"\n4\tok\n'))
    assert "lines 2 to 4 are read as one row" in caplog.text


def test_a_shard_with_an_empty_column_takes_the_type_of_the_others(tmp_path):
    nothing = pa.nulls(1, pa.float64())
    pq.write_table(pa.table({"note": nothing, "n": nothing, "never": nothing}), tmp_path / "0.parquet")
    pq.write_table(pa.table({"note": ["a"], "n": [2**60 + 1], "never": nothing}), tmp_path / "1.parquet")
    table = TableReader(tmp_path)
    assert table.schema().types == [pa.string(), pa.int64(), pa.float64()]
    assert [arrays[1].to_pylist() for _, arrays in table.batches(table.schema())] == [[None], [2**60 + 1]]


def test_a_date_beyond_pythons_last_year_is_text(tmp_path):
    until = pa.array([253_402_300_799], pa.timestamp("s", "+01:00"))
    pq.write_table(pa.table({"until": until}), tmp_path / "a.parquet")
    assert values(tmp_path)[0]["until"].startswith("10000-01-01")


def test_a_single_column_loses_no_cell(tmp_path):
    rows = [{"text": "a"}, {"text": "text"}, {"text": None}]
    assert values(save(tmp_path, "a.csv", delimited(rows=rows))) == rows


def test_jsonl_may_start_with_a_bad_line(tmp_path):
    for bad in ("[1]", '[{"role": "user"}]', "{", "[oops", "id,text"):
        records = list(TableReader(save(tmp_path, "a.txt", f"{bad}\n{JSONL}")).records())
        assert [record.value for record in records[1:]] == ROWS


def test_a_json_array_is_read_across_any_number_of_reads(tmp_path):
    rng = random.Random(0)
    rows = [{"text": "é]," * rng.choice([1, 999, 50_000]), "n": rng.random()} for _ in range(40)]
    assert values(save(tmp_path, "a.json", json.dumps(rows))) == rows


def test_shards_are_matched_by_name_and_read_in_order(tmp_path, caplog):
    folder = tmp_path / "my [shards]"
    save(folder, "lang=en/part-10.parquet", parquet([{"text": "c", "n": 2.5}]))
    save(folder, "lang=en/part-9.parquet", parquet([{"n": 1, "text": "b", "extra": None}]))
    save(folder, "lang=de/part-0.parquet", parquet([{"text": "a", "extra": "x"}]))
    for name in ("_SUCCESS", ".part-0.parquet.crc", "_temporary/part-1.parquet", "README.md"):
        save(folder, name, "not a table")
    table = TableReader(folder)
    assert "README.md" in caplog.text
    assert [(record.number, record.value["text"]) for record in table.records()] == list(enumerate("abc", 1))
    read = pa.concat_tables(
        pa.table(arrays, schema=table.schema()) for _, arrays in table.batches(table.schema())
    )
    assert read.to_pydict() == {
        "text": ["a", "b", "c"],
        "extra": ["x", None, None],
        "lang": ["de", "en", "en"],
        "n": [None, 1, 2.5],
    }
    for glob, texts in {"**/*.parquet": "abc", "*/part-?.parquet": "ab", "*=en": "bc"}.items():
        assert "".join(row["text"] for row in values(folder / glob)) == texts
    save(tmp_path, "two/a b.csv", "id,text\n1,a\n"), save(tmp_path, "two/b.csv", "text;id\nb;2\n")
    assert values(f"file://{tmp_path}/two/*.csv") == [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]


def test_shards_that_do_not_belong_together_are_refused(tmp_path):
    save(tmp_path, "a.parquet", parquet([{"id": 1}])), save(tmp_path, "b.parquet", parquet([{"id": "x"}]))
    with pytest.raises(InvalidConfig, match=r"b\.parquet does not fit.*id"):
        TableReader(tmp_path)
    save(tmp_path, "info.json", '{"rows": 2}')
    for location, cause in {"": "mixes Parquet", "*.csv": "matches no", "absent/*": "does not exist"}.items():
        with pytest.raises(InvalidConfig, match=cause):
            TableReader(tmp_path / location)


def test_parquets_types_become_those_of_json(tmp_path):
    columns = {
        "when": pa.array([1_500_000_000 * 10**9 + 1], pa.timestamp("ns")),
        "day": [datetime.date(2024, 1, 2)],
        "price": [decimal.Decimal("1.10")],
        "score": pa.array([0.1], pa.float32()),
        "missing": [float("nan")],
        "bytes": ["é".encode()],
        "label": pa.array(["a"]).dictionary_encode(),
        "bias": pa.array([[(5, 1.0)]], pa.map_(pa.int32(), pa.float64())),
        "messages": [[{"role": "user", "name": None}, {"role": "user", "name": "n"}]],
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    [row] = values(tmp_path)
    assert list(row.values()) == [
        *("2017-07-14 02:40:00", "2024-01-02", "1.10", 0.1, None, "é", "a", {"5": 1.0}),
        [{"role": "user"}, {"role": "user", "name": "n"}],
    ]


def test_json_columns_get_one_type_each(tmp_path):
    rows = [
        {"n": 1, "tags": [], "mixed": 1, "big": 2**70, "object": {"a": 1}, "half": "\ud800"},
        {"n": 2.5, "tags": ["a"], "mixed": "x", "late": True},
    ]
    table = TableReader(save(tmp_path, "a.json", json.dumps(rows)))
    [(_, arrays)] = table.batches(schema := table.schema())
    assert pa.table(arrays, schema=schema).to_pydict() == {
        "n": [1, 2.5],
        "tags": [[], ["a"]],
        "mixed": ["1", "x"],
        "big": [str(2**70), None],
        "object": ['{"a": 1}', None],
        "half": ["?", None],
        "late": [None, True],
    }


def test_messages_show_no_keys():
    assert without_secrets("'s3://key:se/cret@bucket/a?token=t' is bad") == "'s3://bucket/a' is bad"


def test_the_header_of_joined_pandas_files_is_no_row(tmp_path):
    path = save(tmp_path, "a.csv", ",text\n0,hi\n,text\n0,ho\n")
    assert [row["text"] for row in values(path)] == ["hi", "ho"]


def test_a_shard_of_unusual_spaces_is_empty(tmp_path):
    save(tmp_path, "a.jsonl", JSONL)
    save(tmp_path, "b.jsonl", "\u00a0\f\n")
    assert values(tmp_path) == ROWS
