import csv
import gzip
import io
import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import moe
from moe.data import csv_rows, fields, json_rows, parquet_rows, readers
from moe.data.readers import FileReport, describe_source, read_row_batches
from moe.data.sources import resolve_data_sources
from tests.data.helpers import get_corpus_content, load_corpus, write_file
from tests.helpers import make_sum_questions

SUFFIXES = [".jsonl", ".json", ".csv", ".tsv", ".parquet"]
USER_MESSAGE = {"role": "user", "content": "Hi"}
ASSISTANT_MESSAGE = {"role": "assistant", "content": "Hello"}


def serialize_rows(rows, suffix):
    if suffix == ".parquet":
        buffer = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(rows), buffer, row_group_size=7)
        return buffer.getvalue()
    if suffix == ".json":
        return json.dumps(rows, indent=1, ensure_ascii=False).encode()
    if suffix == ".jsonl":
        return "".join(json.dumps(row) + "\n" for row in rows).encode()
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, rows[0], delimiter="," if suffix == ".csv" else "\t")
    writer.writeheader()
    for row in rows:
        writer.writerow({key: json.dumps(value) if isinstance(value, list) else value for key, value in row.items()})
    return buffer.getvalue().encode()


def write_table(directory, rows, suffix, compression=""):
    content = serialize_rows(rows, suffix)
    if compression:
        content = pa.compress(content, "gzip" if compression == ".gz" else "zstd", asbytes=True)
    return write_file(directory, f"a{suffix}{compression}", content)


def read_records(path, **data_settings):
    return list(readers.read_records(path, moe.DataConfig(**data_settings)))


def read_texts(path, **data_settings):
    return [record.text for record in read_records(path, **data_settings)]


def read_notes(path, **data_settings):
    (source,) = resolve_data_sources(path)
    reports = [FileReport() for _ in source.files]
    for file, report in zip(source.files, reports, strict=True):
        list(read_row_batches(file, moe.DataConfig(**data_settings), report))
    return describe_source(source, reports)


@pytest.mark.parametrize("compression", ["", ".gz", ".zst"])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_same_rows_in_each_format_give_same_tokens(tmp_path, suffix, compression):
    rows = make_sum_questions()
    expected = load_corpus(write_table(tmp_path / "1", rows, ".jsonl"))
    corpus = load_corpus(write_table(tmp_path / "2", rows, suffix, compression))
    assert get_corpus_content(corpus) == get_corpus_content(expected)
    assert corpus.shards["train"][0].tokens.tolist() == expected.shards["train"][0].tokens.tolist()


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=15)
@given(st.lists(st.text('a",;\t\n\\[]{}é\u2028', max_size=9).map(lambda text: text + "x"), min_size=1, max_size=9))
def test_cells_are_read_as_written_in_file_order(tmp_path_factory, suffix, texts):
    texts = [*texts, "007", "1.50", "NA", "null", "text"]
    path = write_table(tmp_path_factory.mktemp("cells"), [{"text": text} for text in texts], suffix)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_rows, "_READ_CHARS", 3)
        assert read_texts(path) == texts


@pytest.mark.parametrize("name", ["a.json", "a.JSONL", "part-00000", "a.jsonl.1"])
@pytest.mark.parametrize("content", ['{"text": 1.50}\n{"text": true}', '\ufeff [{"text": 1.50},\r\n{"text": true}]\n'])
def test_json_lines_and_arrays_are_read_under_any_json_name(tmp_path, name, content):
    assert read_texts(write_file(tmp_path, name, content)) == ["1.50", "true"]


