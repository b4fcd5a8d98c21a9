import itertools
import json
import pickle
import tracemalloc

import datasets
import pytest

from burnish.data import as_rows, load_rows
from burnish.data.readers import json_files
from burnish.errors import InputError

ROWS = [{"text": "é\u2028a"}, {"text": "b 😀", "n": [1, {"x": None}]}]
ARGUMENTS = [{"a": 1}, {"b": "x"}, {"a": 2.5}, {"a": None}]


@pytest.fixture(autouse=True)
def _private_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path_factory.mktemp("cache"))


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def call(arguments):
    calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
    return [{"role": "user", "content": "go"}, {"role": "assistant", "content": None, "tool_calls": calls}]


@pytest.mark.parametrize("name", ["a.json", "a.JSONL"])
@pytest.mark.parametrize("content", [lines(ROWS), lines(ROWS).rstrip("\n"), json.dumps(ROWS, indent=1)])
@pytest.mark.parametrize(
    "respell", [str, lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n \r\n"), lambda text: text.replace("\n", "\r")]
)
def test_every_spelling_of_a_file_gives_the_same_rows(tmp_path, name, content, respell):
    rows = load_rows(write(tmp_path / name, respell(content)))
    assert list(rows) == [rows[0], rows[1]] == ROWS


def test_labels_name_the_line_in_the_file(tmp_path):
    assert load_rows(write(tmp_path / "a.jsonl", '\n{"a": 1}\n\n{"a": 2}\n')).label(1) == "line 4 of a.jsonl"
    assert load_rows(write(tmp_path / "a.json", json.dumps(ROWS))).label(1) == "row 1 of a.json"
    assert load_rows(write(tmp_path / "a.json", json.dumps(ROWS, indent=1))).label(1) == "row 1 of a.json (line 5)"
    assert as_rows(ROWS).label(1) == "row 1"


@pytest.mark.parametrize("block_size", range(1, 24))
def test_an_array_reads_the_same_wherever_its_blocks_end(tmp_path, monkeypatch, block_size):
    monkeypatch.setattr(json_files, "_BLOCK_SIZE", block_size)
    rows = [*ROWS, {"a": [-1.5e-30, True, None, float("-inf")], "b": '"]}, \\'}, {}] * 2
    loaded = load_rows(write(tmp_path / "a.json", "\n[" + " ,\n".join(map(json.dumps, rows)) + "]\n"))
    assert list(loaded) == rows
    assert loaded.label(7) == "row 7 of a.json (line 9)"


def every_source(folder, rows):
    dataset = datasets.Dataset.from_list(rows)
    dataset.to_parquet(folder / "a.parquet")
    (folder / "a.parquet").rename(folder / "a [1].PARQUET")
    for number, part in enumerate([rows[:3], rows[3:]]):
        write(folder / "parts [1]" / f"{number}.jsonl", lines(part))
    return {
        "row 4": rows,
        "row 4 ": dataset,
        "row 4  ": dataset.to_iterable_dataset(),
        "row 4 of a [1].PARQUET": folder / "a [1].PARQUET",
        "line 5 of a.jsonl": write(folder / "a.jsonl", lines(rows)),
        "row 4 of a.json": write(folder / "a.json", json.dumps(rows)),
        "line 6 of a.csv": write(folder / "a.csv", "text\n" + "".join(row["text"] + "\n" for row in rows)),
        "line 2 of 1.jsonl": folder / "parts [1]",
    }


def test_chunks_carry_rows_numbers_and_labels_to_another_process(tmp_path):
    rows = [{"text": text} for text in "abcde"]
    for label, source in every_source(tmp_path, rows).items():
        chunks = pickle.loads(pickle.dumps(list(as_rows(source).chunks(2))))
        assert max(map(len, chunks)) == 2
        assert [pair for chunk in chunks for pair in enumerate(chunk, chunk.start)] == list(enumerate(rows))
        assert chunks[-1].label(4) == as_rows(source).label(4) == label.strip()


def test_a_fingerprint_follows_the_content(tmp_path):
    def fingerprints(name, texts):
        (tmp_path / name).mkdir()
        sources = every_source(tmp_path / name, [{"text": text} for text in texts]).values()
        return [rows.fingerprint() for rows in map(as_rows, sources) if not rows.is_stream]

    first, again, other = fingerprints("1", "abcde"), fingerprints("2", "abcde"), fingerprints("3", "abcdf")
    assert first == again
    assert len({*first, *other} - {None}) == 14


def test_a_dataset_s_fingerprint_sees_its_order_and_a_map_that_gives_other_results(tmp_path):
    dataset, path = datasets.Dataset.from_list([{"text": text} for text in "abc"]), tmp_path / "suffix"
    views = [dataset.select(indices) for indices in ([0, 1], [1, 2], [2, 0], [2, 1])]
    for suffix in "xy":
        path.write_text(suffix)
        views.append(dataset.map(lambda row: {"text": row["text"] + path.read_text()}))
    assert len({as_rows(view).fingerprint() for view in views}) == 6
    assert as_rows(dataset.with_transform(dict)).fingerprint() is None
    assert as_rows([{"text": object()}]).fingerprint() is None


def test_an_endless_stream_is_read_only_as_far_as_asked():
    def endless():
        for number in itertools.count():
            assert number < 6
            yield {"n": number}

    rows = as_rows(datasets.IterableDataset.from_generator(endless))
    assert (rows.is_stream, rows.length, rows.fingerprint(), rows.first()) == (True, None, None, {"n": 0})
    assert [[row["n"] for row in chunk] for chunk in itertools.islice(rows.chunks(3), 2)] == [[0, 1, 2], [3, 4, 5]]


def test_a_look_at_a_stream_s_first_row_loses_nothing():
    queue = [{"n": 0}, {"n": 1}]
    rows = as_rows(datasets.IterableDataset.from_generator(lambda: (queue.pop(0) for _ in range(len(queue)))))
    assert rows.first() == {"n": 0}
    assert list(rows) == [{"n": 0}, {"n": 1}]


def test_nested_json_survives_however_late_it_starts(tmp_path):
    rows = [{"messages": [{"role": "user", "content": "hi"}]}] * 3000 + [{"messages": call(a)} for a in ARGUMENTS]
    write(tmp_path / "train.jsonl", lines(rows))
    for loaded in (load_rows(str(tmp_path / "train.jsonl")), load_rows(str(tmp_path)), as_rows(rows)):
        assert lines(loaded) == lines(rows)


@pytest.mark.parametrize("form", ["dataset", "stream", "parquet"])
def test_what_arrow_filled_in_is_undone_with_a_warning(caplog, tmp_path, form):
    def tools(name, kind):
        parameters = {"type": "object", "properties": {name: {"type": kind}}, "required": [name]}
        return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]

    schemas = [tools("a", "integer"), tools("b", "string"), tools("a", "number"), tools("a", "null")]
    rows = [{"messages": call(a), "tools": schema} for a, schema in zip(ARGUMENTS, schemas, strict=True)]
    dataset = datasets.Dataset.from_list(rows)
    assert repr(dataset[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]) == "{'a': 1.0, 'b': None}"
    dataset.to_parquet(tmp_path / "a.parquet")
    source = {"dataset": dataset, "stream": dataset.to_iterable_dataset(), "parquet": tmp_path / "a.parquet"}[form]
    assert json.dumps(list(as_rows(source)), sort_keys=True) == json.dumps(rows, sort_keys=True)
    assert caplog.text.count("restored from the tools' schemas") == 1


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_file_is_not_held_in_memory(tmp_path, name):
    rows = [{"text": "x" * 5_000}] * 6_000
    if name == "a.parquet":
        datasets.Dataset.from_list(rows).to_parquet(tmp_path / name)
    else:
        spell = {"a.jsonl": lines, "a.json": json.dumps, "a.csv": lambda _: "text\n" + ("x" * 5_000 + "\n") * 6_000}
        write(tmp_path / name, spell[name](rows))
    tracemalloc.start()
    size = sum(len(row["text"]) for row in load_rows(tmp_path / name))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert size == 30_000_000
    assert peak < size / 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n' * 56 + '{"a": \n' + '{"a": 1}\n' * 43, r"line 57 of a.jsonl: broken JSON"),
        ('[\n{"a": 1},\n{"a" 2}\n]', r"line 3 of a.jsonl: broken JSON"),
        ('{"a": 1}\n"text"\n', r"line 2 of a.jsonl: a row must be an object"),
        ('[{"a": 1}, 2]', r"row 1 of a.jsonl: a row must be an object"),
        (b'{"a": 1}\n{"a": "\xe9"}\n', r"line 2 of a.jsonl: the text is not UTF-8"),
        (
            '[{"a": "\\ud83d\\ude00"},\n{"a": "\\ud83d"}]',
            r"row 1 of a.jsonl \(line 2\): \\ud83d is half of a character",
        ),
        ('{"a": ' + "[" * 100_000, r"line 1 of a.jsonl: the row is nested too deeply"),
        ('{"a": 1' + "0" * 5000 + "}", r"line 1 of a.jsonl: a number has too many digits"),
        ('[\n{"a": 1}\n{"a": 2}\n]', r"line 3 of a.jsonl: broken JSON: a comma is missing"),
        ('[\n{"a": 1},\n{"a": 2}', r"line 3 of a.jsonl: broken JSON: the file ends before"),
        ('[{"a": 1}]\n[{"a": 2}]', r"line 2 of a.jsonl: there is more after the array's end"),
        ('{"a": 1} {"a": 2}', r"line 1 of a.jsonl: broken JSON at column 9"),
        (b'[{"a": 1},\n{"a":\n"\xe9"}]', r"row 1 of a.jsonl \(line 3\): the text is not UTF-8"),
        ('[{"a": 1}]'.encode("utf-16"), r"line 1 of a.jsonl: the text is not UTF-8"),
        ("", r"a.jsonl is empty"),
        ("\ufeff\n \n", r"a.jsonl is empty"),
        ("[]", r"a.jsonl is empty"),
    ],
    ids=range(17),
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        list(load_rows(write(tmp_path / "a.jsonl", content)))


