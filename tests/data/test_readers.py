import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import moe
from moe.data import normalization, readers
from moe.data.dataset import SPLITS
from tests.data.helpers import decode_documents, get_corpus_content, load_corpus, write_file
from tests.helpers import make_prose, make_sum_questions, write_jsonl

FORMAT_VARIANTS = {
    "BOM": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
}
WHITESPACE_VARIANTS = {
    "blank lines": lambda text: "\n \n" + text.replace("\n", "\n\t\n\n"),
    "no final newline": lambda text: text.removesuffix("\n"),
}
NORMALIZED_FILES = {"a.txt": make_prose(), "a.jsonl": "".join(json.dumps(row) + "\n" for row in make_sum_questions())}


@pytest.mark.parametrize("variant", FORMAT_VARIANTS)
@pytest.mark.parametrize("name", NORMALIZED_FILES)
def test_reader_normalizes_bom_and_line_endings(tmp_path, name, variant):
    normalized_path = write_file(tmp_path / "1", name, NORMALIZED_FILES[name])
    variant_path = write_file(tmp_path / "2", name, FORMAT_VARIANTS[variant](NORMALIZED_FILES[name]))
    assert get_corpus_content(load_corpus(variant_path)) == get_corpus_content(load_corpus(normalized_path))


@pytest.mark.parametrize("variant", WHITESPACE_VARIANTS)
def test_jsonl_reader_ignores_whitespace_between_rows(tmp_path, variant):
    normalized_path = write_file(tmp_path / "1", "a.jsonl", NORMALIZED_FILES["a.jsonl"])
    variant_path = write_file(tmp_path / "2", "a.jsonl", WHITESPACE_VARIANTS[variant](NORMALIZED_FILES["a.jsonl"]))
    assert get_corpus_content(load_corpus(variant_path)) == get_corpus_content(load_corpus(normalized_path))


@pytest.mark.parametrize("variant", WHITESPACE_VARIANTS)
def test_text_whitespace_is_tokenized_but_changes_only_exact_fingerprint(tmp_path, variant):
    text = WHITESPACE_VARIANTS[variant](make_prose())
    normalized = load_corpus(write_file(tmp_path / "1", "a.txt", make_prose()), tokenizer="bpe", bpe_vocab=280)
    corpus = load_corpus(write_file(tmp_path / "2", "a.txt", text), tokenizer="bpe", bpe_vocab=280)
    split_texts = [decode_documents(corpus, split)[0] for split in corpus.shards]

    assert "".join(split_texts) == text
    assert [text.split() for text in split_texts] == [
        decode_documents(normalized, split)[0].split() for split in SPLITS
    ]
    assert corpus.fingerprint == normalized.fingerprint
    assert normalized.exact_fingerprint == {}
    assert list(corpus.exact_fingerprint) == ["a (file 1)"]


@given(st.lists(st.text("ab \t", max_size=3), max_size=12), st.integers(4, 9), st.sampled_from(["", "\n"]))
def test_normalized_text_omits_blank_lines_across_block_boundaries(tmp_path_factory, lines, block_chars, ending):
    text = "\n".join(["x", *lines]) + ending
    path = write_file(tmp_path_factory.mktemp("blocks"), "a.txt", text)
    expected = "".join(f"{line}\n" for line in ["x", *lines] if line.strip())
    letter_offsets = [offset for offset, character in enumerate(expected) if character.isalpha()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "BLOCK_CHARS", block_chars)
        blocks = list(normalization.iter_text_blocks(path, moe.DataConfig()))
        exact_offsets = normalization.find_exact_offsets(path, letter_offsets, moe.DataConfig())
    assert "".join(block.exact for block in blocks) == text
    assert "".join(block.normalized for block in blocks) == expected
    assert exact_offsets == [offset for offset, character in enumerate(text) if character.isalpha()]


def test_jsonl_reader_accepts_field_name_variants_and_numbers(tmp_path):
    path = tmp_path / "a.jsonl"
    questions = make_sum_questions()
    expected = get_corpus_content(load_corpus(write_jsonl(path, questions)))

    write_jsonl(path, [{"id": 1, "Question": row["question"], "ANSWER": int(row["answer"])} for row in questions])
    assert get_corpus_content(load_corpus(path)) == expected

    write_jsonl(path, [{"q": row["question"], "a": row["answer"]} for row in questions])
    assert get_corpus_content(load_corpus(path, question_field="q", answer_field="a")) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "\ufeff \n\n", r"a\.txt is empty"),
        ("a.jsonl", "", r"a\.jsonl is empty"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": oops}\n', r"a\.jsonl, line 3: not valid JSON"),
        ("a.jsonl", '{"body": "a"}', "line 1.*'text'.*'body'.*text_field"),
        ("a.jsonl", '{"text": null}', "skipped 1 of 1 rows.*null"),
        ("a.jsonl", '{"Text": "a", "TEXT": "b"}', "both 'Text' and 'TEXT'"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1.*surrogate"),
        ("a.jsonl", '{"question": "a", "answer": ""}', "skipped 1 of 1 rows.*'answer'"),
        ("a.jsonl", '{"text": "a"}\n{"question": "a", "answer": "b"}', "line 2.*separate files"),
        ("a.jsonl", '{"text": "a"}\n' * 9, "too few distinct rows"),
        ("a.txt", "ok\ncafé\n".encode("latin-1"), "line 2.*UTF-8"),
        ("a.txt", "hello there".encode("utf-16"), "UTF-8"),
        ("a.txt", "hello there".encode("utf-16-le"), "line 1: a NUL character.*UTF-8"),
    ],
)
def test_invalid_file_error_reports_cause(tmp_path, name, content, message):
    with pytest.raises(moe.InputError, match=message):
        load_corpus(write_file(tmp_path, name, content))
