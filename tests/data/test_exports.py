"""Files as pandas writes them, and as `cat` joins them."""

import json

import pytest

from burnish.data.schema.recognition import recognise
from burnish.data.schema.row_schemas import Use
from burnish.data.sources import as_rows
from burnish.errors import InputError

NAN = float("nan")


def read(source):
    rows = as_rows(source)
    schema = recognise(rows, Use.SUPERVISED)
    return [schema.read(row) for row in rows]


def test_nan_is_an_empty_cell_and_never_the_text_nan():
    row = {"instruction": "Add.", "output": "4"}
    assert read([row | {"input": NAN, "system": NAN, "tools": NAN}]) == read([row])
    with pytest.raises(InputError, match="'output' is missing or null"):
        read([row, row | {"output": NAN}])


def test_joined_json_lines_may_each_have_a_byte_order_mark(tmp_path):
    (path := tmp_path / "joined.jsonl").write_bytes('{"text": "a"}\n'.encode("utf-8-sig") * 2)
    assert [row["text"] for row in read(path)] == ["a", "a"]


def test_the_second_header_of_joined_tables_is_not_trained_on(tmp_path):
    (path := tmp_path / "joined.csv").write_bytes("prompt,completion\na,b\n".encode("utf-8-sig") * 2)
    with pytest.raises(InputError, match=r"line 3 of joined\.csv: the row repeats the header"):
        read(path)


def test_calls_in_a_json_string_may_have_keys_in_any_case():
    calls = json.dumps([{"Function": {"Name": "f", "Arguments": {"A": 1}}}])
    [row] = read([{"messages": [{"role": "assistant", "Tool_Calls": calls}]}])
    assert row["messages"][0]["tool_calls"] == [{"type": "function", "function": {"name": "f", "arguments": {"A": 1}}}]
