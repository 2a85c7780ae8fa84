import contextvars
import datetime
import gc
import mmap
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import psutil
import pytest

import moe
from moe.data import job_runner, token_cache
from moe.data.corpus import open_corpus
from moe.data.progress import active_display
from moe.storage.atomic import create_directory_atomically
from moe.tokenization.tokenizer import ByteTokenizer
from tests.data.helpers import decode_documents, get_corpus_content, load_corpus, write_file
from tests.helpers import make_prose, write_jsonl

ROWS = [f"row {index:02}" for index in range(40)]
CORRUPTIONS = {
    "missing shard": lambda entry_directory: (entry_directory / "test.spans").unlink(),
    "truncated tokens": lambda entry_directory: os.truncate(entry_directory / "train.tokens", 8),
    "truncated manifest": lambda entry_directory: os.truncate(entry_directory / "about.json", 8),
}


def test_token_cache_is_memory_mapped_and_reused_until_file_changes(tmp_path, monkeypatch):
    path = write_file(tmp_path, "a.txt", make_prose(77))
    load_corpus(path)
    monkeypatch.setattr(token_cache, "_build_entry", None)  # a cache miss now raises TypeError
    assert isinstance(load_corpus(path).shards["train"][0].tokens.base.obj, mmap.mmap)
    path.write_text(make_prose(78), encoding="utf-8")
    with pytest.raises(TypeError):
        load_corpus(path)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_token_cache_rebuilds_corrupt_entry(tmp_path, monkeypatch, corruption):
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path))
    path = write_file(tmp_path, "a.txt", make_prose())
    expected = get_corpus_content(load_corpus(path))
    (entry_directory,) = tmp_path.glob("tokens/*/")
    CORRUPTIONS[corruption](entry_directory)
    assert get_corpus_content(load_corpus(path)) == expected


def test_token_cache_removes_stale_staging_directories_and_keeps_active_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path))
    path = write_file(tmp_path, "a.txt", make_prose())
    load_corpus(path)
    (entry_directory,) = tmp_path.glob("tokens/*/")
    shutil.rmtree(entry_directory)

    # Recreate the staging directory that a killed process would leave.
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 0)
        with create_directory_atomically(entry_directory) as stale_directory:
            pass
    entry_directory.rename(stale_directory)

    with create_directory_atomically(entry_directory.with_name("other")) as active_directory:
        load_corpus(path)
        assert set(tmp_path.glob("tokens/*/")) == {entry_directory, active_directory}


def test_token_cache_has_no_entry_for_file_that_changes_during_tokenization(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path))
    path = write_file(tmp_path, "a.txt", "old text " * 20)
    encode = ByteTokenizer.encode_batch

    def overwrite_file_and_encode(tokenizer, texts):
        path.write_text("new text " * 20)
        return encode(tokenizer, texts)

    with monkeypatch.context() as patch:
        patch.setattr(ByteTokenizer, "encode_batch", overwrite_file_and_encode)
        with pytest.raises(moe.InputError, match=r"a\.txt changed while it was being read"):
            load_corpus([write_file(tmp_path, "first.txt", make_prose()), path])
    assert not list(tmp_path.glob("tokens/*/"))


def test_token_cache_misses_after_tokenizers_library_upgrade(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path))
    path = write_file(tmp_path, "a.txt", make_prose())
    load_corpus(path)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "999.0")
    load_corpus(path)
    assert len(list(tmp_path.glob("tokens/*/"))) == 2


@pytest.fixture
def encoded_texts(tmp_path, monkeypatch):
    """Makes each row of a table a part, in a new cache, and returns the list of the texts that get tokenized."""
    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("moe.data.readers._BATCH_CHARS", 1)
    monkeypatch.setattr("moe.data.parts._PART_CHARS", 1)
    texts = []
    encode_batch = ByteTokenizer.encode_batch
    monkeypatch.setattr(
        ByteTokenizer, "encode_batch", lambda tokenizer, batch: texts.extend(batch) or encode_batch(tokenizer, batch)
    )
    return texts


def write_rows(path, texts):
    path.parent.mkdir(exist_ok=True)
    return write_jsonl(path, [{"text": text} for text in texts])


def get_all_documents(corpus):
    return sorted(text for split in corpus.shards for text in decode_documents(corpus, split))


KILLED_LOAD_SCRIPT = """
import os, signal, sys
from moe.config.schema import DataConfig
from moe.data import corpus, parts, readers, worker_processes
from moe.tokenization.tokenizer import ByteTokenizer

readers._BATCH_CHARS = parts._PART_CHARS = 1
worker_processes._PROBE_SECONDS = float("inf")
encode_batch = ByteTokenizer.encode_batch
ByteTokenizer.encode_batch = lambda tokenizer, texts: (
    os.kill(os.getpid(), signal.SIGKILL) if texts == ["row 30"] else encode_batch(tokenizer, texts)
)
corpus.open_corpus(sys.argv[1], (), DataConfig())
"""


