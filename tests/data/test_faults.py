"""One pass finds all of a file's faults, and `drop_bad_rows` leaves those rows out."""

import itertools
import json
from pathlib import Path

import datasets
import pytest

from burnish.data import EncodeSettings, SupervisedFormat, as_rows, encode_prompts, encode_rows
from burnish.data.encoding import encode
from burnish.errors import InputError

DROP = EncodeSettings(drop_bad_rows=True)


@pytest.fixture(autouse=True)
def _small_chunks_in_a_folder(monkeypatch, tmp_path):
    monkeypatch.setattr(encode, "_CHUNK_ROWS", 4)
    monkeypatch.chdir(tmp_path)


def good(number):
    return {"prompt": f"{number} is", "completion": f" {number}"}


def write(rows, name="a.jsonl"):
    Path(name).write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))
    return as_rows(name)


def mixed():
    faulty = {n: {"prompt": "a"} for n in (2, 7, 8, 15)} | {5: '{"prompt": ', 11: {"completion": "b"}}
    return write(faulty.get(number, good(number)) for number in range(20))


def refusal(rows, chat, format=None, settings=None):
    with pytest.raises(InputError) as raised:
        encode_rows(rows, chat, format or SupervisedFormat(), settings)
    return str(raised.value)


@pytest.mark.parametrize("num_proc", [1, 3])
def test_all_faults_are_reported_by_kind(gpt2, num_proc):
    missing, broken, other, total = refusal(mixed(), gpt2, settings=EncodeSettings(num_proc)).split("\n")
    assert missing.startswith("In line 3 of a.jsonl: 'completion' is missing")
    assert missing.endswith("(4 rows are like this: line 3 of a.jsonl, line 8 of a.jsonl, line 9 of a.jsonl, ...)")
    assert broken.startswith("In line 6 of a.jsonl: broken JSON")
    assert other.startswith("In line 12 of a.jsonl: 'prompt' is missing")
    assert total == "In all, 6 of the 20 rows have faults. Mend them, or set drop_bad_rows to leave them out."


def test_a_single_fault_is_told_alone(gpt2):
    message = refusal(as_rows([good(0), 7, good(2)]), gpt2)
    assert message == 'In row 1: a row must be an object such as {"text": "..."}, not int.'


def test_a_fault_that_quotes_each_rows_value_stays_short_and_hides_no_other(gpt2):
    rows = [
        {"input_ids": [1, 2]},
        *(f'{{"input_ids": {"x" * length}}}' for length in range(1, 30)),
        {"input_ids": [-1]},
    ]
    lines = refusal(write(rows), gpt2).split("\n")
    assert len(lines) == 6
    assert "(26 rows are like this" in lines[3]
    assert "outside the vocabulary" in lines[4]


def test_a_file_in_which_every_row_fails_is_not_read_to_its_end(gpt2):
    message = refusal(as_rows([good(0)] * 5000), gpt2, SupervisedFormat(assistant_only_loss=True))
    assert message.startswith("In row 0: assistant_only_loss=True needs messages")
    assert message.endswith("row 2, ...) None of the first 1,000 rows can be read.")


def test_an_endless_stream_with_a_fault_is_refused(gpt2):
    def endless():
        return (good(n) if n % 500 != 1 else {"prompt": "a"} for n in itertools.count())

    message = refusal(as_rows(datasets.IterableDataset.from_generator(endless)), gpt2)
    assert "In all, 2 of the first 1,000 rows have faults." in message


def test_a_fault_of_the_whole_file_comes_after_those_of_its_rows(gpt2):
    Path("a.json").write_text(json.dumps([good(0), {"prompt": "a"}, *map(good, range(6))])[:-1])
    first, last = refusal(as_rows("a.json"), gpt2).split("\n")
    assert "'completion' is missing" in first
    assert "the file ends before" in last


@pytest.mark.parametrize("num_proc", [1, 3])
def test_bad_rows_are_dropped_and_counted_on_request(gpt2, num_proc):
    rows = mixed()
    for _ in range(2):
        examples = encode_rows(rows, gpt2, SupervisedFormat(), EncodeSettings(num_proc, drop_bad_rows=True))
        assert sorted({*range(20)} - {*examples.row_numbers.tolist()}) == [2, 5, 7, 8, 11, 15]
        assert examples.report.counts == {"faulty": 6}
        assert [kind.count for kind in examples.report.faults] == [4, 1, 1]
    assert "\n    1 (line 12 of a.jsonl): 'prompt' is missing" in str(examples.report)
    assert "In all, 6 of" in refusal(rows, gpt2)  # the cache does not hide them


@pytest.mark.parametrize("first", ["{", "7", {"note": "a"}, {"prompt": "a", "completion": None}])
def test_a_first_row_with_a_fault_is_one_like_any_other(gpt2, first):
    rows = write([first, good(1), good(2), {"prompt": "a"}])
    assert refusal(rows, gpt2).startswith("In line 1 of a.jsonl: ")
    assert "In all, 2 of the 4 rows" in refusal(rows, gpt2)
    assert encode_rows(rows, gpt2, SupervisedFormat(), DROP).row_numbers.tolist() == [1, 2]


def test_data_of_which_nothing_can_be_read_is_refused_even_so(gpt2):
    message = refusal(as_rows([good(0)] * 3), gpt2, SupervisedFormat(assistant_only_loss=True), DROP)
    assert message.endswith("None of the 3 rows can be read.")


def test_an_exception_in_the_users_function_is_never_dropped(gpt2):
    with pytest.raises(InputError, match=r"^In row 1: formatting_func raised KeyError: 'q'$"):
        encode_rows(as_rows([{"q": "a b"}, {}, {}]), gpt2, SupervisedFormat(formatting_func=lambda row: row["q"]), DROP)


def test_a_prompt_keeps_its_own_columns_after_dropped_rows(gpt2):
    rows = [{"prompt": "one", "n": 1}, "{", {"prompt": "", "n": 3}, {"prompt": "four", "n": 4}]
    prompts = encode_prompts(write(rows), gpt2, DROP)
    assert [(row.label, row.prompt, gpt2.decode(row.tokens), row.columns["n"]) for row in prompts] == [
        ("line 1 of a.jsonl", "one", "one", 1),
        ("line 4 of a.jsonl", "four", "four", 4),
    ]


def test_each_file_of_a_folder_has_its_own_schema(inst):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    Path("data").mkdir()
    write([{"instruction": "Name a river.", "input": "", "output": "Nile."}], "data/alpaca.jsonl")
    write([{"messages": turns}], "data/chats.jsonl")
    write([{"question": "2+2?", "answer": "4"}], "data/gsm.jsonl")
    examples = encode_rows(as_rows("data"), inst, SupervisedFormat(assistant_only_loss=True))
    assert [inst.decode(sequence.targets) for (sequence,) in examples] == ["Nile.", "Hello", "4"]
    assert examples.report.layout == "Alpaca: instruction + output; messages; question + answer"


def test_each_file_of_prompts_is_read_again_in_its_own_schema(inst):
    Path("data").mkdir()
    write([{"prompt": "Say"}], "data/a.jsonl")
    write([{"question": "2+2?", "answer": "4"}], "data/b.jsonl")
    assert [row.prompt for row in encode_prompts(as_rows("data"), inst)] == [
        "Say",
        [{"role": "user", "content": "2+2?"}],
    ]
