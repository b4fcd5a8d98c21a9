"""The pass from rows to a store: in parallel, from the cache, and from a stream."""

import itertools
import json
import logging
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
from dataclasses import asdict, replace
from pathlib import Path

import datasets
import psutil
import pytest

import burnish.data
from burnish.chat import Chat
from burnish.data import EncodeSettings, SupervisedFormat, as_rows, encode_prompts, encode_rows
from burnish.data.encoding import encode as encoding
from burnish.data.report import Report
from burnish.data.store import cache
from burnish.errors import InputError
from burnish.runtime import logs, progress
from burnish.runtime.logs import warn_once

SUMS = [{"prompt": f"{n} + {n}" + " + 0" * (n % 5) + " =", "completion": f" {2 * n}"} for n in range(40)]
FORMAT = SupervisedFormat(max_length=9)


class Noisy(SupervisedFormat):
    """Warns about some rows, and counts those that this process encodes."""

    calls = 0

    def encode(self, row, schema, chat):
        Noisy.calls += 1
        if row["prompt"].startswith(("17", "29")):
            warn_once(f"Look at {row['prompt'][:2]}.")
        return super().encode(row, schema, chat)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(encoding, "_CHUNK_ROWS", 4)
    Noisy.calls = 0


@pytest.fixture
def no_cache(monkeypatch):
    monkeypatch.setenv("BURNISH_CACHE", "off")


def encode(rows, chat, format=FORMAT, **settings):
    return encode_rows(as_rows(rows), chat, format, EncodeSettings(**settings))


def content(examples):
    units = [[(s.tokens.tolist(), s.at.tolist(), s.targets.tolist()) for s in unit] for unit in examples]
    return units, examples.row_numbers.tolist(), examples.report


def entries():
    return sorted(cache.cache_folder().glob("*"))


def stream(rows):
    """An `IterableDataset`, and the list of what has been read from it."""
    read = []

    def generate():
        for row in rows():
            read.append(row)
            yield row

    return datasets.IterableDataset.from_generator(generate), read


def test_the_report_is_plain_json(gpt2):
    rows = [{"text": "a" + " a" * count} for count in range(10)] + [{"text": ""}]
    report = encode(rows, gpt2).report
    assert json.loads(json.dumps(asdict(report))) == {
        "layout": report.layout,
        "max_length": 9,
        "stop_tokens": {"<|endoftext|>": 50256},
        "num_rows": 11,
        "num_kept": 10,
        "counts": {"cut": 2, "answer_cut": 2, "no_target": 1},
        "first_rows": {"cut": ["row 8", "row 9"], "answer_cut": ["row 8", "row 9"], "no_target": ["row 10"]},
        "num_sequences": 10,
        "num_tokens": 62,
        "num_trained": 52,
        "lengths": {"min": 2, "median": 6, "p90": 9, "p99": 9, "max": 9},
        "left_out": [],
        "faults": [],
        "notices": [{"text": "with the same tokens as an earlier row", "count": 1, "first_rows": ["row 9"]}],
        "plain_rows": [],
    }
    assert Report(**asdict(report)) == report
    assert str(report).splitlines()[-3:] == [
        "  Tokens: 62 in 10 sequences, of which 52 (83.9%) are trained",
        "  Lengths: min 2, median 6, p90 9, p99 9, max 9",
        "  Stop tokens: '<|endoftext|>' (50256)",
    ]


def test_labels_that_are_not_the_tokens_survive_in_any_chunk(gpt2):
    rows = [{"input_ids": [n, 1, 2], "labels": [-100, 1, 2 + (n % 7 == 6)]} for n in range(15)]
    assert [s.targets.tolist() for [s] in encode(rows, gpt2)] == [row["labels"][1:] for row in rows]


def test_workers_give_the_same_examples_counts_and_warnings(gpt2, no_cache, caplog):
    serial, said = content(encode(SUMS, gpt2, Noisy(9), num_proc=1)), caplog.messages
    assert said == ["Look at 17.", "Look at 29."]
    assert serial[2].counts.keys() == {"cut", "answer_cut", "cut_away"}
    caplog.clear()
    logs._said.clear()
    Noisy.calls = 0
    assert content(encode(SUMS, gpt2, Noisy(9), num_proc=3)) == serial
    assert caplog.messages == said
    assert Noisy.calls == 16  # the first chunk, and a third of the other nine
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("first", [5, 9, 13])
def test_workers_raise_the_first_fault_in_the_file(gpt2, tmp_path, first):
    lines = [json.dumps(row) for row in SUMS]
    lines[first], lines[first + 4], lines[first + 8] = '{"prompt": "a"}', "{broken", '{"prompt": 3}'
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    with pytest.raises(InputError, match=rf"line {first + 1} of a\.jsonl: 'completion' is missing"):
        encode(str(tmp_path / "a.jsonl"), gpt2, num_proc=3)
    assert not multiprocessing.active_children()
    assert not entries()