def test_a_file_that_changes_in_use_is_an_error(tmp_path):
    rows = load_rows(write(tmp_path / "a.jsonl", lines(ROWS)))
    write(tmp_path / "a.jsonl", lines(ROWS[1:]))
    with pytest.raises(InputError, match="changed while it was in use"):
        rows[0]


@pytest.mark.parametrize("source", ["gone.jsonl", "data/gone.JSON", "gone.csv", "./gone", "/gone", "a/b/gone"])
def test_a_missing_file_is_never_looked_up_on_the_hub(monkeypatch, source):
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: pytest.fail("asked the hub"))
    with pytest.raises(InputError, match="There is no file or folder"):
        load_rows(source)


def test_a_hub_name_goes_to_datasets(monkeypatch):
    def load_dataset(name, config, split, streaming):
        if name != "org/known":
            raise datasets.exceptions.DatasetNotFoundError("No such dataset.")
        return datasets.Dataset.from_list([{"config": config, "split": split}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert list(load_rows("org/known", config="main", split="test")) == [{"config": "main", "split": "test"}]
    with pytest.raises(InputError, match=r"org/other, which is no local file or folder.*No such dataset"):
        load_rows("org/other")


def test_a_folder_of_files_has_splits(tmp_path):
    for name in ("train_0.jsonl", "train_1.JSON", "test.jsonl"):
        write(tmp_path / name, lines([{"text": name}]))
    write(tmp_path / "README.md", "Notes.")
    train = load_rows(str(tmp_path))
    assert list(train) == [train[0], train[1]] == [{"text": "train_0.jsonl"}, {"text": "train_1.JSON"}]
    assert train.label(1) == "line 1 of train_1.JSON"
    assert list(load_rows(str(tmp_path), split="test")) == [{"text": "test.jsonl"}]
    with pytest.raises(InputError, match=r"no split 'dev'\. It has: train, test"):
        load_rows(str(tmp_path), split="dev")


def test_a_folder_s_readme_declares_its_configurations(tmp_path):
    write(tmp_path / "one.jsonl", lines(ROWS[:1]))
    write(tmp_path / "two.jsonl", lines(ROWS[1:]))
    configs = "- config_name: a\n  data_files: one.jsonl\n  default: true\n- config_name: b\n  data_files: two.jsonl\n"
    write(tmp_path / "README.md", f"---\nconfigs:\n{configs}---\n")
    assert list(load_rows(str(tmp_path))) == ROWS[:1]
    assert list(load_rows(str(tmp_path), config="b")) == ROWS[1:]


def test_folders_that_datasets_wrote(tmp_path):
    train, test = (datasets.Dataset.from_list([{"text": text}]) for text in "ab")
    train.save_to_disk(tmp_path / "one")
    datasets.DatasetDict(train=train, test=test).save_to_disk(tmp_path / "both")
    test.to_parquet(tmp_path / "parquet" / "test.parquet")
    assert list(load_rows(str(tmp_path / "one"))) == [{"text": "a"}]
    assert list(load_rows(str(tmp_path / "both"), split="test")) == [{"text": "b"}]
    assert list(load_rows(str(tmp_path / "parquet"), split="test")) == [{"text": "b"}]


def test_what_a_source_lacks_is_refused(tmp_path):
    with pytest.raises(InputError, match="Cannot load the dataset"):
        load_rows(str(tmp_path))
    path = write(tmp_path / "a.jsonl", lines(ROWS))
    with pytest.raises(InputError, match="no split 'test'"):
        load_rows(path, split="test")
    with pytest.raises(InputError, match="dataset_config='main' cannot apply"):
        load_rows(path, config="main")
    with pytest.raises(InputError, match=r"must end in \.json, .*\.parquet"):
        load_rows(write(tmp_path / "a.xlsx", "text\na\n"))
    with pytest.raises(InputError, match=r"Cannot read a\.parquet as Parquet"):
        load_rows(write(tmp_path / "a.parquet", "text\na\n"))
    with pytest.raises(InputError, match=r"both a\.jsonl and a\.parquet, which may be the same rows"):
        load_rows(tmp_path)


def test_objects_that_are_not_one_dataset_are_refused():
    dataset = datasets.Dataset.from_list([{"text": "a"}])
    for given, message in [
        (datasets.DatasetDict(train=dataset), r"splits \(train\)"),
        (None, "not NoneType"),
        ([], "empty"),
    ]:
        with pytest.raises(InputError, match=message):
            as_rows(given)


def test_a_dataset_s_transform_is_kept_and_its_tensor_format_is_not():
    dataset = datasets.Dataset.from_list([{"n": [1]}])
    assert repr(as_rows(dataset.with_format("torch"))[0]) == "{'n': [1]}"
    transformed = as_rows(dataset.with_transform(lambda batch: {"text": [str(n) for n in batch["n"]]}))
    assert list(transformed) == [transformed[0]] == [{"text": "[1]"}]
