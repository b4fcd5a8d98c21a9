"""Every route to a file gives its rows as they were written, and options mean what was typed."""

import gzip
import json
import os
import shlex
from pathlib import Path

import datasets
import pytest

from burnish import DatasetMixtureConfig, InputError, get_dataset
from burnish.cli import evaluate
from burnish.cli.arguments import CommandArguments
from burnish.cli.mixture import command_rows
from burnish.cli.parser import fill, read_command_line, read_settings
from burnish.cli.values import convert
from burnish.data import as_rows, load_rows

CSV = "question,answer\nAgent?,007\nPrice?,1.50\n"
ROWS = [{"question": "Agent?", "answer": "007"}, {"question": "Price?", "answer": "1.50"}]


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("burnish.runtime.logs._said", set())
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")


def write(name, content):
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def configured(line, config=""):
    words = [*shlex.split(line), "--config", write("run.yaml", config)]
    return fill([CommandArguments, DatasetMixtureConfig], read_command_line(words)[0])


def read(line, config="", evaluates=False):
    return command_rows(*configured(line, config), evaluates=evaluates, needs_rows=True)


@pytest.mark.parametrize(
    "entry", ["path: d/a.csv", "path: d", "path: d/*.csv", "path: a.csv.gz", "{path: csv, data_files: d/a.csv}"]
)
def test_a_table_in_a_mixture_keeps_its_text(entry):
    write("d/a.csv", CSV)
    write("a.csv.gz", gzip.compress(CSV.encode()))
    write("b.jsonl", [{"question": "Sum?", "answer": 4}])
    config = f"datasets:\n- {entry}\n- path: b.jsonl"
    rows, _ = read("", config)
    assert list(rows) == [*ROWS, {"question": "Sum?", "answer": 4}]
    assert [chunk.part for chunk in rows.chunks(1)] == list(map(rows.part_of, range(3))) == [0, 0, 1]
    for more in ("", "--streaming"):
        assert [row["answer"] for row in get_dataset(configured(more, config)[1])["train"]] == ["007", "1.50", "4"]


def test_get_dataset_keeps_nested_values_and_dates():
    rows = [{"day": "2024-01-01", "tools": [value]} for value in ({"a": 1}, {"b": "x"}, {"a": 2.5})]
    assert json.dumps(
        list(get_dataset(DatasetMixtureConfig([{"path": write("a.jsonl", rows)}]))["train"])
    ) == json.dumps(rows)


@pytest.mark.parametrize(
    ("names", "trained", "named"),
    [
        ("gsm_train.jsonl alpaca.jsonl chats.jsonl", "alpaca.jsonl chats.jsonl gsm_train.jsonl", "Reading 3 files"),
        ("train.jsonl raw.jsonl", "train.jsonl", "raw.jsonl"),
        ("Train.jsonl Test.jsonl", "Train.jsonl", "Test.jsonl"),
        ("a.jsonl unit_test.jsonl", "a.jsonl", "unit_test.jsonl"),
        ("a.jsonl notes.txt a.jsonl.gz b.xlsx", "a.jsonl", "a.jsonl.gz, b.xlsx, notes.txt"),
    ],
)
def test_every_data_file_of_a_folder_is_read_or_named(caplog, names, trained, named):
    for name in names.split():
        write(f"d/{name}", [{"text": name}])
    assert [row["text"] for row in load_rows("d")] == trained.split()
    assert named in caplog.text


