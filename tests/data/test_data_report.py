"""What the data report names and counts, besides the rows that are cut."""

import json
import logging

import pytest

from burnish.chat import unread
from burnish.data import EncodeSettings, PromptFormat, SupervisedFormat, as_rows, encode_rows
from burnish.data.encoding import encode as encoding
from burnish.data.encoding.encode import note_overlap
from burnish.data.formats.preferences import PreferenceFormat
from burnish.data.report import Report
from burnish.data.store.examples import Block, hash_rows, repeated
from burnish.runtime import logs
from burnish.sequence import Sequence


class LeavingOut(SupervisedFormat):
    """Leaves out the words of each text."""

    def encode(self, row, schema, chat):
        for name in row["text"].split():
            unread.leave_out(name)
        return super().encode(row, schema, chat)


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    monkeypatch.setattr(encoding, "_CHUNK_ROWS", 4)


def texts(*texts):
    return as_rows([{"text": text} for text in texts])


@pytest.mark.parametrize("num_proc", [1, 3])
def test_names_that_are_left_out_survive_workers_and_the_cache(gpt2, caplog, num_proc):
    rows = texts(*(f"id note{number // 10}" for number in range(30)))
    for _ in range(2):
        report = encode_rows(rows, gpt2, LeavingOut(), EncodeSettings(num_proc)).report
        assert report.left_out == ["id", "note0", "note1", "note2"]
    assert "prepared before" in caplog.text
    assert "note0" not in caplog.text
    assert "\n  Left out, since nothing reads them: 'id', 'note0', 'note1', 'note2'\n" in str(report)


@pytest.mark.parametrize(("text", "level"), [("id source", logging.INFO), ("id hint", logging.WARNING)])
def test_only_names_that_are_not_metadata_make_a_warning(gpt2, caplog, text, level):
    encode_rows(texts(text), gpt2, LeavingOut()).report.show()
    assert [record.levelno for record in caplog.records] == [level]


@pytest.mark.parametrize(
    ("row", "format", "ending"),
    [
        ({"text": "a", "id": 1}, SupervisedFormat(), "(text)."),
        ({"text": "a b", "question": "a", "answer": "b"}, SupervisedFormat(), "nothing reads 'question', 'answer'."),
        ({"text": "a b c", "hint": "a"}, SupervisedFormat(2), "but some are cut, and nothing reads 'hint'."),
        ({"prompt": "a", "chosen": " b", "rejected": " b"}, PreferenceFormat(), "but some have identical sides."),
    ],
)
def test_the_first_line_says_what_is_the_matter_and_nothing_repeats_it(gpt2, caplog, row, format, ending):
    encode_rows(as_rows([row]), gpt2, format).report.show()
    [message] = caplog.messages
    assert message.splitlines()[0].endswith(ending)


def test_much_metadata_does_not_hide_another_name(gpt2):
    report = encode_rows(texts(*(f"k{number}_id" for number in range(100)), "a hint"), gpt2, LeavingOut()).report
    assert report.left_out == [*(f"k{number}_id" for number in range(40)), "a", "hint"]
    assert "'hint', ..." in str(report)


def test_a_name_in_the_report_gets_no_warning_when_its_row_is_read_again(gpt2):
    encode_rows(texts("a hint"), gpt2, LeavingOut()).report.show()
    with_report = logs.take_warnings()
    unread.leave_out("hint")
    unread.leave_out("other")
    assert "'hint'" in with_report[-1]
    assert [warning.split()[0] for warning in logs.take_warnings()] == ["'other'"]


def test_a_report_without_the_later_fields_opens():
    report = Report(layout="text", max_length=1024, stop_tokens={}, num_rows=2, num_kept=2)
    assert str(report) == "Kept 2 of 2 rows (text)."


@pytest.mark.parametrize("num_proc", [1, 3])
def test_rows_with_the_same_tokens_are_counted_and_kept(gpt2, tmp_path, caplog, num_proc):
    lines = [json.dumps({"text": f"row {number % 7}", "id": number}) for number in range(11)]
    (file := tmp_path / "a.jsonl").write_text("\n\n".join(["", '{"text": ""}', *lines]))
    for _ in range(2):
        report = encode_rows(as_rows(str(file)), gpt2, SupervisedFormat(), EncodeSettings(num_proc)).report
        [tally] = report.notices
        assert (report.num_kept, tally.count) == (11, 4)
        assert tally.first_rows == [f"line {line} of a.jsonl" for line in (19, 21, 23)]
    assert "\n  4 with the same tokens as an earlier row: line 19 of a.jsonl, " in str(report)


def test_duplicates_make_no_warning(gpt2):
    report = encode_rows(texts("a b", "a b"), gpt2, SupervisedFormat()).report
    assert report.notices[0].first_rows == ["row 1"]
    assert not report.is_warning


def test_a_pair_is_a_duplicate_only_if_both_sides_are(gpt2):
    rows = [{"prompt": "Say", "chosen": " a", "rejected": rejected} for rejected in (" b", " c", " b")]
    assert encode_rows(as_rows(rows), gpt2, PreferenceFormat()).report.notices[0].first_rows == ["row 2"]


def test_rows_with_images_are_never_duplicates():
    block = Block.pack([0, 1, 2, 3], [Sequence.from_completion([5], [6])] * 4, ())
    assert repeated(hash_rows(block.values, block.table, with_media={0, 1})).tolist() == [3]


def test_evaluation_rows_that_are_trained_on_are_counted(gpt2):
    trained = encode_rows(texts(*(f"row {number}" for number in range(600))), gpt2, SupervisedFormat())
    held_out = encode_rows(rows := texts("row 599", "", "row 600", "row 256", "row"), gpt2, SupervisedFormat())
    note_overlap(held_out, rows, trained)
    assert "\n  2 with the same tokens as a row that is trained on: row 0, row 3\n" in str(held_out.report)


RENDERED = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.mark.parametrize(
    ("format", "row", "is_plain"),
    [
        (SupervisedFormat(), {"text": "Hi"}, True),
        (SupervisedFormat(), {"prompt": "Hi", "completion": " Hello"}, True),
        (SupervisedFormat(formatting_func=lambda row: row["q"]), {"q": "Hi"}, True),
        (PromptFormat(), {"prompt": "Hi"}, True),
        (PreferenceFormat(), {"prompt": "Hi", "chosen": " Hello", "rejected": " Go"}, True),
        (SupervisedFormat(), {"messages": TURNS}, False),
        (SupervisedFormat(), {"question": "Hi", "answer": "Hello"}, False),
        (SupervisedFormat(), {"input_ids": [5, 6]}, False),
        (SupervisedFormat(), {"text": RENDERED + "Hello<|im_end|>"}, False),
        (SupervisedFormat(formatting_func=lambda row: RENDERED + row["q"]), {"q": "Hello"}, False),
        (PromptFormat(), {"prompt": RENDERED}, False),
    ],
)
def test_plain_text_that_bypasses_the_template_is_noticed(inst, format, row, is_plain):
    report = encode_rows(as_rows([row]), inst, format).report
    assert ("Plain text bypasses the model's chat template, as in row 0." in str(report)) == is_plain


def test_plain_text_is_expected_by_a_model_without_a_template(gpt2):
    assert not encode_rows(texts("Hi"), gpt2, SupervisedFormat()).report.plain_rows
