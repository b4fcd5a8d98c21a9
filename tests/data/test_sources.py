import json
import tracemalloc

import datasets
import pytest

from burnish.data import as_rows, load_rows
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
@pytest.mark.parametrize("respell", [str, lambda text: "\ufeff\r\n" + text.replace("\n", "\r\n \r\n")])
def test_every_spelling_of_a_file_gives_the_same_rows(tmp_path, name, content, respell):
    rows = load_rows(write(tmp_path / name, respell(content)))
    assert list(rows) == [rows[0], rows[1]] == ROWS


def test_labels_name_the_line_in_the_file(tmp_path):
    assert load_rows(write(tmp_path / "a.jsonl", '\n{"a": 1}\n\n{"a": 2}\n')).label(1) == "line 4 of a.jsonl"
    assert load_rows(write(tmp_path / "a.json", json.dumps(ROWS))).label(1) == "row 1 of a.json"
    assert as_rows(ROWS).label(1) == "row 1"


def test_nested_json_survives_however_late_it_starts(tmp_path):
    rows = [{"messages": [{"role": "user", "content": "hi"}]}] * 3000 + [{"messages": call(a)} for a in ARGUMENTS]
    write(tmp_path / "train.jsonl", lines(rows))
    for loaded in (load_rows(str(tmp_path / "train.jsonl")), load_rows(str(tmp_path)), as_rows(rows)):
        assert lines(loaded) == lines(rows)


def test_what_arrow_filled_in_is_undone_with_a_warning(caplog):
    def tools(name, kind):
        parameters = {"type": "object", "properties": {name: {"type": kind}}, "required": [name]}
        return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]

    schemas = [tools("a", "integer"), tools("b", "string"), tools("a", "number"), tools("a", "null")]
    rows = [{"messages": call(a), "tools": schema} for a, schema in zip(ARGUMENTS, schemas, strict=True)]
    dataset = datasets.Dataset.from_list(rows)
    assert repr(dataset[0]["messages"][1]["tool_calls"][0]["function"]["arguments"]) == "{'a': 1.0, 'b': None}"
    assert json.dumps(list(as_rows(dataset)), sort_keys=True) == json.dumps(rows, sort_keys=True)
    assert caplog.text.count("restored from the tools' schemas") == 1


def test_big_rows_load_and_are_not_held_in_memory(tmp_path):
    path = write(tmp_path / "a.jsonl", lines([{"text": "x" * 5_000_000}] * 2))
    tracemalloc.start()
    rows = load_rows(path)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 100_000
    assert len(rows[1]["text"]) == 5_000_000


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"a": 1}\n' * 56 + '{"a": \n' + '{"a": 1}\n' * 43, r"line 57 of a.jsonl: broken JSON"),
        ('[\n{"a": 1},\n{"a" 2}\n]', r"line 3 of a.jsonl: broken JSON"),
        ('{"a": 1}\n"text"\n', r"line 2 of a.jsonl: a row must be an object"),
        ('[{"a": 1}, 2]', r"row 1 of a.jsonl: a row must be an object"),
        (b'{"a": 1}\n{"a": "\xe9"}\n', r"line 2 of a.jsonl: the text is not UTF-8"),
        ('[{"a": "\\ud83d\\ude00"},\n{"a": "\\ud83d"}]', r"line 2 of a.jsonl: \\ud83d is half of a character"),
        ('{"a": ' + "[" * 100_000, r"line 1 of a.jsonl: the JSON is nested too deeply"),
        ("", r"a.jsonl is empty"),
        ("\ufeff\n \n", r"a.jsonl is empty"),
        ("[]", r"a.jsonl is empty"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_refused_with_the_place(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_rows(write(tmp_path / "a.jsonl", content))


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
    def load_dataset(name, config, split):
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
    with pytest.raises(InputError, match=r"must end in \.json or \.jsonl"):
        load_rows(write(tmp_path / "a.csv", "text\na\n"))


def test_objects_that_are_not_one_sized_dataset_are_refused():
    dataset = datasets.Dataset.from_list([{"text": "a"}])
    for given, message in [
        (datasets.DatasetDict(train=dataset), r"splits \(train\)"),
        (dataset.to_iterable_dataset(), "IterableDataset is not supported"),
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