@pytest.mark.parametrize(
    "content",
    [
        "question;answer\n1,5;x\n",
        'Exported today\n\nquestion,answer\n"1,5",x\n',
        'answer, question\nx, "1,5"\n',
        "sep=;\nquestion;answer\n;\n1,5;x\n;\n",
        '\ufeff Question,ANSWER\r\n\r\n"1,5",x,\r\n',
        'question,answer\nquestion,answer\n"1,5",x',
    ],
)
def test_spreadsheet_variants_give_same_record(tmp_path, content):
    assert [record[:2] for record in read_records(write_file(tmp_path, "a.csv", content))] == [("1,5", "x")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a\n2,b,c\n", "line 3: expected the 2 cells.*got 3"),
        ("a.csv", "id,text\n1,a\n2\n", "line 3: expected the 2 cells.*got 1"),
        ("a.csv", 'id,text\n1,"a\n2,b\n', "line 2: invalid quoting"),
        ("a.csv", "text,text\na,b\n", "2 columns named 'text'"),
        ("a.csv", "id,body\n1,a\n", r"line 2: expected the field 'text'.*\['id', 'body'\]"),
        ("a.csv", "text\ncafé\n".encode("latin-1"), "line 2: invalid UTF-8.*--encoding"),
        ("a.json", '[{"text": "a"},\n{"text": "b"}', "row 3: not valid JSON.*EOF"),
        ("a.json", '[{"text": "a"},\n{"text":\noops}]', "row 2: not valid JSON"),
        ("a.json", '[{"text": "a"}, {"text": NaN}]', "row 2: not valid JSON.*null instead of NaN"),
        ("a.json", "[" * 201, "row 1.*nested more than 200"),
        ("a.json", '["a"]', "row 1.*got a scalar"),
        ("a.json", '[{"text": "a"}]\n{"text": "b"}', "row 2: not valid JSON"),
        ("a.jsonl", '{"text": {"a": 1}}', "'text' must be a string"),
        ("a.jsonl", '{"messages": [{"role": "narrator", "content": "a"}]}', "line 1.*role.*narrator"),
        ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "must be text"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a"}\n' * 9, mtime=0)[:-9], "not a complete gzip file"),
        ("a.parquet", "version https://git-lfs", "not a Parquet file"),
        ("a.parquet", "PAR1 truncated", "not a valid Parquet file"),
    ],
)
def test_malformed_table_error_reports_cause(tmp_path, name, content, message):
    with pytest.raises(moe.InputError, match=message):
        read_records(write_file(tmp_path, name, content))