def test_options_that_take_text_keep_it(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    read_settings(["--config", write("run.yaml", "env:\n  A: off\n  B: 0012\n  C: 12e4567\n  NO: 1.50")])
    assert [os.environ[name] for name in ("A", "B", "C", "NO")] == ["off", "0012", "12e4567", "1.50"]
    config = "column: {answer: 1.50}\ndatasets:\n- {path: 007, name: no, split: 2020, columns: [on], fraction: 1e-1}"
    script, mixture = configured("", config)
    [part] = mixture.datasets
    assert (part.path, part.name, part.split, part.columns, part.fraction) == ("007", "no", "2020", ["on"], 0.1)
    assert script.column == {"answer": "1.50"}
    [setting] = read_settings(["--config", write("run.yaml", "a: {revision: 1234e5, b: 0012, c: 2024-01-01, d: off}")])
    assert convert(setting.value, dict, where="a") == {"revision": "1234e5", "b": "0012", "c": "2024-01-01", "d": False}


def test_a_key_given_twice_is_refused_or_named(caplog):
    with pytest.raises(InputError, match=r"sets path on both line 2 and line 3.*dash"):
        configured("", "datasets:\n- path: a\n  path: b")
    with pytest.raises(InputError, match="--column gives a twice"):
        configured("--column a=b a=c")
    with pytest.raises(InputError, match=r"line 1 of a.jsonl: .*'content' twice"):
        load_rows(write("a.jsonl", '{"messages": [{"content": "a", "content": "b"}]}'))
    assert list(load_rows(write("a.csv", "id,text,id\n1,a,2\n"))) == [{"id": "2", "text": "a"}]
    assert configured("--dataset_name a --dataset_name b")[0].dataset_name == "b"
    assert "gives 'id' twice" in caplog.text and "--dataset_name is given twice" in caplog.text


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_columns_are_renamed_and_dropped_in_training_and_evaluation_rows(caplog, name):
    stored = [{"Customer Message": row["question"], "Reply": row["answer"], "answer": "x", "Mood": "y"} for row in ROWS]
    write("a.csv", "Tickets\n\nCustomer Message,Reply,answer,Mood\nAgent?,007,x,y\nPrice?,1.50,x,y\n")
    write("a.jsonl", stored)
    datasets.Dataset.from_list(stored).to_parquet("a.parquet")
    flags = f'--dataset_name {name} --eval_dataset_name {name} --column question="customer message"'
    rows, held_out = read(f"{flags} --column answer=Reply --ignore_columns Mood", evaluates=True)
    assert list(rows) == list(held_out) == [rows[0], rows[1]] == ROWS
    assert rows.fingerprint() != read(flags, evaluates=True)[0].fingerprint()
    assert "ignore_columns drops Mood" in caplog.text
    entry = (
        f"datasets:\n- path: {name}\n  column: {{question: Customer Message, answer: Reply}}\n  ignore_columns: Mood"
    )
    assert list(read("", entry)[0]) == list(get_dataset(configured("", entry)[1])["train"]) == ROWS
    with pytest.raises(InputError, match=r"'Repyl'.*Its columns are \[Customer Message, Reply"):
        read(f"{flags} --column answer=Repyl", evaluates=True)


def test_a_column_that_is_replaced_is_named(caplog):
    write("a.csv", "Text,Body\na,b")
    assert read("--dataset_name a.csv --column text=Body")[0][0] == {"text": "b"}
    assert "own column 'Text' is left out" in caplog.text


@pytest.mark.parametrize("size", [0.25, 3])
def test_every_source_holds_out_the_rows_that_datasets_would(size):
    rows = [{"text": f"{number:02}"} for number in range(21)]
    write("d/a.json", json.dumps(rows[:9]))
    write("d/b.jsonl", rows[9:])
    expected = datasets.Dataset.from_list(rows).train_test_split(size, seed=0)
    expected = [sorted(expected[split]["text"]) for split in ("train", "test")]
    mixture = "datasets:\n- path: d/a.json\n- path: d/b.jsonl"
    for line, config in [("--dataset_name d", ""), ("--dataset_name 'd/*'", ""), ("", mixture)]:
        train, test = read(f"{line} --test_split_size {size}", config, evaluates=True)
        assert [[row["text"] for row in split] for split in (train, test)] == expected
        labels = [chunk.label(chunk.start + place) for chunk in train.chunks(4) for place in range(len(chunk))]
        assert labels == list(map(train.label, range(len(train))))
    scored = evaluate._rows(evaluate.EvalData(dataset_name="d"), DatasetMixtureConfig(test_split_size=size), [], None)
    assert [row["text"] for row in scored] == expected[1]
    assert list(load_rows("d", split="train[8:10]+train[-5%:]")) == [*rows[8:10], rows[20]]


def test_text_and_indented_objects_are_read():
    assert list(load_rows(write("a.txt", "\ufeff one \r\n\r\n \ntwo"))) == [{"text": " one "}, {"text": "two"}]
    assert list(load_rows(write("a.jsonl", "\n".join(json.dumps(row, indent=2) for row in ROWS)))) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.txt", "one\ntwo".encode("utf-16-le"), "not UTF-8.*UTF-16"),
        ("a.txt", CSV.replace(",", "\t"), "holds a table"),
        ("a.txt", ROWS, "holds JSON"),
        ("a.csv", "```csv\ntext\na\n```", "code fence"),
        ("a.csv", "|question|answer|\n|---|---|\n|a|b|", "drawn with dashes"),
        ("a.csv.gz", CSV, "not gzip"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-9], "damaged"),
    ],
    ids=range(7),
)
def test_a_file_that_would_be_misread_names_the_cause(name, content, said):
    with pytest.raises(InputError, match=said):
        list(load_rows(write(name, content)))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", b'{"text": \n{"text": "\xe9"}\n{"text": "a", "text": "b"}\n{"text": "ok", "id": "1"}\n'),
        ("a.csv", b'text,id\n"Hi" he said,1\n\xe9,1\na,b,c\nok,1\n'),
    ],
)
def test_a_bad_row_spoils_no_other(name, content):
    rows = load_rows(write(name, content))
    [chunk] = rows.chunks(9)
    for record in chunk.records[:3]:
        with pytest.raises(InputError):
            chunk.parse(record)
    assert rows.first() == rows[3] == {"text": "ok", "id": "1"}
    assert rows.first_chunk.label(0) == rows.label(3)


def test_sound_is_left_undecoded():
    sound = {"bytes": b"not a sound", "path": None}
    dataset = datasets.Dataset.from_list([{"text": "a", "clip": sound}])
    dataset.info.features["clip"] = datasets.Audio()
    assert as_rows(dataset)[0] == {"text": "a", "clip": sound}