def test_workers_start_by_themselves_only_in_a_long_pass_without_the_user_s_code(gpt2, no_cache, monkeypatch):
    monkeypatch.setattr(encoding, "num_cores", lambda: 2)
    monkeypatch.setattr(encoding, "_ALONE_SECONDS", 1e9)
    encode(SUMS, gpt2, Noisy(9))
    assert Noisy.calls == 40
    monkeypatch.setattr(encoding, "_ALONE_SECONDS", 0)
    encode(SUMS, gpt2, Noisy(9))
    assert Noisy.calls == 40 + 20
    count = itertools.count()
    examples = encode(SUMS, gpt2, SupervisedFormat(formatting_func=lambda row: str(next(count))))
    assert [gpt2.decode(s.tokens) for [s] in examples] == list(map(str, range(40)))


def test_a_lambda_runs_in_workers_beside_the_threads_of_torch_and_tokenizers(gpt2, monkeypatch):
    import torch

    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "true")

    def threaded():
        return len(gpt2.processing_class(["a"] * 64).input_ids) + int(torch.ones(256, 256).square().sum())

    threaded()
    examples = encode(
        SUMS, gpt2, SupervisedFormat(formatting_func=lambda row: f"{threaded()} {os.getpid()}"), num_proc=2
    )
    assert len({gpt2.decode(s.tokens) for [s] in examples}) == 2


def test_the_work_of_a_worker_that_is_killed_is_done_again(gpt2):
    parent = os.getpid()

    def fatal(row):
        return row["prompt"] if os.getpid() == parent else os.kill(os.getpid(), signal.SIGKILL)

    format = SupervisedFormat(formatting_func=fatal)
    assert content(encode(SUMS, gpt2, format, num_proc=2)) == content(encode(SUMS, gpt2, format))


