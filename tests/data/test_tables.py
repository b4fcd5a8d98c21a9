import csv
import io

import pytest

from burnish.data import load_rows
from burnish.errors import InputError

TABLE = [["question", "answer"], ['Is "é", or; not?', "007"], ["Two\nlines | one", "NA"], ["[1, 2]", "1.50"]]
ROWS = [dict(zip(TABLE[0], cells, strict=True)) for cells in TABLE[1:]]


def spell(table=TABLE, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(table)
    return text.getvalue()


def load(folder, content, name="a.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_rows(folder / name)


RESPELLINGS = {
    "clean": spell(),
    "byte-order mark": "\ufeff" + spell(),
    "CRLF": spell().replace("\n", "\r\n"),
    "CR": spell().replace("\n", "\r"),
    "no last line end": spell().rstrip(),
    "semicolons": spell(delimiter=";"),
    "tabs": spell(delimiter="\t"),
    "bars": spell(delimiter="|"),
    "all quoted": spell(quoting=csv.QUOTE_ALL),
    "space after separators": spell(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "padded names": spell([[" question ", "answer "], *TABLE[1:]]),
    "empty rows": "\n" + spell([TABLE[0], [], ["  "], *TABLE[1:], ["", ""], []]),
    "empty last column": spell([[*cells, ""] for cells in TABLE]),
    "title": "Sums, first batch\n\n" + spell(),
    "padded title": "Sums;\n;\n" + spell(delimiter=";"),
    "title that is a column's name": "Text\n" + spell(),
    "title with an open quote": '"Sums\n' + spell(),
    "comments": "# Exported: 1 May, 9:00\n# Source: a question\n" + spell(),
    "hint for Excel": "sep=;\n" + spell(delimiter=";"),
    "groups above the names": "Given,Wanted\n" + spell(),
}


@pytest.mark.parametrize("name", ["a.csv", "a.TSV"])
@pytest.mark.parametrize("respelling", RESPELLINGS)
def test_a_respelled_table_gives_the_same_text(tmp_path, name, respelling):
    rows = load(tmp_path, RESPELLINGS[respelling], name)
    assert list(rows) == [rows[0], rows[1], rows[2]] == ROWS


def test_a_skipped_title_is_reported_and_labels_count_its_lines(tmp_path, caplog):
    assert load(tmp_path, RESPELLINGS["title"]).label(2) == "line 7 of a.csv"
    assert "The header of a.csv is on line 3" in caplog.text


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("prompt,completion\nIs it?, yes \n", [{"prompt": "Is it?", "completion": " yes "}]),
        ('text\nRead it, text, ok\n"a,\nb"\n', [{"text": "Read it, text, ok"}, {"text": "a,\nb"}]),
        ("Notes\n\ntext\na\n", [{"text": "a"}]),
        ("Text\nid,text\n1,a\n", [{"id": "1", "text": "a"}]),
        ("body;kind\na;text\nb;code\n", [{"body": "a", "kind": "text"}, {"body": "b", "kind": "code"}]),
        (",text\n0,a\n", [{"Unnamed: 0": "0", "text": "a"}]),
    ],
)
def test_what_only_looks_like_a_header_or_padding(tmp_path, content, rows):
    assert list(load(tmp_path, content)) == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n" + "1,a\n" * 55 + "1,a,b\n" + "1,a\n" * 43, r"line 57 of a.csv: .*\[id, text\].* number 3"),
        ("id,text\n1,a\nb\n", r"line 3 of a.csv: .*cells number 1"),
        ('id,text\n1,a\n2,"b\n3,c\n', r"line 3 of a.csv: a quote is never closed"),
        ('id\ttext\n1\t"Hi" he said\n', r"line 2 of a.csv: .*text follows its close"),
        ("text,text\na,b\n", r"line 1 of a.csv: the header \[text, text\] repeats a name"),
        ("text\na\né\n".encode("cp1252"), r"line 3 of a.csv: the text is not UTF-8"),
        ("id,text\n", r"a.csv is empty"),
        ("", r"a.csv is empty"),
    ],
    ids=range(8),
)
def test_a_bad_table_is_refused_with_the_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        list(load(tmp_path, content))
