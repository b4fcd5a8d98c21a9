import json
import time

import datasets
import pytest

from burnish.data import as_rows
from burnish.data.readers.rows import MAX_CHARACTERS, MAX_DEPTH
from burnish.data.schema.columns import from_json
from burnish.errors import InputError

PLACES = {
    "jsonl": "line 2 of a.jsonl",
    "json": r"(line 2 of a.json|row 1 of a.json \(line 2\))",
    "csv": "line 3 of a.csv",
    "parquet": "row 1 of a.parquet",
    "list": "row 1",
    "dataset": "row 1",
    "stream": "row 1",
}


def read(folder, form, value):
    """`value` as the second row's text, after a trip through a source of this form."""
    rows, source = [{"text": "a"}, {"text": value}], folder / f"a.{form}"
    match form:
        case "jsonl":
            source.write_text("\n".join(map(json.dumps, rows)))
        case "json":
            source.write_text("[" + ",\n".join(map(json.dumps, rows)) + "]")
        case "csv":
            source.write_text(f'text\na\n"{value}"\n')
        case "parquet":
            datasets.Dataset.from_list(rows).to_parquet(source)
        case "list":
            source = rows
        case _:
            source = datasets.Dataset.from_list(rows)
    return list(as_rows(source.to_iterable_dataset() if form == "stream" else source))[1]["text"]


def nested(depth):
    return json.loads("[" * depth + "1" + "]" * depth)


@pytest.mark.parametrize("form", PLACES)
def test_a_row_of_five_megabytes_loads(tmp_path, form):
    assert read(tmp_path, form, "word " * 1_000_000) == "word " * 1_000_000


@pytest.mark.parametrize(("form", "word"), [*((form, "word") for form in PLACES), ("csv", "x" * 99 + "\n")])
def test_a_row_past_the_size_limit_is_refused_quickly(tmp_path, form, word):
    start = time.process_time()
    with pytest.raises(InputError, match=f"{PLACES[form]}: .*longer than the limit of 16,000,000 characters"):
        read(tmp_path, form, word * (MAX_CHARACTERS // len(word) + 1))
    assert time.process_time() - start < 5


@pytest.mark.parametrize("form", ["jsonl", "json", "list"])
def test_nesting_is_kept_up_to_the_limit_and_refused_past_it(tmp_path, form):
    assert read(tmp_path, form, nested(MAX_DEPTH - 1)) == nested(MAX_DEPTH - 1)  # the row is a level too
    with pytest.raises(InputError, match=r"(row 1|line 2).*nested too deeply: the limit is 100 levels"):
        read(tmp_path, form, nested(MAX_DEPTH))


def test_nesting_in_a_json_string_or_a_cycle_is_refused():
    with pytest.raises(InputError, match="nested too deeply"):
        from_json("[" * 1_000_000, "tools")
    cycle = []
    cycle.append(cycle)
    with pytest.raises(InputError, match="row 0: the row is nested too deeply"):
        list(as_rows([{"text": cycle}]))
