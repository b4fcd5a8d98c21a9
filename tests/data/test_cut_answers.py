"""A row that is cut never trains as a prompt alone."""

import pytest

from burnish.data import SupervisedFormat, as_rows, encode_rows
from burnish.data.formats.packing import PackedFormat


def turn(role, num_words):
    return {"role": role, "content": " ".join(["word"] * num_words)}


SHORT, LONG, ANSWER = turn("user", 1), turn("user", 80), turn("assistant", 5)


@pytest.mark.parametrize("make", [SupervisedFormat, PackedFormat])
@pytest.mark.parametrize(
    "rows",
    [
        [{"messages": [LONG, ANSWER]}, {"messages": [SHORT, ANSWER, LONG, ANSWER]}],
        [{"messages": [SHORT, ANSWER | {"weight": 0}, LONG, ANSWER]}, {"messages": [SHORT, turn("assistant", 80)]}],
        [
            {"prompt": [SHORT, ANSWER, LONG], "completion": [ANSWER]},
            {"prompt": [SHORT], "completion": [turn("assistant", 80)]},
        ],
        [{"prompt": LONG["content"], "completion": " a"}, {"prompt": "a ", "completion": LONG["content"]}],
    ],
)
def test_a_whole_transcript_whose_answers_are_all_cut_away_is_dropped(inst, make, rows):
    format = make(max_length=60, completion_only_loss=False)
    examples = encode_rows(as_rows(rows), inst, format)
    assert examples.row_numbers.tolist() == [1]
    assert examples.report.counts == {"prompt_alone": 1, "cut": 1, "answer_cut": 1}


def test_one_token_of_the_answer_is_enough(inst):
    rows, size = [{"messages": [LONG, ANSWER]}, {"messages": [SHORT, ANSWER]}], len(inst.prompt([LONG]).tokens)
    assert [len(encode_rows(as_rows(rows), inst, SupervisedFormat(size + more))) for more in (0, 1)] == [1, 2]


def test_a_kept_end_must_have_some_of_an_answer_too(inst):
    rows = [{"messages": [SHORT, ANSWER, LONG]}, {"messages": [LONG, ANSWER, SHORT]}]
    assert encode_rows(as_rows(rows), inst, SupervisedFormat(60, "keep_end")).row_numbers.tolist() == [1]