def test_tokenization_resumes_after_sigkill_and_leaves_one_copy(tmp_path, encoded_texts):
    path = write_rows(tmp_path / "a.jsonl", ROWS)
    assert subprocess.run([sys.executable, "-c", KILLED_LOAD_SCRIPT, path], check=False).returncode == -signal.SIGKILL
    finished_count = len(list(tmp_path.glob("cache/token-parts/*/*.part")))
    assert get_all_documents(load_corpus(path)) == ROWS
    assert 0 < finished_count == len(ROWS) - len(encoded_texts)
    assert not list(tmp_path.glob("cache/token-parts/*/"))


def test_correcting_one_file_keeps_the_parts_of_the_others(tmp_path, monkeypatch, encoded_texts):
    monkeypatch.setattr("moe.data.summaries._GROUP_BYTES", 1)
    write_rows(tmp_path / "web/a.jsonl", ROWS[:20])
    path = write_file(tmp_path / "web", "b.jsonl", '{"text": "stale"}\n{"text": broken}\n')
    with pytest.raises(moe.InputError, match=r"b\.jsonl, line 2"):
        load_corpus(path.parent)
    encoded_texts.clear()
    write_rows(path, ROWS[20:])
    assert get_all_documents(load_corpus(path.parent)) == ROWS
    assert sorted(encoded_texts) == ROWS[20:]


def test_loaders_that_share_cache_divide_the_parts_of_one_file(tmp_path, monkeypatch, encoded_texts):
    """File locks exclude threads as they do hosts. Each loader has one thread, so a part waits for the other loader."""
    monkeypatch.setattr("moe.data.job_runner.get_thread_count", lambda: 1)
    barrier = threading.Barrier(2, timeout=60)
    encode_batch = ByteTokenizer.encode_batch

    def encode_together(tokenizer, texts):
        if texts[0] in ROWS[:2]:
            barrier.wait()
        return encode_batch(tokenizer, texts)

    monkeypatch.setattr(ByteTokenizer, "encode_batch", encode_together)
    path = write_rows(tmp_path / "a.jsonl", ROWS)
    with ThreadPoolExecutor(2) as executor:
        assert [get_all_documents(corpus) for corpus in executor.map(load_corpus, [path, path])] == [ROWS, ROWS]
    assert sorted(encoded_texts) == ROWS
    assert not list(tmp_path.glob("cache/token-parts/*/"))


def test_worker_process_tokenizes_chats_like_its_parent_and_exits(tmp_path, monkeypatch):
    chats = [[{"role": "user", "content": row}, {"role": "assistant", "content": row.upper()}] for row in ROWS]
    path = write_jsonl(tmp_path / "chats.jsonl", [{"messages": messages} for messages in chats])
    expected = get_corpus_content(load_corpus(path))

    def wait_for_worker(context, is_exclusive):
        deadline = time.monotonic() + 60
        while not list(tmp_path.glob("cache/token-parts/*/*.summary")):
            assert time.monotonic() < deadline
            time.sleep(0.05)

    monkeypatch.setenv("MOE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("moe.data.worker_processes._PROBE_SECONDS", 0)
    monkeypatch.setattr("moe.data.worker_processes._GIL_BOUND_CORES", float("inf"))
    monkeypatch.setattr(job_runner, "get_thread_count", lambda: 2)
    monkeypatch.setattr(job_runner.JobContext, "run_job", wait_for_worker)
    initial_children = psutil.Process().children()
    assert get_corpus_content(load_corpus(path)) == expected
    assert set(psutil.Process().children()) <= set(initial_children)


def test_keyboard_interrupt_stops_tokenization_and_progress_is_shown(tmp_path, monkeypatch, encoded_texts):
    interrupted = threading.Event()
    encode_batch = ByteTokenizer.encode_batch

    class InterruptingDisplay:
        def show_subtask(self, status, seconds_left=None):
            if status and status.startswith("tokenizing the data, ") and not status.endswith(" 0%"):
                interrupted.set()
                raise KeyboardInterrupt

    monkeypatch.setattr(ByteTokenizer, "encode_batch", lambda *args: interrupted.wait(60) and encode_batch(*args))
    context = contextvars.copy_context()
    context.run(active_display.set, InterruptingDisplay())
    with pytest.raises(KeyboardInterrupt):
        context.run(load_corpus, write_rows(tmp_path / "a.jsonl", ROWS))
    assert len(encoded_texts) < len(ROWS)


def test_descriptor_count_does_not_grow_with_domain_count(tmp_path):
    paths = [write_rows(tmp_path / f"{name}.jsonl", [f"{name} {row}" for row in ROWS[:3]]) for name in range(20)]
    gc.collect()
    initial_count = psutil.Process().num_fds()
    corpus = load_corpus(paths)
    assert psutil.Process().num_fds() - initial_count <= 9
    assert decode_documents(corpus, "test", 19)[0].startswith("19 row")


def test_cache_entry_is_rebuilt_on_the_next_day_only_if_template_prints_date(tmp_path, monkeypatch):
    template = "{{ strftime_now('%d.%m.%Y') }}" + ByteTokenizer().build_default_template()
    tokenizer = ByteTokenizer(default_chat_template=template)
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages}])
    for day in (11, 12):
        today = datetime.date(2020, 1, day)
        monkeypatch.setattr("moe.tokenization.prompt_format.datetime", Mock(**{"date.today.return_value": today}))
        (document,) = decode_documents(open_corpus((), path, moe.DataConfig(), tokenizer), "test")
        assert document.startswith(f"{day}.01.2020")