def test_unquoted_tsv_keeps_its_quotes(tmp_path):
    texts = ['"Title"', '"No," she said.', '"unclosed', 'a "b" ""']
    path = write_file(tmp_path, "a.tsv", "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts))
    assert read_texts(path, quoting="none") == texts
    with pytest.raises(moe.InputError, match=r"line 3: invalid quoting.*--quoting none"):
        read_texts(path)


def test_encoding_decodes_text_formats_and_leaves_parquet_unchanged(tmp_path):
    write_table(tmp_path, [{"text": "café"}], ".parquet")
    write_file(tmp_path, "a.csv", "text\ncafé\n".encode("latin-1"))
    write_file(tmp_path, "a.json.gz", gzip.compress('[{"text": "café"}]'.encode("utf-16")))
    for name, encoding in [("a.parquet", "latin-1"), ("a.csv", "latin-1"), ("a.json.gz", "utf-16")]:
        assert read_texts(tmp_path / name, encoding=encoding) == ["café"]
    with pytest.raises(moe.InputError, match=r"encoding must name.*'base64'"):
        moe.DataConfig(encoding="base64")


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_fields_and_lists_are_joined_with_newlines_without_empty_parts(tmp_path, suffix):
    rows = [{"a": "x", "b": "y", "c": ["1", "", "2"]}, {"a": "x", "b": None, "c": ["3"]}]
    path = write_table(tmp_path, rows, suffix)
    records = read_records(path, question_field="b, A", answer_field="c")
    assert [record[:2] for record in records] == [("y\nx", "1\n\n2"), ("x", "3")]
    assert read_texts(path, text_field="a,c") == ["x\n1\n\n2", "x\n3"]


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_skipped_rows_and_unread_text_are_reported_once_for_all_files(tmp_path, suffix):
    rows = [{"id": "x1", "count": 1, "title": "A b", "text": text} for text in ["a", "", "b", None, "c"]]
    for name in ("1", "2"):
        path = write_table(tmp_path / name, rows, suffix)
    assert read_texts(path) == ["a", "b", "c"]
    skipped_note, unread_note = read_notes(tmp_path)
    assert "skipped 4 of 10 rows" in skipped_note
    assert "reading 'text', and not the text in 'title';" in unread_note
    with pytest.raises(moe.InputError, match=r"skipped 2 of 3 rows.*'text'"):
        read_records(write_table(tmp_path, rows[1:4], suffix))


@pytest.mark.parametrize("suffix", [".jsonl", ".json"])
def test_row_without_one_of_its_joined_fields_is_read(tmp_path, suffix):
    rows = [{"instruction": "a", "output": "1"}, {"instruction": "b", "input": "c", "output": "2"}]
    path = write_table(tmp_path, [*rows, {"instruction": "d"}], suffix)
    records = read_records(path, question_field="instruction,input", answer_field="output")
    assert [record[:2] for record in records] == [("a", "1"), ("b\nc", "2")]
    with pytest.raises(moe.InputError, match="'instruction,inptu' matches no field"):
        read_records(path, question_field="instruction,inptu", answer_field="output")


def test_absent_json_key_is_null(tmp_path):
    path = write_table(tmp_path, [{"id": 1}, {"text": "a"}, {"text": "b"}], ".jsonl")
    assert read_texts(path) == ["a", "b"]
    assert "skipped 1 of 3 rows" in read_notes(path)[0]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("key", "messages"),
    [
        ("messages", [USER_MESSAGE, ASSISTANT_MESSAGE]),
        ("conversations", [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]),
        (
            "chosen",
            [
                {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
                {"role": "assistant", "content": [{"type": "text", "text": "Hello"}]},
            ],
        ),
    ],
)
def test_chat_forms_give_same_messages_and_skip_rows_without_reply(tmp_path, suffix, key, messages):
    path = write_table(tmp_path, [{key: messages}, {key: messages[:1]}], suffix)
    (record,) = read_records(path, text_field="chosen" if key == "chosen" else "text")
    assert record.messages == [USER_MESSAGE, ASSISTANT_MESSAGE]


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".parquet"])
def test_chat_keeps_tool_calls_and_zero_weights(tmp_path, suffix):
    call = {"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"x": 1}'}}
    tools = [{"type": "function", "function": {"name": "add", "parameters": {"maximum": 9}}}]
    tool_message = {"role": "tool", "content": "2", "tool_call_id": "c1"}
    messages = [{**ASSISTANT_MESSAGE, "weight": 0}, {"role": "assistant", "tool_calls": [call]}, tool_message]
    rows = [{"messages": messages, "tools": tools}, {"messages": messages[:1], "tools": tools}]
    (record,) = read_records(write_table(tmp_path, rows, suffix))
    parsed_call = call | {"function": {"name": "add", "arguments": {"x": 1}}}
    call_message = {"role": "assistant", "content": "", "tool_calls": [parsed_call]}
    assert record.messages == [messages[0], call_message, tool_message]
    assert record.tools == tools


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_oversized_row_is_rejected_without_being_decompressed(tmp_path, monkeypatch, suffix):
    row_chars = 16 << 20
    path = write_table(tmp_path, [{"text": "a" * row_chars}], suffix, ".zst")
    for module in (csv_rows, fields, json_rows, readers):
        monkeypatch.setattr(module, "MAX_ROW_CHARS", 1000)
    monkeypatch.setattr(parquet_rows, "_MAX_ROW_BYTES", 4000)
    tracemalloc.start()
    try:
        with pytest.raises(moe.InputError, match="exceeds the limit"):
            read_records(path)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < row_chars / 2


def test_json_array_is_streamed(tmp_path):
    path = write_table(tmp_path, [{"text": "a" * 10_000}] * 2000, ".json")
    tracemalloc.start()
    try:
        row_count = sum(len(batch.texts) for batch in read_row_batches(path, moe.DataConfig()))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert row_count == 2000
    assert peak_bytes < path.stat().st_size / 2
