import contextlib
import gzip
import io
import os
import sys
from pathlib import Path

import pytest

import moe
from moe.data.formats import get_format
from moe.data.pairs import read_distinct_pairs
from moe.data.sources import resolve_data_sources
from moe.storage.paths import get_cache_directory
from moe.training.workdir import lock_workdir

ROWS = '{"text": "a row"}\n' * 100


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(contents):
    for name, content in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def resolve_files(paths, split="train"):
    return {source.name: list(map(str, source.files)) for source in resolve_data_sources(paths, split)}


def count_skipped_files(path):
    (source,) = resolve_data_sources(path)
    return {reason: len(paths) for reason, paths in source.skipped_files.items()}


@contextlib.contextmanager
def open_pipe(content):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, content)
    os.close(write_descriptor)
    yield f"/dev/fd/{read_descriptor}"
    os.close(read_descriptor)


def test_each_argument_is_one_named_domain():
    write_files({"web/b.jsonl": ROWS, "web/B/c.jsonl.gz": gzip.compress(b"{}"), "web/a.jsonl": ROWS, "x.md.gz": "x"})
    expected = ["web/B/c.jsonl.gz", "web/a.jsonl", "web/b.jsonl"]
    assert resolve_files(["web/", "x.md.gz"]) == {"web": expected, "x": ["x.md.gz"]}
    assert resolve_files("all=web/**/*.jsonl*") == resolve_files({"all": Path("web")}) == {"all": expected}
    assert resolve_files(["web/a*", "web/b*"]) == {"web/a*": ["web/a.jsonl"], "web/b*": ["web/b.jsonl"]}
    sources = resolve_data_sources(["name=web", "x.md.gz"])
    assert resolve_data_sources(sources) == sources


def test_existing_path_is_not_a_name_or_a_glob():
    write_files({"a=b.txt": "x", "b.txt": "x", "c[1].txt": "x", "c1.txt": "x", "k=[v]/d.txt": "x"})
    expected = {"a=b": ["a=b.txt"], "c[1]": ["c[1].txt"], "k=[v]": ["k=[v]/d.txt"]}
    assert resolve_files(["a=b.txt", "c[1].txt", "k=[v]/*.txt"]) == expected


def test_dataset_directory_gives_only_the_tables_of_one_split():
    shards = [f"set/data/{split}-0000{index}.jsonl" for split in ("test", "train", "validation") for index in (0, 1)]
    write_files(dict.fromkeys(shards, ROWS))
    write_files({"set/README.md": ROWS * 9, "set/dataset_info.json": "{}", "set/_SUCCESS": "", "set/load.py": "x"})
    assert resolve_files("set") == {"set": shards[2:4]}
    assert resolve_files("set", "test") == {"set": shards[:2]}
    assert resolve_files("set/data/test-*") == {"data": shards[:2]}
    assert count_skipped_files("set") == {"empty": 1, "metadata": 1, "non-table": 2, "held-out": 4}


def test_source_tree_gives_each_distinct_text_file_once():
    texts = {"src/Makefile": "all:", "src/README.md": "# A", "src/tests/test_a.py": "b = 1", "src/train.py": "a = 1"}
    write_files(texts)
    write_files({"src/package.json": '{\n"name": "a"}', "src/tests/rows.csv": "text\na\n"})
    write_files(
        {"src/__init__.py": "", "src/vendor/train.py": "a = 1", "src/a.png": b"\x89PNG\0", "src/.git/HEAD": "x"}
    )
    Path("src/tests/loop").symlink_to("..")
    assert resolve_files("src") == resolve_files("src/**/*") == {"src": list(texts)}
    assert count_skipped_files("src") == {
        "hidden": 1,
        "empty": 1,
        "binary": 1,
        "metadata": 1,
        "table": 1,
        "duplicate": 1,
    }


def test_workdir_inside_data_directory_is_not_data():
    write_files({"app/manifest.json": '{\n"name": "a"}', "app/main.js": "a = 1"})
    with lock_workdir(Path("runs/train"), {}):
        write_files({"runs/train/report.html": "<p>"})
    assert resolve_files("code=.") == {"code": ["app/main.js"]}