@pytest.mark.parametrize("end", ["os.killpg(0, signal.SIGINT)", "os.kill(os.getpid(), signal.SIGKILL)"])
def test_no_worker_outlives_ctrl_c_or_a_kill(end):
    code = f"""
import importlib.util, os, signal, sys, time, types
sys.modules["burnish.data"] = package = types.ModuleType("burnish.data")  # skips its slow imports
package.__path__ = {list(burnish.data.__path__)!r}
from burnish.data.encoding.workers import Workers
try:
    with Workers(lambda task: os.getpid()) as workers:
        workers.grow(3)
        for number, pid in workers.map(iter(range(100))):
            print(pid, flush=True)
            if number == 5:
                {end}
                time.sleep(60)
except KeyboardInterrupt:
    pass
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, start_new_session=True, timeout=50)
    assert done.stderr == b""
    pids = set(map(int, done.stdout.split()))
    assert len(pids) == 3
    time.sleep(0.2)
    assert all(p.info["status"] == "zombie" for p in psutil.process_iter(["status"]) if p.pid in pids)


def test_any_object_reaches_the_rewards_unchanged_through_workers(gpt2):
    rows = [{"prompt": str(n), "lock": threading.Lock() if n % 9 == 0 else object()} for n in range(40)]
    prompts = encode_prompts(as_rows(rows), gpt2, EncodeSettings(num_proc=2))
    assert all(prompt.columns["lock"] is row["lock"] for prompt, row in zip(prompts, rows, strict=True))


def test_tokens_are_not_held_in_memory(gpt2, tmp_path):
    (tmp_path / "a.jsonl").write_text((json.dumps({"input_ids": [7] * 2000}) + "\n") * 500)
    tracemalloc.start()
    examples = encode(str(tmp_path / "a.jsonl"), gpt2, SupervisedFormat(max_length=None), num_proc=1)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < examples.report.num_tokens == 1_000_000


def test_a_long_pass_shows_its_progress_on_stderr(gpt2, no_cache, monkeypatch, capsys):
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0)
    encode(SUMS, gpt2, show_bar=False)
    encode(SUMS, gpt2)
    assert capsys.readouterr() == ("", "Preparing rows: 4 (10%)\n")
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("FORCE_COLOR", "1")
    encode(SUMS, gpt2)
    assert "━" in capsys.readouterr().err


def test_a_cache_hit_repeats_the_examples_the_report_and_the_warnings(gpt2, caplog):
    warn_once("Look at 17.")  # already said, and the next is hidden: another process must still hear both
    with caplog.at_level(logging.ERROR, "burnish"):
        first = content(encode(SUMS, gpt2, Noisy(9)))
    logs._said.clear()
    caplog.clear()
    assert content(encode([dict(row) for row in SUMS], gpt2, Noisy(9))) == first
    assert Noisy.calls == 40
    assert caplog.messages[1:] == ["Look at 17.", "Look at 29."]


def test_whatever_changes_the_tokens_misses_the_cache(gpt2, inst, tmp_path, monkeypatch):
    file = tmp_path / "a.jsonl"
    file.write_text('{"text": "a b"}')
    stamp = file.stat()
    encode(str(file), gpt2)
    file.write_text('{"text": "a c"}')
    os.utime(file, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert gpt2.decode(encode(str(file), gpt2)[0][0].tokens) == "a c"
    encode(str(file), inst)
    encode(str(file), Chat(inst.processing_class, chat_template_kwargs={"mood": "calm"}))
    encode(str(file), gpt2, replace(FORMAT, max_length=2))
    encode_prompts(as_rows([{"prompt": "a"}]), gpt2)
    monkeypatch.setattr(cache, "_code_version", lambda: "newer")
    encode(str(file), gpt2)
    assert len(entries()) == 7


def test_the_cache_s_key_covers_all_source_that_encoding_imports():
    root = Path(burnish.__file__).parent
    covered = {path for pattern in cache._SOURCES for path in root.glob(pattern)}
    sources = [*root.glob("chat/**/*.py"), *root.glob("data/**/*.py")]
    imported = {name for path in sources for name in re.findall(r"from burnish\.([\w.]+) import", path.read_text())}
    assert "chat" in imported
    for name in imported - {"distributed.world", "distributed.collectives"}:  # which only compare the ranks' results
        path = root.joinpath(*name.split("."))
        assert {path.with_suffix(".py"), path / "__init__.py"} & covered, name
    assert covered.issuperset(sources)


def test_the_user_s_code_is_never_answered_from_the_cache(gpt2):
    outside = {}
    format = SupervisedFormat(formatting_func=lambda row: outside["text"])
    transformed = datasets.Dataset.from_list([{"text": ""}]).with_transform(lambda _: {"text": [outside["text"]]})
    for outside["text"] in ("one", "two"):
        assert gpt2.decode(encode(SUMS[:1], gpt2, format)[0][0].tokens) == outside["text"]
        assert gpt2.decode(encode(transformed, gpt2)[0][0].tokens) == outside["text"]


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: bytes([data[0] ^ 2]) + data[1:]],
    ids=["empty", "cut", "one bit"],
)
def test_a_damaged_entry_is_rebuilt_with_a_notice(gpt2, caplog, damage):
    expected = content(encode(SUMS, gpt2))
    [entry] = entries()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert content(encode(SUMS, gpt2)) == expected
    assert "it is damaged" in caplog.text
    assert entry.read_bytes() == whole


def test_an_unwritable_cache_is_bypassed_with_a_notice(gpt2, monkeypatch, caplog):
    monkeypatch.setenv("BURNISH_CACHE", f"{__file__}/cache")
    assert len(encode(SUMS[:2], gpt2)) == 2
    [message] = caplog.messages
    assert "Cannot write to the cache" in message


def test_two_runs_at_once_leave_one_whole_entry(gpt2, monkeypatch):
    copy, inner = cache.shutil.copyfileobj, []

    def interrupted(source, target):
        target.write(source.read(100))
        monkeypatch.setattr(cache.shutil, "copyfileobj", copy)
        inner.append(encode(SUMS, gpt2))  # the whole of another run, in the middle of this one's write
        copy(source, target)

    monkeypatch.setattr(cache.shutil, "copyfileobj", interrupted)
    outer = encode(SUMS, gpt2)
    [entry] = entries()
    hit = cache.load(entry)
    entry.unlink()
    assert content(outer) == content(inner[0]) == content(hit)


def test_entries_unused_for_a_month_are_removed_and_other_files_are_not(gpt2):
    encode(SUMS[:1], gpt2)
    [used] = entries()
    encode(SUMS[:2], gpt2)
    [unused] = set(entries()) - {used}
    (other := used.with_name("notes.examples")).touch()
    for path in entries():
        os.utime(path, (0, 0))
    encode(SUMS[:1], gpt2)
    encode(SUMS[:3], gpt2)
    assert [path.exists() for path in (used, unused, other)] == [True, False, True]


def test_a_finite_stream_is_read_once_and_the_user_is_told(gpt2, caplog):
    dataset, read = stream(lambda: SUMS)
    assert content(encode(dataset, gpt2, num_proc=2)) == content(encode(SUMS, gpt2))
    assert read == SUMS
    assert "If it is endless, set max_steps" in caplog.text


@pytest.mark.parametrize("num_proc", [1, 2])
def test_an_endless_stream_is_read_until_enough_rows_are_kept(gpt2, num_proc):
    dataset, read = stream(lambda: itertools.cycle(SUMS))
    assert len(encode(dataset, gpt2, SupervisedFormat(), stream_rows=15, num_proc=num_proc)) == len(read) == 15
    dataset, read = stream(lambda: itertools.cycle(SUMS))
    examples = encode(dataset, gpt2, stream_rows=7, num_proc=num_proc)
    assert (examples.row_numbers.tolist(), len(read)) == ([0, 1, 2, 5, 6, 7, 10], 11)


def test_an_endless_stream_with_nothing_to_train_ends_in_an_error(gpt2, monkeypatch, caplog):
    monkeypatch.setattr(encoding, "_MOST_DROPPED_IN_A_ROW", 20)
    with pytest.raises(InputError, match=r"No row is left.*Kept 0 of 20 rows"):
        encode(stream(lambda: itertools.repeat(SUMS[4]))[0], gpt2, stream_rows=2)
    assert "read no further, since its last 20 rows" in caplog.text