def test_text_corpus_directory_excludes_held_out_files():
    write_files({f"wiki/wiki.{split}.tokens": split for split in ("train", "valid", "test")})
    write_files({"wiki/README.md": "# A dataset card"})
    assert resolve_files("wiki") == {"wiki": ["wiki/wiki.train.tokens"]}
    write_files({name: name for name in ("wmt/train.en", "wmt/test.en", "wmt/test/a.de")})
    assert resolve_files("wmt") == {"wmt": ["wmt/train.en"]}


@pytest.mark.parametrize(
    ("train_name", "test_name"),
    [
        ("training", "testing"),
        ("TrainSet", "TestSet"),
        ("traindata", "devtest"),
        ("train", "held-out"),
        ("train", "evaluation"),
        ("latest", "test"),
    ],
)
def test_training_and_evaluation_select_disjoint_files(train_name, test_name):
    write_files({f"set/{name}.jsonl": ROWS for name in (train_name, test_name)})
    assert resolve_files("set") == {"set": [f"set/{train_name}.jsonl"]}
    assert resolve_files("set", "test") == {"set": [f"set/{test_name}.jsonl"]}


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        ("name=missing", "^missing does not exist"),
        ("*.parquet", "matches no file"),
        ("arrow", r"has no text.*1 binary \(a.arrow\)"),
        ("mixed", "both tables.*and text files.*glob"),
        ("repository", r"both tables.*'\*\*/\*.jsonl' or '\*\*/\*.py'"),
        (["a=mixed/a.jsonl", "a=mixed/b.jsonl"], "a is listed more than once"),
        (["mixed/*.jsonl", "mixed/a.jsonl"], "a.jsonl is in more than one domain"),
    ],
)
def test_invalid_source_error_reports_cause(paths, message):
    write_files({"arrow/a.arrow": b"\xff\0", "arrow/README.md": "x"})
    write_files({"mixed/a.jsonl": ROWS, "mixed/b.jsonl": ROWS, "mixed/c.txt": ROWS})
    write_files({"repository/rows.jsonl": ROWS, **{f"repository/{name}.py": f"{name} = 1\n" * 9 for name in "abc"}})
    with pytest.raises(moe.InputError, match=message):
        resolve_data_sources(paths)


@pytest.mark.parametrize(
    ("prefix", "content", "name", "file_format"),
    [
        ("", ROWS.encode(), "pipe", "json"),
        ("web.v2=", b'[\n {"text": "a"}]', "web.v2", "json"),
        ("", b"[Enter Hamlet]", "pipe", "text"),
        ("web.csv.gz=", gzip.compress(b"text\na\n", mtime=0), "web", "csv"),
    ],
)
def test_pipe_is_copied_to_private_file(capsys, prefix, content, name, file_format):
    with open_pipe(content) as path:
        (source,) = resolve_data_sources(prefix + path)
    assert (source.name, get_format(source.files[0])) == (name, file_format)
    assert source.files[0].read_bytes() == content
    assert source.files[0].parent.stat().st_mode & 0o077 == 0
    assert ("as plain text" in capsys.readouterr().err) == (file_format == "text")


def test_pipe_copy_of_killed_process_is_removed_and_live_copy_is_kept(monkeypatch):
    root = get_cache_directory("pipes")
    with open_pipe(b"first") as path:
        (live_source,) = resolve_data_sources(path)
    write_files({root / "killed/pipe": "x", root / "killed.lock": ""})
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"second")))
    (source,) = resolve_data_sources("-")
    assert not list(root.glob("killed*"))
    assert [live_source.files[0].read_text(), source.files[0].read_text()] == ["first", "second"]


def test_pairs_can_be_read_repeatedly_from_a_csv_pipe():
    with open_pipe("a,b\nthé,tea\nx, \nx,y\n".encode("latin-1")) as path:
        for _ in range(2):
            pairs = read_distinct_pairs(f"pairs.csv={path}", moe.DataConfig(encoding="latin-1"))
            assert sorted(pairs) == [("tea", "thé"), ("x", "y")]
